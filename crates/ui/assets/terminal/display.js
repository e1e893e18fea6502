// @ts-check
// A terminal on the page: it draws an emulator's screen, and turns keys and pastes into input.

/** @import { Cell, Line } from "./screen.js" */
import { h, render } from "../core/dom.js";
import { Emulator } from "./emulator.js";
import { encodeKey, encodePaste } from "./keys.js";
import { MAX_SCROLLBACK } from "./screen.js";
import { cssOf, PLAIN } from "./style.js";

/** The ruler is this many characters wide, as one alone would be rounded too much. */
const RULER_LENGTH = 20;
/** A narrower screen cuts its lines off, so the sizes that a window only passes through are skipped. */
const SETTLE_MS = 100;
/**
 * A WebSocket cannot tell a program to slow down. So of a flood, the oldest output is skipped, or
 * an interrupt would take as long to show as the flood had lasted.
 */
const MAX_BACKLOG_BYTES = 256 * 1024;
/** The emulator works for this long before keys and drawing get their turn. */
const WORK_MS = 30;
const MAX_WHEEL_LINES = 5;
const ASCII = /^[ -~]$/;

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElement>} properties
 * @returns {HTMLElementTagNameMap[Tag]}
 */
function element(tag, properties) {
  return Object.assign(document.createElement(tag), properties);
}

/**
 * Neighbours that look alike share a span. A character outside ASCII may come from a font of
 * another width, so it gets a box of its own.
 * @param {Cell[]} cells
 * @param {number} cursor Its column, or -1.
 */
function spans(cells, cursor) {
  const last = cells.findLastIndex(({ text, style }) => text !== " " || style !== PLAIN);
  /** @type {{ text: string, style: Cell["style"], kind: string }[]} */
  const runs = [];
  cells.slice(0, Math.max(last, cursor) + 1).forEach(({ text, style }, column) => {
    if (text === "") return;
    const box = ASCII.test(text) ? "" : cells[column + 1]?.text === "" ? "two" : "one";
    const kind = column === cursor ? `${box} caret` : box;
    const run = runs.at(-1);
    if (run?.style === style && !run.kind && !kind) run.text += text;
    else runs.push({ text, style, kind });
  });
  return runs.map(({ text, style, kind }) => h("span", { class: kind, style: cssOf(style) }, text));
}

export class Display {
  element = element("div", { className: "terminal", tabIndex: -1 });
  #scrollback = element("div", { className: "scrollback" });
  #rows = element("div", { className: "screen" });
  #ruler = element("span", { className: "ruler", textContent: "0".repeat(RULER_LENGTH) });
  /** Keys go to a field, so that pasting, dead keys and input methods work. */
  #field = element("textarea", {
    ariaLabel: "Terminal. Shift+Tab leaves it",
    autocapitalize: "off",
    spellcheck: false,
  });
  #emulator = new Emulator(24, 80, (text) => this.onInput(text));
  #isDrawDue = false;
  /** @type {Uint8Array[]} Output that the emulator has not had yet. */
  #backlog = [];
  #backlogBytes = 0;

  /** @type {(text: string) => void} */
  onInput = () => {};
  onResize = () => {};

  constructor() {
    const root = this.element;
    const field = this.#field;
    root.append(this.#ruler, this.#scrollback, this.#rows, field);
    root.addEventListener("keydown", (event) => this.#press(event));
    root.addEventListener("paste", (event) => this.#paste(event));
    root.addEventListener("copy", (event) => this.#copy(event));
    root.addEventListener("wheel", (event) => this.#wheel(event), { passive: false });
    root.addEventListener("click", () => this.#selection() || this.focus());
    const takeText = () => {
      if (field.value) this.#type(field.value);
      field.value = "";
    };
    field.addEventListener("compositionend", takeText);
    field.addEventListener("input", (event) => {
      if (!(event instanceof InputEvent && event.isComposing)) takeText();
    });
    let settling = 0;
    const fitSoon = () => {
      clearTimeout(settling);
      settling = setTimeout(() => this.fit(), SETTLE_MS);
    };
    new ResizeObserver(fitSoon).observe(root);
  }

  get size() {
    return { height: this.#emulator.screen.rows, width: this.#emulator.screen.columns };
  }

  focus() {
    this.#field.focus({ preventScroll: true });
  }

  /** @param {Uint8Array} bytes */
  write(bytes) {
    if (this.#backlog.length === 0) setTimeout(() => this.#catchUp());
    this.#backlog.push(bytes);
    this.#backlogBytes += bytes.length;
    while (this.#backlogBytes > MAX_BACKLOG_BYTES && this.#backlog.length > 1) this.#takeOldest();
  }

  #takeOldest() {
    const [bytes] = this.#backlog.splice(0, 1);
    this.#backlogBytes -= bytes.length;
    return bytes;
  }

  #catchUp() {
    const deadline = performance.now() + WORK_MS;
    while (this.#backlog.length > 0 && performance.now() < deadline) {
      this.#emulator.write(this.#takeOldest());
    }
    if (this.#backlog.length > 0) setTimeout(() => this.#catchUp());
    this.#drawSoon();
  }

  /** Gives the screen as many rows and columns as there is room for. */
  fit() {
    const cell = this.#ruler.getBoundingClientRect();
    if (cell.width === 0) return;
    const rows = Math.max(Math.floor(this.element.clientHeight / cell.height), 2);
    const columns = Math.max(Math.floor(this.#rows.clientWidth / (cell.width / RULER_LENGTH)), 2);
    if (rows === this.size.height && columns === this.size.width) return;
    this.#emulator.screen.resize(rows, columns);
    this.onResize();
    this.#drawSoon();
  }

  #drawSoon() {
    if (this.#isDrawDue) return;
    this.#isDrawDue = true;
    requestAnimationFrame(() => {
      this.#isDrawDue = false;
      this.#draw();
    });
  }

  #draw() {
    const [root, emulator, scrollback] = [this.element, this.#emulator, this.#scrollback];
    const { screen, modes } = emulator;
    const isAtEnd = root.scrollHeight - root.scrollTop - root.clientHeight < 8;
    if (emulator.mustClearScrollback) scrollback.replaceChildren();
    emulator.mustClearScrollback = false;
    // While more is coming, these lines would only be replaced before anyone saw them.
    const scrolledOff = this.#backlog.length > 0 ? [] : screen.scrolledOff.splice(0);
    for (const line of scrolledOff.slice(-MAX_SCROLLBACK)) {
      const row = element("div", { className: line.wraps ? "wraps" : "" });
      render(scrollback.appendChild(row), spans(line.cells, -1));
    }
    for (let extra = scrollback.childElementCount - MAX_SCROLLBACK; extra > 0; extra--) {
      scrollback.firstChild?.remove();
    }
    scrollback.hidden = screen.isAlternate;
    /** @type {(line: Line, row: number) => View} */
    const drawn = ({ cells, wraps }, row) => {
      const cursor = modes.showsCursor && row === screen.row ? screen.column : -1;
      return h("div", { class: wraps && "wraps" }, spans(cells, cursor));
    };
    render(this.#rows, screen.lines.map(drawn));
    // An input method opens its window at the field.
    this.#field.style.top = `${this.#rows.offsetTop + screen.row * this.#ruler.offsetHeight}px`;
    this.#field.style.left = `${screen.column}ch`;
    if (isAtEnd) root.scrollTop = root.scrollHeight;
  }

  /** @param {string} text */
  #type(text) {
    this.element.scrollTop = this.element.scrollHeight;
    this.onInput(text);
  }

  /** What is selected in the terminal, if anything. */
  #selection() {
    const selection = getSelection();
    const isHere = selection?.type === "Range" && this.element.contains(selection.anchorNode);
    return isHere ? selection.getRangeAt(0) : null;
  }

  /** @param {KeyboardEvent} event */
  #press(event) {
    // The console's own shortcuts must not see the key.
    event.stopPropagation();
    const { key, ctrlKey, metaKey, shiftKey } = event;
    const letter = (ctrlKey || metaKey) && key.toLowerCase();
    const copies = letter === "c" && this.#selection();
    const leaves = shiftKey && key === "Tab";
    if (copies || leaves || event.isComposing || ["Control", "Meta", "Shift"].includes(key)) return;
    this.focus();
    const pastes = letter === "v" || (shiftKey && key === "Insert");
    const text = pastes ? null : encodeKey(event, this.#emulator.modes.applicationCursor);
    if (text === null) return;
    event.preventDefault();
    this.#type(text);
  }

  /** @param {ClipboardEvent} event */
  #paste(event) {
    event.preventDefault();
    const text = event.clipboardData?.getData("text/plain");
    if (text) this.#type(encodePaste(text, this.#emulator.modes.bracketedPaste));
  }

  /**
   * A line that was wrapped is copied in one piece. Copying ends the selection, so that the next
   * Ctrl+C interrupts.
   * @param {ClipboardEvent} event
   */
  #copy(event) {
    const range = this.#selection();
    if (!range) return;
    const rows = [...this.#scrollback.children, ...this.#rows.children];
    const lines = rows
      .filter((row) => range.intersectsNode(row) && row.checkVisibility())
      .map((row) => {
        const part = new Range();
        part.selectNodeContents(row);
        if (row.contains(range.startContainer)) {
          part.setStart(range.startContainer, range.startOffset);
        }
        if (row.contains(range.endContainer)) part.setEnd(range.endContainer, range.endOffset);
        return row.matches(".wraps") ? `${part}` : `${`${part}`.trimEnd()}\n`;
      });
    event.preventDefault();
    event.clipboardData?.setData("text/plain", lines.join("").replace(/\n$/, ""));
    getSelection()?.removeAllRanges();
    this.focus();
  }

  /**
   * The alternate screen has no scrollback, so there the wheel presses the arrow keys.
   * @param {WheelEvent} event
   */
  #wheel(event) {
    const { screen, modes } = this.#emulator;
    if (!screen.isAlternate || event.ctrlKey) return;
    event.preventDefault();
    const lines = Math.ceil(Math.abs(event.deltaY) / this.#ruler.offsetHeight);
    const key = event.deltaY < 0 ? "ArrowUp" : "ArrowDown";
    const text = encodeKey({ key }, modes.applicationCursor) ?? "";
    this.onInput(text.repeat(Math.min(lines, MAX_WHEEL_LINES)));
  }
}
