// @ts-check
// The runs that have ended: when and how, and what they used of what they asked for.

import { getPage } from "../core/api.js";
import { h } from "../core/dom.js";
import { capitalized, count, duration, number } from "../core/format.js";
import { memory } from "../core/live.js";
import { query, to, withQuery } from "../core/location.js";
import { needToReadJobs } from "../core/visit.js";
import {
  activeFilter,
  chosenNamespace,
  namespaceSelect,
  searchBox,
  select,
  toolbar,
} from "../parts/controls.js";
import { card, empty, heading, note, separated, when } from "../parts/layout.js";
import { boundsOf, chosenPeriod, DAY_MS, HOUR_MS, timeLabels } from "../parts/periods.js";
import { legend, stackedColumns, usedAgainstAsked } from "../parts/plot.js";
import { BYTES, CORES, coresUsed, cpuBar, memoryBar } from "../parts/real-use.js";
import { status } from "../parts/status.js";
import { pageOf, pager, subject, table } from "../parts/table.js";

const PERIODS = ["1h", "24h", "7d", "30d"];
/** The latest so many are plotted and listed. */
const MAX_RUNS = 2000;
const MAX_COLUMNS = 48;
/** How long a column may be. */
const STEPS = [
  ...[1, 10, 60, 120, 600, 1800].map((seconds) => seconds * 1000),
  ...[HOUR_MS, 6 * HOUR_MS, DAY_MS],
];
/** @type {Record<string, string>} The class that colours each outcome. */
const OUTCOMES = {
  succeeded: "good",
  failed: "bad",
  "out-of-memory": "series-2",
  "timed-out": "warn",
  preempted: "series-0",
  requeued: "series-3",
  lost: "series-4",
  cancelled: "idle",
};
const FILTERS = ["job", "user", "queue", "pool", "node"];

/** @param {string} outcome */
function outcomeName(outcome) {
  return capitalized(outcome.replaceAll("-", " "));
}

/** @param {Api.Run} run */
function runName({ Job, Elements }) {
  return Elements
    ? `${Job}[${Elements.length > 24 ? `${Elements.slice(0, 24)}…` : Elements}]`
    : Job;
}

/**
 * @param {Api.Run[]} runs
 * @param {number} since
 * @param {number} until
 */
function outcomePlot(runs, since, until) {
  const step = STEPS.find((step) => (until - since) / step <= MAX_COLUMNS) ?? DAY_MS;
  const bounds = boundsOf(since, until, step);
  const series = Object.entries(OUTCOMES).flatMap(([outcome, kind]) => {
    const values = bounds.slice(1).map(() => 0);
    for (const { Outcome, Ended } of runs) {
      const column = Math.floor(((Ended ?? 0) / 1e6 - bounds[0]) / step);
      if (Outcome === outcome && column in values) values[column] += 1;
    }
    return values.some(Boolean) ? { label: outcomeName(outcome), kind, values } : [];
  });
  const scale = { format: number, isWhole: true };
  return stackedColumns({ label: "Runs that ended", ...timeLabels(bounds), series, scale });
}

/**
 * @param {string} title
 * @param {Api.Run[]} runs
 * @param {import("../parts/plot.js").Scale} scale
 * @param {(run: Api.Run) => [used: number | null, asked: number]} measure
 */
function usePlot(title, runs, scale, measure) {
  const dots = runs.flatMap((run) => {
    const [used, asked] = measure(run);
    if (used === null) return [];
    const title = `${runName(run)}: ${scale.format(used)} of ${scale.format(asked)}`;
    return { asked, used, kind: OUTCOMES[run.Outcome], title };
  });
  if (dots.length === 0) return null;
  return card(
    { title, aside: note("Asked for, across; used, upwards") },
    usedAgainstAsked({ label: title, dots, scale }),
    legend([{ label: "A run on this line used all that it asked for", kind: "line" }]),
  );
}

/** @param {Api.Run[]} runs */
function runTable(runs) {
  /** @type {(name: string, value: string) => View} */
  const filter = (name, value) => value && h("a", { href: withQuery({ [name]: value }) }, value);
  /** @param {Api.Run} run */
  const name = (run) => [
    subject(withQuery({ job: run.Job }), runName(run)),
    note(
      separated([filter("user", run.User), filter("queue", run.Queue), filter("node", run.Node)]),
    ),
  ];
  /** @type {(from: number | null, to: number | null) => View} */
  const between = (from, to) => from && to && duration((to - from) / 1e6);
  /** @param {Api.Run} run */
  const outcome = ({ Outcome, Cause }) => [
    status(outcomeName(Outcome), OUTCOMES[Outcome]),
    Cause && capitalized(Cause) !== outcomeName(Outcome) && note(Cause),
  ];
  /** @type {Column<Api.Run>[]} */
  const columns = [
    ["Run", name],
    ["Outcome", outcome],
    ["Waited", (run) => between(run.Submitted, run.Started), "figure minor"],
    ["Ran", (run) => between(run.Started, run.Ended), "figure minor"],
    ["Cores used", cpuBar, "minor"],
    ["Peak memory", memoryBar, "minor"],
    ["Ended", (run) => when(run.Ended), "figure"],
  ];
  return table(columns, runs, (run) => run.ID);
}

export function historyPage() {
  const recent = memory(5000);

  function load() {
    needToReadJobs();
    const { search: name, outcome = Object.keys(OUTCOMES).join(), ...given } = query();
    const filters = Object.fromEntries(FILTERS.map((filter) => [filter, given[filter]]));
    const asked = { ...filters, name, outcome, namespace: chosenNamespace(), per_page: MAX_RUNS };
    const { length } = chosenPeriod(PERIODS);
    return recent(JSON.stringify([asked, length]), async () => {
      // With an `until` that has passed, the server need not go through all that still runs.
      const [since, until] = [Date.now() - length, Date.now()];
      const times = { since: new Date(since).toISOString(), until: new Date(until).toISOString() };
      return { ...(await getPage("history", { ...asked, ...times })), since, until };
    });
  }

  /** @param {{ rows: Api.Run[], next: string | null, since: number, until: number }} data */
  function view({ rows, next, since, until }) {
    const outcomes = Object.keys(OUTCOMES).map((outcome) => [outcome, outcomeName(outcome)]);
    const page = pageOf(rows);
    const from = next ? (rows[rows.length - 1]?.Ended ?? 0) / 1e6 || since : since;
    const aside = note(next && `Only the latest ${count(rows.length, "run")}`);
    const { job, namespace } = query();
    return [
      heading("History", {
        lead: "The runs that have ended.",
        actions: [
          job && namespace && h("a.button", { href: to.job(job, namespace) }, "Open the job"),
          chosenPeriod(PERIODS).control,
        ],
      }),
      card(
        { key: "filters" },
        toolbar(
          searchBox("A job's whole name"),
          FILTERS.map(activeFilter),
          select("outcome", query().outcome ?? "", [["", "Any outcome"], ...outcomes]),
          namespaceSelect(),
        ),
        rows.length === 0 &&
          empty("history", "No run has ended", "Try a longer period, or fewer filters."),
      ),
      rows.length > 0 && [
        card({ title: "Runs that ended", aside }, outcomePlot(rows, from, until)),
        h(
          "div.columns",
          usePlot("Peak memory", rows, BYTES, (run) => [
            run.PeakMemory,
            run.Asked.MemoryMB * 2 ** 20,
          ]),
          usePlot("Cores used", rows, CORES, (run) => [coresUsed(run), run.Asked.Cores]),
        ),
        card({ key: "runs" }, runTable(page.Rows), pager(page)),
      ],
    ];
  }

  return { title: "History", load, view };
}
