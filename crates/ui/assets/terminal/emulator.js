// @ts-check
// Does to a screen what a program's output asks for: the part of xterm that `xterm-256color` describes.

import { Parser } from "./parser.js";
import { Screen } from "./screen.js";
import { PLAIN, restyled } from "./style.js";

/** What the characters from the backtick on stand for in DEC's set for drawing lines. */
const LINE_DRAWING = "◆▒␉␌␍␊°±␤␋┘┐┌└┼⎺⎻─⎼⎽├┤┴┬│≤≥π≠£·";

function initialModes() {
  return {
    showsCursor: true,
    /** Arrow keys send `ESC O A`, and not `ESC [ A`. */
    applicationCursor: false,
    bracketedPaste: false,
    /** Rows count from the first that scrolls. */
    origin: false,
    /** Whether each of the two character sets draws lines. */
    drawsLines: [false, false],
    characterSet: 0,
  };
}

export class Emulator {
  modes = initialModes();
  /** Set when a program asks for that, until the display has done it. */
  mustClearScrollback = false;
  /** The main and the alternate screen each have a saved cursor. */
  #saved = [0, 1].map(() => ({ row: 0, column: 0, style: PLAIN }));
  #lastPrinted = " ";
  #decoder = new TextDecoder();
  #parser = new Parser(this);
  #answer;

  /**
   * @param {number} rows
   * @param {number} columns
   * @param {(text: string) => void} answer Takes the answers to the program's questions.
   */
  constructor(rows, columns, answer) {
    this.screen = new Screen(rows, columns);
    this.#answer = answer;
  }

  /** @param {Uint8Array} bytes */
  write(bytes) {
    this.#parser.feed(this.#decoder.decode(bytes, { stream: true }));
  }

  /** @param {string} character */
  print(character) {
    const { drawsLines, characterSet } = this.modes;
    const drawn = drawsLines[characterSet] && LINE_DRAWING[character.charCodeAt(0) - 0x60];
    this.#lastPrinted = drawn || character;
    this.screen.print(this.#lastPrinted);
  }

  /** @param {string} character */
  control(character) {
    const { screen } = this;
    if (character === "\r") screen.moveTo(screen.row, 0);
    else if ("\n\v\f".includes(character)) screen.lineFeed();
    else if (character === "\b") screen.moveTo(screen.row, screen.column - 1);
    else if (character === "\t") screen.tab(1);
    else if (character === "\x0e") this.modes.characterSet = 1;
    else if (character === "\x0f") this.modes.characterSet = 0;
  }

  /** @param {string} name */
  escape(name) {
    const { screen } = this;
    if (name === "7") this.#saveCursor();
    else if (name === "8") this.#restoreCursor();
    else if (name === "D") screen.lineFeed();
    else if (name === "E") this.#parser.feed("\r\n");
    else if (name === "H") screen.setTabStop(true);
    else if (name === "M") screen.reverseLineFeed();
    else if (name === "c") this.#reset();
    else if ("()".includes(name[0])) this.modes.drawsLines["()".indexOf(name[0])] = name[1] === "0";
  }

  /**
   * @param {string} name
   * @param {number[][]} parameters
   */
  sequence(name, parameters) {
    const { screen } = this;
    const { row, column } = screen;
    const numbers = parameters.map(([value]) => value);
    const [first, second = 0] = numbers;
    const count = first || 1;
    const origin = this.modes.origin ? screen.top : 0;
    // biome-ignore format: a table
    switch (name) {
      case "A": screen.moveDown(-count); break;
      case "B": case "e": screen.moveDown(count); break;
      case "C": case "a": screen.moveTo(row, column + count); break;
      case "D": screen.moveTo(row, column - count); break;
      case "E": screen.moveTo(row + count, 0); break;
      case "F": screen.moveTo(row - count, 0); break;
      case "G": case "`": screen.moveTo(row, count - 1); break;
      case "H": case "f": screen.moveTo(origin + count - 1, second - 1); break;
      case "d": screen.moveTo(origin + count - 1, column); break;
      case "I": screen.tab(count); break;
      case "Z": screen.tab(-count); break;
      case "J": case "?J": this.#eraseInScreen(first); break;
      case "K": case "?K": this.#eraseInLine(first); break;
      case "X": screen.eraseCells(column, column + count); break;
      case "@": screen.insertCells(count); break;
      case "P": screen.deleteCells(count); break;
      case "L": screen.insertLines(row, count); screen.moveTo(row, 0); break;
      case "M": screen.deleteLines(row, count); screen.moveTo(row, 0); break;
      case "S": screen.scrollUp(count); break;
      case "T": screen.insertLines(screen.top, count); break;
      case "b": for (let done = 0; done < count; done++) screen.print(this.#lastPrinted); break;
      case "g": if (first === 3) screen.clearTabStops(); else screen.setTabStop(false); break;
      case "m": screen.style = restyled(screen.style, parameters); break;
      case "r": this.#setScrollingRows(count - 1, (second || screen.rows) - 1); break;
      case "s": this.#saveCursor(); break;
      case "u": this.#restoreCursor(); break;
      case "h": case "l": if (numbers.includes(4)) screen.inserts = name === "h"; break;
      case "?h": case "?l": for (const mode of numbers) this.#setMode(mode, name === "?h"); break;
      case "!p": this.#resetModes(); break;
      // No answer holds text that the program chose, so a file that is printed cannot type a command.
      case "c": this.#answer("\x1b[?1;2c"); break;
      case "n":
        if (first === 5) this.#answer("\x1b[0n");
        if (first === 6) this.#answer(`\x1b[${row - origin + 1};${column + 1}R`);
    }
  }

  /** @param {number} part 0 from the cursor on, 1 up to it, and 2 for all. */
  #eraseInLine(part) {
    const { column, columns } = this.screen;
    this.screen.eraseCells(part === 0 ? column : 0, part === 1 ? column + 1 : columns);
  }

  /** @param {number} part As for a line, or 3 for the scrollback. */
  #eraseInScreen(part) {
    const { screen } = this;
    if (part === 3) {
      [screen.scrolledOff, this.mustClearScrollback] = [[], true];
      return;
    }
    this.#eraseInLine(part);
    screen.eraseLines(part === 0 ? screen.row + 1 : 0, part === 1 ? screen.row : screen.rows);
  }

  /**
   * @param {number} top
   * @param {number} bottom
   */
  #setScrollingRows(top, bottom) {
    const { screen } = this;
    const last = Math.min(bottom, screen.rows - 1);
    if (top >= last) return;
    [screen.top, screen.bottom] = [top, last];
    screen.moveTo(this.modes.origin ? top : 0, 0);
  }

  /**
   * @param {number} mode
   * @param {boolean} isOn
   */
  #setMode(mode, isOn) {
    const { screen, modes } = this;
    if (mode === 1) modes.applicationCursor = isOn;
    if (mode === 7) screen.wrapsAround = isOn;
    if (mode === 25) modes.showsCursor = isOn;
    if (mode === 2004) modes.bracketedPaste = isOn;
    if (mode === 6) {
      modes.origin = isOn;
      screen.moveTo(isOn ? screen.top : 0, 0);
    }
    const keepsCursor = mode === 1048 || mode === 1049;
    if (keepsCursor && isOn) this.#saveCursor();
    if ([47, 1047, 1049].includes(mode)) screen.useAlternate(isOn);
    if (keepsCursor && !isOn) this.#restoreCursor();
  }

  #saveCursor() {
    const { row, column, style, isAlternate } = this.screen;
    this.#saved[Number(isAlternate)] = { row, column, style };
  }

  #restoreCursor() {
    const { row, column, style } = this.#saved[Number(this.screen.isAlternate)];
    this.screen.moveTo(row, column);
    this.screen.style = style;
  }

  #resetModes() {
    const { screen } = this;
    this.modes = initialModes();
    [screen.style, screen.wrapsAround, screen.inserts] = [PLAIN, true, false];
    [screen.top, screen.bottom] = [0, screen.rows - 1];
  }

  #reset() {
    this.screen = new Screen(this.screen.rows, this.screen.columns);
    this.modes = initialModes();
  }
}
