// Small bars: how full something is, and what it is made of.

import { h } from "../core/dom.js";
import { amount, figure, percent, RESOURCES, ratio, sum } from "../core/format.js";
import { toneOf } from "./status.js";

/** From here on a meter warns. */
const NEARLY_FULL = 0.9;

export function width(fraction) {
  return `${(Math.min(fraction, 1) * 100).toFixed(2)}%`;
}

export function meter(fraction) {
  return h(
    "span.meter",
    { class: fraction >= NEARLY_FULL && "full", "aria-hidden": true },
    h("i", { style: { width: width(fraction) } }),
  );
}

/** A meter and its percentage, for a cell. */
export function load(resource, { Used, Capacity }) {
  if (!(Capacity[resource] > 0)) return null;
  const fraction = ratio(Used[resource], Capacity[resource]);
  const title = `${figure(resource, Used[resource])} of ${amount(resource, Capacity[resource])}`;
  return h("span.load", { title }, meter(fraction), h("span", percent(fraction)));
}

/** Columns with the load of rows that have `Used` and `Capacity`. */
export function loadColumns(rows) {
  const present = Object.keys(RESOURCES).filter((it) => rows.some((row) => row.Capacity[it] > 0));
  return present.map((it, position) => [
    RESOURCES[it].label,
    (row) => load(it, row),
    position > 0 && "minor",
  ]);
}

/** Parts of a whole, by the words for their states. What `total` has beyond them stays empty. */
export function parts(counts, order, total = sum(order.map((word) => counts[word] ?? 0))) {
  const present = order.filter((word) => counts[word] > 0);
  const title = present.map((word) => `${counts[word]} ${word.toLowerCase()}`).join(", ");
  const part = (word) =>
    h("i", { key: word, class: toneOf(word), style: { width: width(counts[word] / total) } });
  return h("span.parts", { role: "img", title, "aria-label": title || "none" }, present.map(part));
}
