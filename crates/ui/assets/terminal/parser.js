// @ts-check
// Splits a program's output into characters and the control sequences of ECMA-48.

/**
 * @typedef {object} Listener
 * @property {(character: string) => void} print
 * @property {(character: string) => void} control One below the space.
 * @property {(name: string) => void} escape What follows ESC, as in `7` or `(0`.
 * @property {(name: string, parameters: number[][]) => void} sequence The name is all of a CSI
 *   sequence but its numbers, as in `H` or `?h`. A parameter is a list, as colons can divide it.
 */

/** A longer sequence is dropped. */
const MAX_SEQUENCE_LENGTH = 256;
const MAX_PARAMETER = 9999;
const SEQUENCE = /^([<=>?]?)([\d;:]*)([ -/]*)$/;
/** After ESC, these open a string such as a window's title, which is skipped. */
const STRING_OPENERS = "]PX^_";

export class Parser {
  /** @type {"text" | "escape" | "sequence" | "string"} */
  #state = "text";
  #collected = "";
  #listener;

  /** @param {Listener} listener */
  constructor(listener) {
    this.#listener = listener;
  }

  /** @param {string} text It may end in the middle of a sequence. */
  feed(text) {
    for (const character of text) this.#take(character);
  }

  /** @param {string} character */
  #take(character) {
    if (character === "\x1b") {
      [this.#state, this.#collected] = ["escape", ""];
    } else if (character === "\x18" || character === "\x1a") {
      this.#state = "text";
    } else if (this.#state === "string") {
      if (character === "\x07") this.#state = "text";
    } else if (character < " ") {
      this.#listener.control(character);
    } else if (this.#state === "text") {
      if (character < "\x7f" || character > "\x9f") this.#listener.print(character);
    } else if (character < (this.#state === "escape" ? "0" : "@")) {
      if (this.#collected.length <= MAX_SEQUENCE_LENGTH) this.#collected += character;
    } else if (this.#state === "escape") {
      this.#endEscape(this.#collected + character);
    } else {
      this.#endSequence(character);
    }
  }

  /** @param {string} name */
  #endEscape(name) {
    if (name === "[") {
      this.#state = "sequence";
    } else if (STRING_OPENERS.includes(name)) {
      this.#state = "string";
    } else {
      this.#state = "text";
      this.#listener.escape(name);
    }
  }

  /** @param {string} final */
  #endSequence(final) {
    this.#state = "text";
    const match = SEQUENCE.exec(this.#collected);
    if (!match || this.#collected.length > MAX_SEQUENCE_LENGTH) return;
    const [, prefix, numbers, intermediate] = match;
    const parameters = numbers
      .split(";")
      .map((parameter) => parameter.split(":").map((part) => Math.min(+part, MAX_PARAMETER)));
    this.#listener.sequence(prefix + intermediate + final, parameters);
  }
}
