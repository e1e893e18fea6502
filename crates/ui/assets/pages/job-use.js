// @ts-check
// The tab of a job that sets what its running allocations use beside what they asked for.

import { get, path } from "../core/api.js";
import { Background } from "../core/background.js";
import { h } from "../core/dom.js";
import { to } from "../core/location.js";
import { nodeLink } from "../parts/allocation-table.js";
import { card, empty, more, note } from "../parts/layout.js";
import { askedBy, BYTES, MEGAHERTZ, useBar, usedIn } from "../parts/real-use.js";
import { chosenPage, pager, subject, table } from "../parts/table.js";

/** Each is measured on its node. */
const PER_PAGE = 20;
const SAMPLE_MS = 3000;

/** @typedef {Record<"used" | "asked", import("../parts/real-use.js").Use>} Measurement */

/** @type {WeakMap<Visit, Background<Measurement>>} */
const measurements = new WeakMap();

/** @param {Visit} visit */
function measurementsOf(visit) {
  /** @type {Map<string, Api.Allocation["AllocatedResources"]>} What is given never changes. */
  const given = new Map();
  /** @param {string} id */
  const measure = async (id) => {
    const resources = given.get(id) ?? (await get(path`allocation/${id}`)).AllocatedResources;
    given.set(id, resources);
    /** @type {Api.AllocationUsage} */
    const usage = await get(path`client/allocation/${id}/stats`);
    return { used: usedIn(usage), asked: askedBy(Object.values(resources.Tasks)) };
  };
  const known = measurements.get(visit) ?? new Background(visit, measure, () => SAMPLE_MS);
  measurements.set(visit, known);
  return known;
}

export const useTab = {
  name: "use",
  label: "Use",

  /** @param {{ visit: Visit, job: Api.Job }} context */
  async load({ visit, job }) {
    const scope = { job: job.ID, namespace: job.Namespace, state: "running" };
    /** @type {Api.Page<Api.AllocationRow>} */
    const page = await get("overview/allocations", {
      ...scope,
      page: chosenPage(),
      per_page: PER_PAGE,
    });
    const measured = measurementsOf(visit);
    measured.want(page.Rows.filter((row) => !row.BatchJob).map((row) => row.ID));
    return { page, measured };
  },

  /** @param {{ job: Api.Job, page: Api.Page<Api.AllocationRow>, measured: Background<Measurement> }} data */
  view({ job, page, measured }) {
    /** @type {(row: Api.AllocationRow, resource: "cpu" | "memory") => View} */
    const cell = (row, resource) => {
      const { value, error } = measured.get(row.ID);
      const scale = resource === "cpu" ? MEGAHERTZ : BYTES;
      if (value) return useBar(value.used[resource], value.asked[resource], scale);
      if (row.BatchJob) return note("Not measured while it runs");
      return h("span.note", { title: error?.message }, error ? "No answer" : "Measuring…");
    };
    /** @type {Column<Api.AllocationRow>[]} */
    const columns = [
      ["Allocation", (row) => subject(to.allocation(row.ID), row.Name)],
      ["Node", nodeLink, "minor"],
      ["CPU", (row) => cell(row, "cpu")],
      ["Memory", (row) => cell(row, "memory")],
    ];
    const history = to.page("history", { job: job.ID, namespace: job.Namespace, period: "30d" });
    return card(
      { title: "Used, of what was asked for", aside: more("Runs that have ended", history) },
      page.Total > 0
        ? table(columns, page.Rows, (row) => row.ID)
        : empty("usage", "Nothing runs", "The history has what earlier runs used."),
      pager(page, PER_PAGE),
    );
  },
};
