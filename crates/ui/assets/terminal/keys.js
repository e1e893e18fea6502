// @ts-check
// What xterm sends to a program for a key, and for pasted text.

/** @type {Record<string, string>} The letter that ends each key's sequence. */
const CURSOR_KEYS = {
  ArrowUp: "A",
  ArrowDown: "B",
  ArrowRight: "C",
  ArrowLeft: "D",
  Home: "H",
  End: "F",
};
/** @type {Record<string, string>} */
const FUNCTION_KEYS = { F1: "P", F2: "Q", F3: "R", F4: "S" };
/** @type {Record<string, number>} */
// biome-ignore format: a table
const NUMBERED_KEYS = {
  Insert: 2, Delete: 3, PageUp: 5, PageDown: 6,
  F5: 15, F6: 17, F7: 18, F8: 19, F9: 20, F10: 21, F11: 23, F12: 24,
};
/** @type {Record<string, string>} */
const CONTROL_KEYS = { Enter: "\r", Tab: "\t", Escape: "\x1b", Backspace: "\x7f" };
/** @type {Record<string, string>} With Ctrl, beside the letters. */
const CONTROL_SYMBOLS = { " ": "\0", "/": "\x1f", "-": "\x1f", "?": "\x7f" };

/**
 * @param {Pick<KeyboardEvent, "key"> & Partial<KeyboardEvent>} event
 * @param {boolean} applicationCursor
 * @returns {string | null} `null` for a key that the browser turns into text, or handles itself.
 */
export function encodeKey({ key, shiftKey, altKey, ctrlKey, metaKey }, applicationCursor) {
  if (metaKey) return null;
  const modifiers = 1 + (shiftKey ? 1 : 0) + (altKey ? 2 : 0) + (ctrlKey ? 4 : 0);
  const letter = CURSOR_KEYS[key] ?? FUNCTION_KEYS[key];
  if (letter && modifiers > 1) return `\x1b[1;${modifiers}${letter}`;
  if (letter) return `\x1b${applicationCursor || key in FUNCTION_KEYS ? "O" : "["}${letter}`;
  if (key in NUMBERED_KEYS) {
    return `\x1b[${NUMBERED_KEYS[key]}${modifiers > 1 ? `;${modifiers}` : ""}~`;
  }
  const prefix = altKey ? "\x1b" : "";
  if (key in CONTROL_KEYS) return prefix + CONTROL_KEYS[key];
  // Windows reports AltGr as Ctrl with Alt.
  if (key.length !== 1 || Boolean(ctrlKey) === Boolean(altKey)) return null;
  // On a Mac, Option makes characters such as `[` and `é`, which are text.
  if (altKey) return /[a-z\d.]/i.test(key) ? prefix + key : null;
  if (/[@-_a-z]/.test(key)) return String.fromCharCode(key.charCodeAt(0) & 0x1f);
  return CONTROL_SYMBOLS[key] ?? null;
}

/**
 * Control characters are left out, since with them pasted text could end its own brackets and run.
 * @param {string} text
 * @param {boolean} isBracketed
 */
export function encodePaste(text, isBracketed) {
  const safe = text.replace(/\r?\n/g, "\r").replace(/[^\P{Cc}\r\t]/gu, "");
  return isBracketed ? `\x1b[200~${safe}\x1b[201~` : safe;
}
