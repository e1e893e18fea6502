// A queue's use over time, stacked by its children, with its demand as a line.

import { get } from "../core/api.js";
import { h } from "../core/dom.js";
import { amount, clock, figure, RESOURCES, sum, unitOf } from "../core/format.js";
import { memory } from "../core/live.js";
import { query } from "../core/location.js";
import { width } from "./bars.js";
import { choice } from "./controls.js";
import { card } from "./layout.js";
import { depthOf, isBelow } from "./queue-tree.js";

const SPANS = ["15m", "1h", "6h", "24h"];
/** As many as the stylesheet has colours for. The smallest of any more are drawn as one. */
const MAX_LAYERS = 6;
/** Samples that are this many steps apart have a gap between them. */
const GAP = 3;
/** Demand that is further above the most that was used runs along the top. */
const DEMAND_ROOM = 2;
const KEYS = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity };

function chosenSpan() {
  return SPANS.includes(query().span) ? query().span : "1h";
}

/** Adds the present to the server's samples, and works out what is drawn. */
function plot(history, queues, top, resource) {
  const past = new Map(history.Queues.map((series) => [series.Name, series]));
  const present = new Map(queues.map((queue) => [queue.Name, queue]));
  const valuesOf = (name, level) => [
    ...(past.get(name)?.[level] ?? history.Times.map(() => 0)),
    present.get(name)?.[level][resource] ?? 0,
  ];
  const isChild = (name) => isBelow(name, top.Name) && depthOf(name) === depthOf(top.Name) + 1;
  const names = [...new Set([...present.keys(), ...past.keys()])].filter(isChild);
  let layers = (top.Leaf ? [top.Name] : names)
    .map((name) => ({ label: name.split(".").at(-1), values: valuesOf(name, "Used") }))
    .filter(({ values }) => top.Leaf || values.some((value) => value > 0));
  if (layers.length > MAX_LAYERS) {
    const rest = layers.toSorted((a, b) => sum(b.values) - sum(a.values)).slice(MAX_LAYERS - 1);
    const values = rest[0].values.map((_, at) => sum(rest.map((layer) => layer.values[at])));
    layers = [...layers.filter((it) => !rest.includes(it)), { label: "others", values }];
  }
  // The browser's clock may be behind the server's.
  const times = [...history.Times, Math.max(Date.now() * 1e6, (history.Times.at(-1) ?? 0) + 1e9)];
  const [used, demand] = [valuesOf(top.Name, "Used"), valuesOf(top.Name, "Demand")];
  const highest = Math.min(Math.max(...demand), Math.max(...used) * DEMAND_ROOM || Infinity);
  return { resource, layers, demand, times, step: history.Step, ticks: ticksTo(highest, resource) };
}

/** Round amounts from zero to at least `highest`. */
function ticksTo(highest, resource) {
  const { size } = unitOf(resource, highest || 2 ** 30);
  const rough = (highest / size || 4) / 4;
  const magnitude = 10 ** Math.floor(Math.log10(rough));
  const step = [1, 2, 2.5, 5, 10].find((it) => it * magnitude >= rough) * magnitude;
  return Array.from({ length: Math.ceil((rough * 4) / step) + 1 }, (_, at) => at * step * size);
}

/** The positions of the samples, in stretches without a gap. */
function stretches({ times, step }) {
  const found = [];
  times.forEach((time, at) => {
    const isPresent = at === times.length - 1;
    if (at === 0 || (time - times[at - 1] > GAP * step && !isPresent)) found.push([]);
    found.at(-1).push(at);
  });
  return found;
}

function across({ times }, at) {
  return (times[at] - times[0]) / (times.at(-1) - times[0] || 1);
}

function drawing(chart) {
  const point = (values) => (at) => {
    const height = Math.min(values[at] / chart.ticks.at(-1), 1);
    return `${(across(chart, at) * 1000).toFixed(1)},${(1000 - height * 1000).toFixed(1)}`;
  };
  const outline = (draw) => stretches(chart).map(draw).join("");
  const line = (values) => outline((run) => `M${run.map(point(values)).join("L")}`);
  let floor = chart.times.map(() => 0);
  const layers = chart.layers.map(({ values }, position) => {
    const [low, high] = [floor, values.map((value, at) => value + floor[at])];
    floor = high;
    const edge = (run) => [...run.map(point(high)), ...run.toReversed().map(point(low))];
    const d = outline((run) => `M${edge(run).join("L")}Z`);
    return h("path.area", { class: `series-${position}`, d });
  });
  return h(
    "svg",
    { viewBox: "0 0 1000 1000", preserveAspectRatio: "none", "aria-hidden": true },
    layers,
    h("path.demand", { d: line(chart.demand) }),
  );
}

function legend(chart, at) {
  const entry = (kind, label, values) =>
    h("li", h("i", { class: kind }), label, h("b", figure(chart.resource, values[at])));
  const isPresent = at === chart.times.length - 1;
  return h(
    "ul.legend",
    chart.layers.map(({ label, values }, position) => entry(`series-${position}`, label, values)),
    entry("line", "Demand", chart.demand),
    h("li.moment", !isPresent && clock(chart.times[at], { seconds: true })),
  );
}

function timeAxis({ times }) {
  const span = times.at(-1) - times[0];
  const label = (fraction) => clock(times[0] + span * fraction, { seconds: span < 600e9 });
  const labels = [0, 0.25, 0.5, 0.75].map((fraction) => h("span", label(fraction)));
  return h("div.times", labels, h("span", "now"));
}

export function usageChart(visit) {
  const recent = memory(5000);
  /** The sample under the pointer, or `null` for the present. */
  let pointed = null;
  const point = (at) => {
    pointed = at;
    visit.redraw();
  };

  async function load(queues, top, resource) {
    const asked = { queue: top.Name, partition: top.Partition, resource, span: chosenSpan() };
    const history = await recent(JSON.stringify(asked), () => get("overview/usage", asked));
    return plot(history, queues, top, resource);
  }

  function view(chart) {
    const last = chart.times.length - 1;
    const at = Math.min(pointed ?? last, last);
    const attributes = {
      tabindex: 0,
      role: "slider",
      "aria-label": "Moment shown in the legend",
      "aria-valuenow": at,
      "aria-valuemax": last,
      "aria-valuetext": `${clock(chart.times[at])}: demand ${amount(chart.resource, chart.demand[at])}`,
      onpointermove({ clientX, currentTarget }) {
        const box = currentTarget.getBoundingClientRect();
        const fraction = (clientX - box.left) / box.width;
        const found = chart.times.findIndex((_, each) => across(chart, each) >= fraction);
        point(found < 0 ? null : found);
      },
      onkeydown(event) {
        if (!Object.hasOwn(KEYS, event.key)) return;
        event.preventDefault();
        point(Math.min(Math.max(at + KEYS[event.key], 0), last));
      },
      onpointerleave: () => point(null),
      onblur: () => queueMicrotask(() => point(null)),
    };
    const ticks = chart.ticks.toReversed().map((tick) => h("span", figure(chart.resource, tick)));
    const spans = SPANS.map((span) => [span, span]);
    return card(
      {
        key: "usage",
        title: `${RESOURCES[chart.resource].label} use over time`,
        aside: choice("span", chosenSpan(), spans),
      },
      h(
        "div.chart",
        h("div.ticks", ticks),
        h(
          "div.plot",
          attributes,
          h(
            "div.grid",
            ticks.map(() => h("i")),
          ),
          drawing(chart),
          pointed !== null && h("i.cursor", { style: { left: width(across(chart, at)) } }),
        ),
        timeAxis(chart),
      ),
      legend(chart, at),
    );
  }

  return { load, view };
}
