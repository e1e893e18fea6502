// @ts-check
// How characters look: colours and the like, as the sequence `CSI … m` sets them.

/**
 * A style is never changed, so cells can share one.
 * @typedef {Readonly<Partial<Record<Flag, boolean> & Record<"color" | "background", string>>>} Style
 * @typedef {"bold" | "dim" | "italic" | "underline" | "inverse" | "hidden" | "struck"} Flag
 */

/** @type {Style} */
export const PLAIN = {};

const NAMED_COLORS = [
  ...["#1c212c", "#ee6359", "#34b87f", "#e0a92a", "#5b8cf5", "#b685ee", "#2bb3c0", "#d5dae4"],
  ...["#77819a", "#ff958d", "#62d6a3", "#f7d774", "#93b4ff", "#d5b0ff", "#6fdce6", "#ffffff"],
];

/** @type {Record<number, Style>} */
const CHANGES = {
  1: { bold: true },
  2: { dim: true },
  3: { italic: true },
  4: { underline: true },
  7: { inverse: true },
  8: { hidden: true },
  9: { struck: true },
  21: { underline: true },
  22: { bold: false, dim: false },
  23: { italic: false },
  24: { underline: false },
  27: { inverse: false },
  28: { hidden: false },
  29: { struck: false },
  39: { color: undefined },
  49: { background: undefined },
};
for (let index = 0; index < 8; index++) {
  CHANGES[30 + index] = { color: NAMED_COLORS[index] };
  CHANGES[40 + index] = { background: NAMED_COLORS[index] };
  CHANGES[90 + index] = { color: NAMED_COLORS[8 + index] };
  CHANGES[100 + index] = { background: NAMED_COLORS[8 + index] };
}

/** @param {number[]} levels */
function rgb([red = 0, green = 0, blue = 0]) {
  return `rgb(${red} ${green} ${blue})`;
}

/**
 * One of xterm's 256: 16 with names, a cube of 6 levels a side, and 24 greys.
 * @param {number} index
 */
function paletteColor(index) {
  if (index < 16) return NAMED_COLORS[index];
  if (index >= 232) return rgb(Array(3).fill(8 + (index - 232) * 10));
  const steps = [36, 6, 1].map((weight) => Math.floor((index - 16) / weight) % 6);
  return rgb(steps.map((step) => step && 55 + step * 40));
}

/**
 * @param {Style} style
 * @param {number[][]} parameters
 * @returns {Style}
 */
export function restyled(style, parameters) {
  const rest = [...parameters];
  for (let next = rest.shift(); next; next = rest.shift()) {
    const [code, ...parts] = next;
    if (code === 0) {
      style = PLAIN;
    } else if (code === 38 || code === 48 || code === 58) {
      // A colour's numbers follow after colons, or as parameters of their own.
      const [kind, ...values] =
        parts.length > 0 ? parts : rest.splice(0, rest[0]?.[0] === 5 ? 2 : 4).flat();
      const color = kind === 5 ? paletteColor(values[0] ?? 0) : rgb(values.slice(-3));
      if (code !== 58) style = { ...style, [code === 38 ? "color" : "background"]: color };
    } else {
      style = { ...style, ...CHANGES[code === 4 && parts[0] === 0 ? 24 : code] };
    }
  }
  return style;
}

/**
 * @param {Style} style
 * @returns {Record<string, string | undefined>} CSS properties.
 */
export function cssOf(style) {
  const [color, background] = style.inverse
    ? [style.background ?? "var(--paper)", style.color ?? "var(--pen)"]
    : [style.color, style.background];
  const faded = style.dim ? `color-mix(in srgb, ${color ?? "var(--pen)"} 60%, transparent)` : color;
  const lines = [style.underline && "underline", style.struck && "line-through"];
  return {
    color: style.hidden ? "transparent" : faded,
    background,
    "font-weight": style.bold ? "700" : undefined,
    "font-style": style.italic ? "italic" : undefined,
    "text-decoration": lines.filter(Boolean).join(" "),
  };
}
