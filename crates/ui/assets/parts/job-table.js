// A page of jobs.

import { get } from "../core/api.js";
import { h } from "../core/dom.js";
import { number } from "../core/format.js";
import { query, to } from "../core/location.js";
import { parts } from "./bars.js";
import { note, separated, when } from "./layout.js";
import { status } from "./status.js";
import { chosenPage, PER_PAGE, subject, table } from "./table.js";

export const JOB_STATES = ["running", "waiting", "failed", "succeeded", "stopped"];
export const LIVE_COPIES = ["Running", "Starting", "Unknown", "Queued"];
export const ALL_COPIES = [...LIVE_COPIES, "Complete", "Failed", "Lost"];

/** The page that the address asks for, of the jobs in `scope`. */
export function loadJobs(scope) {
  const { search, state, queue, pool } = query();
  const paging = { page: chosenPage(), per_page: PER_PAGE };
  return get("overview/jobs", { search, state, queue, pool, ...paging, ...scope });
}

export function kindOf(job) {
  const traits = [job.Periodic && "periodic", job.Parameterized && "parameterized"];
  return [...traits, job.Type, job.Gang && "gang"].filter(Boolean).join(" ");
}

/** What has ended is history for a service, but progress for batch work. */
export function copiesBar(type, counts) {
  const order = type.endsWith("batch") ? ["Complete", ...LIVE_COPIES, "Failed"] : LIVE_COPIES;
  const wanted = LIVE_COPIES.reduce((total, word) => total + counts[word], 0);
  const text = wanted > 0 ? `${number(counts.Running)}/${number(wanted)}` : "";
  return h("span.load.copies", parts(counts, order), h("span", text));
}

export function jobTable(jobs) {
  const name = (job) => [
    subject(to.job(job.ID, job.Namespace), job.ID),
    note(
      separated([
        job.Name !== job.ID && job.Name,
        kindOf(job),
        job.Namespace !== "default" && job.Namespace,
      ]),
    ),
  ];
  const columns = [
    ["Job", name],
    ["State", (job) => status(job.State)],
    ["Running", (job) => copiesBar(job.Type, job.Copies), "minor"],
    ["Queue", (job) => h("a.quiet", { href: to.queue(job.Queue) }, job.Queue), "minor"],
    ["Pool", (job) => job.NodePool, "minor"],
    ["Priority", (job) => job.Priority, "figure minor"],
    ["Submitted", (job) => when(job.SubmitTime), "figure"],
  ];
  return table(columns, jobs, (job) => to.job(job.ID, job.Namespace));
}
