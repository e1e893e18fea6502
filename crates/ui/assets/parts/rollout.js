// Rollouts, which Nomad calls deployments: their progress, and steering them.

import { path, put } from "../core/api.js";
import { h } from "../core/dom.js";
import { number, shortId, sum } from "../core/format.js";
import { to } from "../core/location.js";
import { session } from "../core/session.js";
import { parts } from "./bars.js";
import { action } from "./dialog.js";
import { card, note, when } from "./layout.js";
import { status } from "./status.js";
import { subject, table } from "./table.js";

/** For the API's `filter`. */
export const UNDER_WAY = 'Status != "successful" and Status != "failed" and Status != "cancelled"';

export function isUnderWay(rollout) {
  return !["successful", "failed", "cancelled"].includes(rollout.Status);
}

function groupsOf(rollout) {
  return Object.entries(rollout.TaskGroups).map(([Name, group]) => ({ Name, ...group }));
}

export function awaitsPromotion(rollout) {
  const waits = (group) => group.DesiredCanaries > 0 && !group.Promoted;
  return isUnderWay(rollout) && groupsOf(rollout).some(waits);
}

export function rolloutStatus(rollout) {
  if (rollout.Status !== "running") return status(rollout.Status);
  return awaitsPromotion(rollout) ? status("awaits promotion", "warn") : status("rolling", "busy");
}

function progress(groups) {
  const total = (field) => sum(groups.map((group) => group[field]));
  const [healthy, unhealthy] = [total("HealthyAllocs"), total("UnhealthyAllocs")];
  const starting = Math.max(total("PlacedAllocs") - healthy - unhealthy, 0);
  const counts = { healthy, starting, unhealthy };
  const whole = Math.max(total("DesiredTotal"), sum(Object.values(counts)));
  return h(
    "span.load.copies",
    parts(counts, Object.keys(counts), whole),
    h("span", `${number(healthy)}/${number(total("DesiredTotal"))}`),
  );
}

function steering(visit, rollout) {
  const { ID, JobID, Namespace, JobVersion } = rollout;
  const steer = (verb, body, options) =>
    action(visit, {
      allowed: session.may(`${verb}-deployment`, Namespace),
      needs: `submit-job in namespace ${Namespace}`,
      question: `${options.label} version ${JobVersion} of ${JobID}?`,
      run: () => put(path`deployment/${verb}/${ID}`, body, { namespace: Namespace }),
      ...options,
    });
  const isPaused = rollout.Status === "paused";
  const reverts = groupsOf(rollout).some((group) => group.AutoRevert);
  const pausing = isPaused
    ? { label: "Resume", detail: "The rollout goes on.", done: "The rollout goes on" }
    : { label: "Pause", detail: "Nothing more is replaced until it resumes.", done: "Paused" };
  const failing = {
    label: "Fail",
    tone: "danger",
    detail: `The rollout ends${reverts ? ", and the job reverts to its last stable version" : ""}.`,
    done: "The rollout has been failed",
  };
  const promoting = {
    label: "Promote",
    tone: "primary",
    detail: "The canaries are accepted, and the other allocations are replaced.",
    done: `Promoted version ${JobVersion} of ${JobID}`,
  };
  return h(
    "div.actions",
    steer("pause", { Pause: !isPaused }, pausing),
    steer("fail", {}, failing),
    awaitsPromotion(rollout) && steer("promote", { All: true }, promoting),
  );
}

/** One that is under way. */
export function rolloutCard(visit, rollout, title) {
  const canaries = (it) =>
    it.DesiredCanaries > 0
      ? `${it.PlacedCanaries?.length ?? 0}/${it.DesiredCanaries}${it.Promoted ? ", promoted" : ""}`
      : h("span.none", "–");
  const columns = [
    ["Group", (it) => it.Name],
    ["Healthy", (it) => progress([it]), "wide"],
    ["Canaries", canaries, "figure"],
    ["Placed", (it) => it.PlacedAllocs, "figure minor"],
    ["Unhealthy", (it) => it.UnhealthyAllocs, "figure minor"],
    ["Deadline", (it) => when(it.RequireProgressBy), "figure minor"],
  ];
  const { ID, JobID, Namespace } = rollout;
  const allocations = `${to.job(JobID, Namespace)}?deployment=${ID}`;
  return card(
    { title, key: ID, aside: steering(visit, rollout) },
    h(
      "p.summary.cluster",
      rolloutStatus(rollout),
      h("span", rollout.StatusDescription),
      subject(allocations, "Its allocations"),
    ),
    table(columns, groupsOf(rollout), (it) => it.Name),
  );
}

export function rolloutTable(rollouts, { ofOneJob = false } = {}) {
  const job = (it) => [
    subject(to.job(it.JobID, it.Namespace, "deployments"), it.JobID),
    it.Namespace !== "default" && note(it.Namespace),
  ];
  const columns = [
    ofOneJob ? ["ID", (it) => h("code", shortId(it.ID)), "minor"] : ["Job", job, "inline"],
    ["Version", (it) => it.JobVersion],
    ["State", rolloutStatus],
    ["Healthy", (it) => progress(groupsOf(it)), "minor"],
    ["Outcome", (it) => h("span.none", it.StatusDescription), "minor"],
    ["Started", (it) => when(it.CreateTime), "figure"],
  ];
  return table(columns, rollouts, (it) => it.ID);
}
