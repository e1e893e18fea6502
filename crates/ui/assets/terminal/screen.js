// @ts-check
// A terminal's grid of characters and its cursor. Rows and columns count from 0.

/** @import { Style } from "./style.js" */
import { PLAIN } from "./style.js";

/**
 * @typedef {Readonly<{ text: string, style: Style }>} Cell
 *   The right half of a wide character has no text.
 * @typedef {{ cells: Cell[], wraps: boolean }} Line `wraps` if its text goes on in the next.
 */

export const MAX_SCROLLBACK = 2000;
/** A character with its combining marks, in UTF-16 units. Further marks are dropped. */
const MAX_CELL_LENGTH = 16;
/** @type {Cell} */
const BLANK = { text: " ", style: PLAIN };
const TAB_WIDTH = 8;
const NO_WIDTH = /[\p{Mn}\p{Me}\p{Cf}]/u;
const DOUBLE_WIDTH =
  /[\u1100-\u115f\u2e80-\u303e\u3041-\ua4cf\uac00-\ud7a3\uf900-\ufaff\ufe30-\ufe6f\uff01-\uff60\uffe0-\uffe6\u{20000}-\u{3fffd}\p{Emoji_Presentation}]/u;

/** @param {string} character */
function widthOf(character) {
  if (character < "\u0300") return 1;
  return NO_WIDTH.test(character) ? 0 : DOUBLE_WIDTH.test(character) ? 2 : 1;
}

/** @type {(value: number, lowest: number, highest: number) => number} */
const clamp = (value, lowest, highest) => Math.min(Math.max(value, lowest), highest);

export class Screen {
  row = 0;
  column = 0;
  style = PLAIN;
  wrapsAround = true;
  inserts = false;
  /** The first row that scrolls. `bottom` is the last. */
  top = 0;
  /** @type {Line[]} Those that have left at the top, until the display takes them. */
  scrolledOff = [];
  /** @type {Line[] | null} The main screen, while a program uses the alternate one. */
  #main = null;
  /** The row of the cursor on that main screen. */
  #mainRow = 0;
  /** The last column is filled, so the next character starts a new line. */
  #isFull = false;
  /** @type {Map<number, boolean>} Tab stops that a program has set or cleared. */
  #tabStops = new Map();
  #hasDefaultTabStops = true;

  /**
   * @param {number} rows
   * @param {number} columns
   */
  constructor(rows, columns) {
    this.rows = rows;
    this.columns = columns;
    this.bottom = rows - 1;
    this.lines = this.#blankLines(rows);
  }

  get isAlternate() {
    return this.#main !== null;
  }

  /**
   * What is erased takes the present background, as in xterm.
   * @param {number} count
   * @returns {Cell[]}
   */
  #blanks(count) {
    const { background } = this.style;
    return Array(count).fill(background ? { text: " ", style: { background } } : BLANK);
  }

  /**
   * @param {number} count
   * @returns {Line[]}
   */
  #blankLines(count) {
    const lines = [];
    while (lines.length < count) lines.push({ cells: this.#blanks(this.columns), wraps: false });
    return lines;
  }

  /** @param {string} character */
  print(character) {
    const width = widthOf(character);
    if (width === 0) return this.#combine(character);
    if (this.wrapsAround && (this.#isFull || this.column + width > this.columns)) {
      this.lines[this.row].wraps = true;
      this.column = 0;
      this.lineFeed();
    }
    const column = Math.min(this.column, this.columns - width);
    if (this.inserts) this.insertCells(width);
    const { cells } = this.lines[this.row];
    this.#splitAt(column);
    this.#splitAt(column + width);
    cells[column] = { text: character, style: this.style };
    if (width === 2) cells[column + 1] = { text: "", style: this.style };
    this.#isFull = column + width === this.columns;
    this.column = Math.min(column + width, this.columns - 1);
  }

  /** @param {string} mark */
  #combine(mark) {
    const { cells } = this.lines[this.row];
    let column = this.#isFull ? this.column : this.column - 1;
    if (cells[column]?.text === "") column -= 1;
    const cell = cells[column];
    if (cell?.text.length < MAX_CELL_LENGTH) cells[column] = { ...cell, text: cell.text + mark };
  }

  /**
   * Erases a wide character that a change beginning or ending before `column` would halve.
   * @param {number} column
   */
  #splitAt(column) {
    const { cells } = this.lines[this.row];
    if (column > 0 && cells[column]?.text === "") cells.splice(column - 1, 2, ...this.#blanks(2));
  }

  /**
   * @param {number} row
   * @param {number} column
   */
  moveTo(row, column) {
    this.row = clamp(row, 0, this.rows - 1);
    this.column = clamp(column, 0, this.columns - 1);
    this.#isFull = false;
  }

  /**
   * Stops at the edge of the rows that scroll.
   * @param {number} count Upwards if it is negative.
   */
  moveDown(count) {
    const highest = this.row >= this.top ? this.top : 0;
    const lowest = this.row <= this.bottom ? this.bottom : this.rows - 1;
    this.moveTo(clamp(this.row + count, highest, lowest), this.column);
  }

  lineFeed() {
    if (this.row === this.bottom) this.scrollUp(1);
    this.moveDown(1);
  }

  reverseLineFeed() {
    if (this.row === this.top) this.insertLines(this.top, 1);
    this.moveDown(-1);
  }

  /** @param {number} count */
  scrollUp(count) {
    const gone = this.deleteLines(this.top, count);
    if (this.top === 0 && !this.isAlternate) this.#keep(gone);
  }

  /** @param {Line[]} lines */
  #keep(lines) {
    this.scrolledOff.push(...lines);
    // The display takes none in a hidden tab, or during a flood.
    if (this.scrolledOff.length > 2 * MAX_SCROLLBACK) {
      this.scrolledOff = this.scrolledOff.slice(-MAX_SCROLLBACK);
    }
  }

  /**
   * @param {number} row
   * @param {number} count
   */
  deleteLines(row, count) {
    if (row < this.top || row > this.bottom) return [];
    const gone = this.lines.splice(row, Math.min(count, this.bottom + 1 - row));
    this.lines.splice(this.bottom + 1 - gone.length, 0, ...this.#blankLines(gone.length));
    return gone;
  }

  /**
   * @param {number} row
   * @param {number} count
   */
  insertLines(row, count) {
    if (row < this.top || row > this.bottom) return;
    const moved = Math.min(count, this.bottom + 1 - row);
    this.lines.splice(this.bottom + 1 - moved, moved);
    this.lines.splice(row, 0, ...this.#blankLines(moved));
  }

  /** @param {number} count */
  insertCells(count) {
    const moved = Math.min(count, this.columns - this.column);
    const { cells } = this.lines[this.row];
    this.#splitAt(this.column);
    this.#splitAt(this.columns - moved);
    cells.splice(this.column, 0, ...this.#blanks(moved));
    cells.length = this.columns;
  }

  /** @param {number} count */
  deleteCells(count) {
    const { cells } = this.lines[this.row];
    this.#splitAt(this.column);
    this.#splitAt(this.column + count);
    cells.push(...this.#blanks(cells.splice(this.column, count).length));
  }

  /**
   * In the cursor's line.
   * @param {number} from
   * @param {number} to The first that stays.
   */
  eraseCells(from, to) {
    const [line, end] = [this.lines[this.row], Math.min(to, this.columns)];
    this.#splitAt(from);
    this.#splitAt(end);
    line.cells.splice(from, end - from, ...this.#blanks(end - from));
    if (end === this.columns) line.wraps = false;
  }

  /**
   * @param {number} from
   * @param {number} to The first that stays.
   */
  eraseLines(from, to) {
    this.lines.splice(from, to - from, ...this.#blankLines(to - from));
  }

  /** @param {number} count Backwards if it is negative. */
  tab(count) {
    /** @param {number} column */
    const isStop = (column) =>
      this.#tabStops.get(column) ?? (this.#hasDefaultTabStops && column % TAB_WIDTH === 0);
    let { column } = this;
    for (let left = Math.abs(count); left > 0 && column >= 0 && column < this.columns; ) {
      column += Math.sign(count);
      if (isStop(column)) left -= 1;
    }
    this.moveTo(this.row, column);
  }

  /** @param {boolean} isStop */
  setTabStop(isStop) {
    this.#tabStops.set(this.column, isStop);
  }

  clearTabStops() {
    this.#tabStops.clear();
    this.#hasDefaultTabStops = false;
  }

  /** @param {boolean} isWanted */
  useAlternate(isWanted) {
    if (isWanted && !this.#main) {
      [this.#main, this.#mainRow] = [this.lines, this.row];
      this.lines = this.#blankLines(this.rows);
    } else if (!isWanted && this.#main) {
      [this.lines, this.#main] = [this.#main, null];
    }
  }

  /**
   * Lines are cut or padded, and not wrapped anew.
   * @param {number} rows
   * @param {number} columns
   */
  resize(rows, columns) {
    /**
     * Lines go at the top only as far as the cursor's line needs.
     * @param {Line[]} lines
     * @param {number} row
     */
    const fit = (lines, row) => {
      const gone = lines.splice(0, Math.max(row + 1 - rows, 0));
      lines.splice(rows);
      while (lines.length < rows) lines.push({ cells: [], wraps: false });
      for (const { cells } of lines) {
        if (cells[columns]?.text === "") cells[columns - 1] = BLANK;
        cells.splice(columns);
        while (cells.length < columns) cells.push(BLANK);
      }
      return gone;
    };
    const gone = fit(this.lines, this.row);
    this.#keep(this.#main ? fit(this.#main, this.#mainRow) : gone);
    this.#mainRow = Math.min(this.#mainRow, rows - 1);
    [this.rows, this.columns, this.top, this.bottom] = [rows, columns, 0, rows - 1];
    this.moveTo(this.row, this.column);
  }
}
