// @ts-check
// Plots with two axes: stacked columns over time, lines over time, and dots.

import { h } from "../core/dom.js";
import { sum } from "../core/format.js";

/**
 * @typedef {object} Scale How the values along an axis are rounded and written.
 * @property {(value: number) => string} format
 * @property {(highest: number) => number} [unit] Ticks are round multiples of it.
 * @property {boolean} [isWhole] There is no tick between two whole numbers.
 *
 * @typedef {{ label: string, kind: string, values: number[] }} Series
 *   `kind` is the class that gives it its colour.
 */

/**
 * Round values from zero to at least `highest`.
 * @param {number} highest
 * @param {Scale} scale
 */
function ticksTo(highest, { unit, isWhole }) {
  const size = unit?.(highest) ?? 1;
  const rough = Math.max((highest / size || 1) / 4, isWhole ? 1 : 0);
  const magnitude = 10 ** Math.floor(Math.log10(rough));
  const step = ([1, 2, 5].find((factor) => factor * magnitude >= rough) ?? 10) * magnitude * size;
  const steps = Math.max(Math.ceil(highest / step), 1);
  return Array.from({ length: steps + 1 }, (_, position) => position * step);
}

/** @param {number} fraction */
function percentage(fraction) {
  return `${(fraction * 100).toFixed(2)}%`;
}

/**
 * @param {{ label: string, upwards: string[], across: string[] }} axes
 * @param {View} content
 */
function frame({ label, upwards, across }, content) {
  /** @param {string} text */
  const tick = (text) => h("span", text);
  const rules = upwards.map(() => h("i"));
  return h(
    "div.chart",
    h("div.ticks", upwards.toReversed().map(tick)),
    h("div.plot", { role: "group", "aria-label": label }, h("div.grid", rules), content),
    h("div.times.exact", across.map(tick)),
  );
}

/** @param {{ label: string, kind: string, figure?: string }[]} entries */
export function legend(entries) {
  return h(
    "ul.legend.swatches",
    entries.map(({ label, kind, figure }) =>
      h("li", h("i", { class: kind }), label, figure && h("b", figure)),
    ),
  );
}

/**
 * A column for each period, in which the series lie on top of one another.
 * @param {{ label: string, periods: string[], across: string[], series: Series[], scale: Scale }} plot
 */
export function stackedColumns({ label, periods, across, series, scale }) {
  const totals = periods.map((_, at) => sum(series.map(({ values }) => values[at])));
  const ticks = ticksTo(Math.max(...totals), scale);
  const top = ticks[ticks.length - 1];
  const columns = periods.map((period, at) => {
    const present = series.filter(({ values }) => values[at] > 0);
    const lines = present.map(({ label, values }) => `${label}: ${scale.format(values[at])}`);
    const title = [period, ...lines].join("\n");
    const pieces = present.map(({ label, kind, values }) =>
      h("i", { key: label, class: kind, style: { height: percentage(values[at] / top) } }),
    );
    return h("div", { role: "img", title }, pieces);
  });
  return [
    frame({ label, upwards: ticks.map(scale.format), across }, h("div.stacks", columns)),
    legend(series.map((each) => ({ ...each, figure: scale.format(sum(each.values)) }))),
  ];
}

/**
 * What is used over time as an area, against a line for what was asked for.
 * @param {{ label: string, times: number[], across: string[], used: number[], asked: number, scale: Scale }} plot
 */
export function useOverTime({ label, times, across, used, asked, scale }) {
  const ticks = ticksTo(Math.max(asked, ...used), scale);
  /** @param {number} value */
  const y = (value) => (1000 - (value / ticks[ticks.length - 1]) * 1000).toFixed(1);
  const span = times[times.length - 1] - times[0] || 1;
  const points = used.map((value, at) => `${((times[at] - times[0]) / span) * 1000},${y(value)}`);
  const drawing = h(
    "svg",
    { viewBox: "0 0 1000 1000", preserveAspectRatio: "none", "aria-hidden": true },
    h("path.area.series-0", { d: `M0,1000L${points.join("L")}H1000V1000Z` }),
    h("path.demand", { d: `M0,${y(asked)}H1000` }),
  );
  return frame({ label, upwards: ticks.map(scale.format), across }, drawing);
}

/**
 * Dots for what was used against what was asked for, with the line on which the two are equal.
 * @param {object} plot
 * @param {string} plot.label
 * @param {{ asked: number, used: number, kind: string, title: string }[]} plot.dots
 * @param {Scale} plot.scale
 */
export function usedAgainstAsked({ label, dots, scale }) {
  const ticks = ticksTo(Math.max(...dots.map(({ asked, used }) => Math.max(asked, used))), scale);
  const top = ticks[ticks.length - 1];
  /** @type {Map<string, View>} Of dots that would cover one another, one is drawn. */
  const drawn = new Map();
  for (const { asked, used, kind, title } of dots) {
    const [left, bottom] = [asked, used].map((value) => `${Math.round((value / top) * 200) / 2}%`);
    const key = `${left} ${bottom} ${kind}`;
    drawn.set(key, h("i.dot", { key, class: kind, title, style: { left, bottom } }));
  }
  const diagonal = h(
    "svg",
    { viewBox: "0 0 1000 1000", preserveAspectRatio: "none", "aria-hidden": true },
    h("path.demand", { d: "M0,1000L1000,0" }),
  );
  const labels = ticks.map(scale.format);
  return frame({ label, upwards: labels, across: labels }, [diagonal, [...drawn.values()]]);
}
