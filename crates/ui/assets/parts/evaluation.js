// Evaluations, and why one could not place a group.

import { h } from "../core/dom.js";
import { count, shortId } from "../core/format.js";
import { to } from "../core/location.js";
import { notice, when } from "./layout.js";
import { status } from "./status.js";
import { subject, table } from "./table.js";

function causes(metrics) {
  const each = (counts, describe) =>
    Object.entries(counts ?? {}).map(([cause, nodes]) => describe(cause, count(nodes, "node")));
  const found = [
    ...each(metrics.ConstraintFiltered, (cause, nodes) => `${nodes} ruled out by ${cause}`),
    ...each(metrics.DimensionExhausted, (cause, nodes) => `${nodes} without enough ${cause}`),
    ...(metrics.QuotaExhausted ?? []),
  ];
  if (found.length === 0 && metrics.NodesEvaluated === 0) return "No node is eligible.";
  return found.join("\n");
}

/** `failures` is the `FailedTGAllocs` of an evaluation or a plan. */
export function placementFailures(failures) {
  return Object.entries(failures ?? {}).map(([group, metrics]) => {
    const copies = count(metrics.CoalescedFailures + 1, "allocation");
    return notice("warn", `${copies} of ${group} cannot be placed for now.`, causes(metrics));
  });
}

export function evaluationTable(evaluations, { ofOneJob = false } = {}) {
  const job = (it) => h("a.quiet", { href: to.job(it.JobID, it.Namespace) }, it.JobID);
  const columns = [
    ["ID", (it) => subject(to.evaluation(it.ID), h("code", shortId(it.ID)))],
    !ofOneJob && ["Job", job],
    ["State", (it) => status(it.Status)],
    ["Triggered by", (it) => it.TriggeredBy, "minor"],
    ["Not placed", (it) => Object.keys(it.FailedTGAllocs ?? {}).join(", "), "minor"],
    ["Created", (it) => when(it.CreateTime), "figure"],
  ];
  return table(columns, evaluations, (it) => it.ID);
}
