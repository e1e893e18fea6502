// The building blocks of pages.

import { h } from "../core/dom.js";
import { relative, toDate } from "../core/format.js";
import { icon } from "./icons.js";

/**
 * `trail` holds pairs of a label and an address.
 * @param {View} title
 * @param {{ trail?: string[][], badge?: View, lead?: View, actions?: View }} [options]
 */
export function heading(title, { trail = [], badge, lead, actions } = {}) {
  const step = ([label, href]) => [h("a", { href }, label), icon("chevron")];
  return h(
    "header.heading",
    h(
      "div",
      trail.length > 0 && h("nav.trail", { "aria-label": "Path" }, trail.map(step)),
      h("div.title", h("h1", title), badge),
      lead && h("p.lead", lead),
    ),
    actions && h("div.actions", actions),
  );
}

/**
 * `aside` goes across from the title.
 * @param {{ title?: string, aside?: View, key?: string }} options
 * @param {View[]} content
 */
export function card({ title, aside, key = title }, ...content) {
  return h(
    "section.card",
    { key, "aria-label": title },
    title && h("header", h("h2", title), aside),
    content,
  );
}

export function more(label, href) {
  return h("a.more", { href }, label, icon("chevron"));
}

/** Pairs of a name and a value. One without a value is left out. */
export function facts(pairs) {
  const present = pairs.filter(([, value]) => value || value === 0);
  return h(
    "dl.facts",
    present.map(([name, value]) => h("div", { key: name }, h("dt", name), h("dd", value))),
  );
}

/**
 * A large figure, with a line about it.
 * @param {{ label: string, value: View, unit?: View, href?: string }} figure
 * @param {View[]} detail
 */
export function stat({ label, value, unit, href }, ...detail) {
  return h(
    href ? "a.stat" : "div.stat",
    { key: label, href },
    h("span.label", label),
    h("span.value", value, unit && h("small", unit)),
    detail,
  );
}

export function empty(symbol, title, text, way) {
  return h("div.empty", icon(symbol), h("h3", title), text && h("p", text), way);
}

/** `tone` is `bad`, `warn` or `good`. */
export function notice(tone, title, text) {
  return h(
    "div.notice",
    { class: tone, role: tone === "bad" ? "alert" : null },
    icon(tone === "good" ? "check" : "warning"),
    h("div", h("strong", title), text && h("p", text)),
  );
}

/** `5m ago`, with the exact time on hover. */
export function when(time) {
  if (!time) return null;
  const date = toDate(time);
  return h("time", { datetime: date.toISOString(), title: date.toLocaleString() }, relative(time));
}

/** A muted second line. */
export function note(...content) {
  return h("span.note", content);
}

export function separated(items, separator = " · ") {
  return items.filter(Boolean).map((item, position) => [position > 0 && separator, item]);
}
