// @ts-check
// Shows the names and the bytes of files, either of which may be anything.

import { h } from "../core/dom.js";

/** A character takes up to this many bytes, so a part is read with so many to spare, less one. */
export const MAX_CHARACTER_BYTES = 4;
/** Control characters, and those that are invisible or turn the direction of writing around. */
const DECEPTIVE = /[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu;

/**
 * A name in which nothing is hidden: a new line reads `\u{a}`.
 * @param {string} name
 */
export function visibleName(name) {
  return name
    .replace(DECEPTIVE, (character) => `\\u{${character.codePointAt(0)?.toString(16)}}`)
    .replace(/^ +| +$/g, (spaces) => "␣".repeat(spaces.length));
}

/**
 * The text of a part of a file. A character belongs to the part that has its first byte.
 * @param {Uint8Array} bytes The part, and the bytes to spare.
 * @param {number} length Of the part.
 */
export function textOf(bytes, length) {
  /** @param {number} position */
  const nextCharacter = (position) => {
    const limit = position + MAX_CHARACTER_BYTES - 1;
    while (position < limit && (bytes[position] & 0xc0) === 0x80) position += 1;
    return position;
  };
  return new TextDecoder().decode(bytes.subarray(nextCharacter(0), nextCharacter(length)));
}

/**
 * As `hexdump -C` prints them.
 * @param {Uint8Array} bytes
 * @param {number} offset Of the first of them in their file.
 * @param {number} perLine
 */
export function hexDump(bytes, offset, perLine) {
  const lines = [];
  for (let start = 0; start < bytes.length; start += perLine) {
    const line = [...bytes.subarray(start, start + perLine)];
    const digits = line.map((byte) => byte.toString(16).padStart(2, "0")).join(" ");
    const text = String.fromCharCode(...line.map((byte) => (byte < 32 || byte > 126 ? 46 : byte)));
    const address = (offset + start).toString(16).padStart(8, "0");
    lines.push(`${address}  ${digits.padEnd(perLine * 3)} ${text}`);
  }
  return lines.join("\n");
}

/**
 * @param {string} text
 * @param {{ key: string, wraps: boolean }} options Under a new key it is scrolled to its top.
 */
export function fileContent(text, { key, wraps }) {
  const attributes = { key, class: wraps && "wraps", tabindex: 0, "aria-label": "Content" };
  return h("pre.source.file", attributes, text);
}
