// Why work waits, and the line that it waits in.

import { get, path, unlessMissing } from "../core/api.js";
import { h } from "../core/dom.js";
import { amounts, capitalized, clock, count, duration, toDate } from "../core/format.js";
import { memory } from "../core/live.js";
import { to } from "../core/location.js";
import { card, facts, note, separated, when } from "./layout.js";
import { tag } from "./status.js";
import { subject } from "./table.js";

/** The most that a queue's status lists. */
export const MAX_LISTED = 1000;
const BLOCKERS = {
  dependency: "Dependency",
  "queue-limit": "Queue limit",
  line: "In line",
  constraint: "Constraint",
  shortfall: "No room",
  delay: "Delay",
};

/** The address of the job or application in a row of a queue's status; `null` if it is concealed. */
function addressOf({ JobID, Namespace, AppPool }) {
  if (!JobID) return null;
  return AppPool ? to.application(JobID, AppPool) : to.job(JobID, Namespace);
}

export function workLink(row) {
  return row.JobID ? subject(addressOf(row), row.JobID) : h("span.none", "Someone else's job");
}

function blocker(why) {
  return tag(BLOCKERS[why.Blocker] ?? why.Blocker, why.Blocker === "constraint" ? "bad" : "warn");
}

function holder(it) {
  return h(
    "span.holder",
    it.JobID ? h("a", { href: addressOf(it) }, it.JobID) : "a job",
    ` in ${it.Queue} `,
    h(
      "span.none",
      "(",
      separated([amounts(it.Holds), it.Until && ["ends ", when(it.Until)]], "; "),
      ")",
    ),
  );
}

/** For the page of one job or application. */
export function whyCard(why) {
  if (!why || why.Blocker === "nothing") return null;
  const start = why.ExpectedStart && [when(why.ExpectedStart), `, at ${clock(why.ExpectedStart)}`];
  return card(
    { title: "Why is it waiting?", aside: blocker(why) },
    h("p.reason", `${capitalized(why.Reason)}.`),
    h(
      "div.rows",
      facts([
        ["Place in line", why.Ahead > 0 && `Behind ${count(why.Ahead, "other job")}`],
        ["Held by", why.Holders.length > 0 && why.Holders.map(holder)],
        ["To start it", capitalized(why.Remedy)],
        ["Expected start", start],
      ]),
    ),
  );
}

/** The waiting work of some queues' statuses, each with its place in its leaf. */
export function inLine(statuses) {
  return statuses.flatMap(({ Queue: { Partition }, Pending }) => {
    const lengths = new Map();
    return Pending.toSorted((a, b) => a.Queue.localeCompare(b.Queue)).map((gang) => {
      lengths.set(gang.Queue, (lengths.get(gang.Queue) ?? 0) + 1);
      return { ...gang, Partition, place: lengths.get(gang.Queue) };
    });
  });
}

/** What waits under the queues of one name, in all partitions. */
export async function loadLine(queues, name = "root") {
  const ask = (top) => get(path`queue/${name}`, { partition: top.Partition });
  return inLine(await Promise.all(queues.filter((it) => it.Name === name).map(ask)));
}

/** Gives gangs their `why`. The scheduler works each out anew, so it is asked sparingly. */
export function explainer() {
  const recent = memory(10_000);
  const ask = ({ JobID, Namespace, AppPool }) =>
    AppPool
      ? get(path`app/${JobID}/why`, { pool: AppPool })
      : get(path`job/${JobID}/why`, { namespace: Namespace });
  const explain = async (gang) => {
    if (!gang.JobID) return gang;
    const key = JSON.stringify([addressOf(gang), gang.Reason, gang.place, gang.Reserved]);
    return { ...gang, why: await recent(key, () => ask(gang).catch(unlessMissing)) };
  };
  return (gangs) => Promise.all(gangs.map(explain));
}

function expectedStart({ why, ExpectedStart, Reserved }) {
  const time = ExpectedStart ?? why?.ExpectedStart;
  if (!time) return [h("span.none", "Unknown"), Reserved && note("room is held")];
  const isDue = toDate(time) <= Date.now();
  return [
    h("strong", isDue ? "Any moment" : when(time)),
    note(separated([clock(time), Reserved ? "reserved" : "estimate"])),
  ];
}

function entry(gang, isBrief) {
  const { why } = gang;
  const isExplained = why && why.Blocker !== "nothing";
  return h(
    "li",
    { key: addressOf(gang) },
    h("span.place", { title: `Number ${gang.place} in ${gang.Queue}` }, gang.place),
    h(
      "div.who",
      workLink(gang),
      note(h("a", { href: to.queue(gang.Queue, gang.Partition) }, gang.Queue)),
      !isBrief && note(separated([count(gang.Copies, "run"), amounts(gang.Asks)], " with ")),
      !isBrief &&
        note(`Priority ${gang.Priority} · waited ${duration(Date.now() - toDate(gang.Since))}`),
    ),
    h(
      "div.why",
      h("p", isExplained && blocker(why), capitalized(isExplained ? why.Reason : gang.Reason)),
      !isBrief && why?.Holders.length > 0 && note(h("b", "Held by: "), holder(why.Holders[0])),
      !isBrief && why?.Remedy && note(h("b", "To start it: "), why.Remedy),
    ),
    h("div.start", expectedStart(gang)),
  );
}

export function waitingLine(gangs, { isBrief = false } = {}) {
  const labels = [h("span.place", "#"), h("div.who", "Work"), h("div.why", "Why it waits")];
  return h(
    "ol.line",
    { class: isBrief && "brief" },
    h("li.labels", { "aria-hidden": true }, labels, h("div.start", "Expected start")),
    gangs.map((gang) => entry(gang, isBrief)),
  );
}
