// @ts-check
// Who has held how much over time, and how much of it they really used.

import { get } from "../core/api.js";
import { Background } from "../core/background.js";
import { h } from "../core/dom.js";
import { capitalized, duration, number, percent, ratio, sum } from "../core/format.js";
import { memory } from "../core/live.js";
import { query, to } from "../core/location.js";
import { needToReadJobs } from "../core/visit.js";
import { width } from "../parts/bars.js";
import { choice, chosenNamespace, namespaceSelect } from "../parts/controls.js";
import { card, empty, heading, note, notice, stat } from "../parts/layout.js";
import { boundsOf, chosenPeriod, DAY_MS, HOUR_MS, timeLabels } from "../parts/periods.js";
import { stackedColumns } from "../parts/plot.js";
import { pageOf, pager, subject, table } from "../parts/table.js";

const PERIODS = ["24h", "7d", "30d"];
/** @type {Record<string, number>} How long a column is. Each takes a request. */
const STEPS = { "24h": HOUR_MS, "7d": 6 * HOUR_MS, "30d": DAY_MS };
const GROUPINGS = ["queue", "user", "pool", "namespace"];
/** As many as the stylesheet has colours for. The smallest of any more are drawn as one. */
const MAX_SERIES = 6;
const PRESENT_MS = 10_000;
const PAST_MS = 600_000;

/** @typedef {{ label: string, unit: string, of: (totals: Api.Totals) => number }} Measure */
/** @type {Record<string, Measure>} */
const MEASURES = {
  vcore: { label: "CPU", unit: "Core-hours", of: (totals) => totals.CoreSeconds / 3600 },
  memory: {
    label: "Memory",
    unit: "GiB-hours",
    of: (totals) => totals.MemoryMBSeconds / 1024 / 3600,
  },
  gpu: { label: "GPU", unit: "GPU-hours", of: (totals) => totals.GPUSeconds / 3600 },
};

/** @param {number} value */
function hours(value) {
  return value > 0 && value < 0.01 ? value.toPrecision(1) : number(value);
}

/**
 * @param {number} used
 * @param {number} held By the runs that were measured.
 */
function efficiency(used, held) {
  if (!(held > 0)) return note("Not measured");
  const bar = h(
    "span.meter",
    { class: used > held && "full" },
    h("i", { style: { width: width(used / held) } }),
  );
  return h("span.load.efficiency", bar, h("span", percent(used / held)));
}

/** @param {Api.UsageRow[]} rows */
function totalStats(rows) {
  /** @param {(totals: Api.Totals) => number} figure */
  const total = (figure) => sum(rows.map((row) => figure(row.Totals)));
  /** @type {(used: keyof Api.Totals, held: keyof Api.Totals, words: string) => View} */
  const share = (used, held, words) => {
    const [part, whole] = [used, held].map((field) => total((totals) => totals[field]));
    return note(whole > 0 ? `${percent(part / whole)} ${words}` : "Use not measured yet");
  };
  /** @type {(measure: Measure, detail: View) => View} */
  const held = ({ unit, of }, detail) => stat({ label: unit, value: hours(total(of)) }, detail);
  const runs = total((totals) => totals.Runs);
  const waited = total((totals) => totals.WaitSeconds);
  return h(
    "div.stats",
    stat(
      { label: "Runs started", value: number(runs) },
      note(`Waited ${duration(ratio(waited, runs) * 1000)} on average`),
    ),
    held(MEASURES.vcore, share("CPUSeconds", "MeasuredCoreSeconds", "really used")),
    held(MEASURES.memory, share("PeakMBSeconds", "MeasuredMBSeconds", "used at the peak")),
    total(MEASURES.gpu.of) > 0 && held(MEASURES.gpu, note("As asked for")),
  );
}

/** @param {Visit} visit */
export function usagePage(visit) {
  const recent = memory(PRESENT_MS);
  /** @type {Background<{ Rows: Api.UsageRow[] }>} By the parameters of the request. */
  const reports = new Background(
    visit,
    (key) => get("usage", JSON.parse(key)),
    (key) => (Date.parse(JSON.parse(key).until) > Date.now() ? PRESENT_MS : PAST_MS),
  );

  async function load() {
    needToReadJobs();
    const by = GROUPINGS.find((grouping) => grouping === query().by) ?? GROUPINGS[0];
    const { name, length } = chosenPeriod(PERIODS);
    const bounds = boundsOf(Date.now() - length + STEPS[name], Date.now(), STEPS[name]);
    /** @type {(since: number, until: number) => string} */
    const keyOf = (since, until) =>
      JSON.stringify({
        by,
        namespace: chosenNamespace(),
        since: new Date(since),
        until: new Date(until),
      });
    const keys = bounds.slice(1).map((end, position) => keyOf(bounds[position], end));
    const whole = keyOf(bounds[0], bounds[keys.length]);
    /** @type {{ Rows: Api.UsageRow[] }} */
    const { Rows } = await recent(whole, () => get("usage", JSON.parse(whole)));
    reports.want(Rows.length > 0 ? keys.toReversed() : []);
    return { by, bounds, keys, rows: Rows };
  }

  /**
   * @param {Awaited<ReturnType<typeof load>>} data Its rows begin with the largest.
   * @param {Measure} measure
   */
  function plot({ by, bounds, keys, rows }, { unit, of }) {
    const names = rows.filter((row) => of(row.Totals) > 0).map((row) => row.Key[by]);
    const named = names.length > MAX_SERIES ? names.slice(0, MAX_SERIES - 1) : names;
    /** @param {(name: string) => boolean} includes */
    const valuesOf = (includes) =>
      keys.map((key) => {
        const own = (reports.get(key).value?.Rows ?? []).filter((row) => includes(row.Key[by]));
        return sum(own.map((row) => of(row.Totals)));
      });
    const lines = named.map((label) => ({ label, values: valuesOf((name) => name === label) }));
    if (named !== names) {
      lines.push({ label: "others", values: valuesOf((name) => !named.includes(name)) });
    }
    const series = lines.map((line, position) => ({ ...line, kind: `series-${position}` }));
    const error = keys.map((key) => reports.get(key).error).find(Boolean);
    return [
      error && notice("warn", "Some columns are missing.", error.message),
      stackedColumns({ label: unit, ...timeLabels(bounds), series, scale: { format: hours } }),
    ];
  }

  /**
   * @param {string} by
   * @param {Api.UsageRow[]} rows
   * @param {Measure} measure
   */
  function rowTable(by, rows, measure) {
    const scope = { namespace: query().namespace, period: chosenPeriod(PERIODS).name };
    /** @param {Api.UsageRow} row */
    const name = ({ Key }) => subject(to.page("history", { ...scope, [by]: Key[by] }), Key[by]);
    /** @type {Column<Api.UsageRow>[]} */
    const columns = [
      [capitalized(by), name],
      ["Runs", ({ Totals }) => number(Totals.Runs), "figure minor"],
      [
        "Mean wait",
        ({ Totals }) => duration(ratio(Totals.WaitSeconds, Totals.Runs) * 1000),
        "figure minor",
      ],
      [measure.unit, ({ Totals }) => hours(measure.of(Totals)), "figure"],
      ["CPU used", ({ Totals }) => efficiency(Totals.CPUSeconds, Totals.MeasuredCoreSeconds)],
      [
        "Memory used",
        ({ Totals }) => efficiency(Totals.PeakMBSeconds, Totals.MeasuredMBSeconds),
        "minor",
      ],
    ];
    const page = pageOf(rows);
    return [table(columns, page.Rows, (row) => row.Key[by]), pager(page)];
  }

  /** @param {Awaited<ReturnType<typeof load>>} data */
  function view(data) {
    const resource = Object.keys(MEASURES).find((name) => name === query().resource) ?? "vcore";
    const measure = MEASURES[resource];
    const rows = data.rows.toSorted((a, b) => measure.of(b.Totals) - measure.of(a.Totals));
    const groupings = GROUPINGS.map((grouping) => [grouping, capitalized(grouping)]);
    const resources = Object.entries(MEASURES).map(([name, { label }]) => [name, label]);
    const aside = choice("resource", resource, resources);
    return [
      heading("Usage", {
        lead: "What runs asked for, for as long as they ran.",
        actions: [
          namespaceSelect(),
          choice("by", data.by, groupings),
          chosenPeriod(PERIODS).control,
        ],
      }),
      rows.length === 0
        ? card({}, empty("usage", "Nothing has run", "Try a longer period."))
        : [
            totalStats(rows),
            card(
              { key: "plot", title: `${measure.unit} by ${data.by}`, aside },
              plot({ ...data, rows }, measure),
            ),
            card({ key: "rows" }, rowTable(data.by, rows, measure)),
          ],
    ];
  }

  return { title: "Usage", load, view };
}
