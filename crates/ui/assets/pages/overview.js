// The state of the cluster at a glance.

import { get, getPage, unlessMissing } from "../core/api.js";
import { h } from "../core/dom.js";
import { count, duration, number, sum, toDate } from "../core/format.js";
import { to } from "../core/location.js";
import { session } from "../core/session.js";
import { need } from "../core/visit.js";
import { loadColumns, parts } from "../parts/bars.js";
import { JOB_STATES, LIVE_COPIES } from "../parts/job-table.js";
import { card, empty, heading, more, note, separated, stat } from "../parts/layout.js";
import { depthOf, queueTree, resourceChooser, shareLegend } from "../parts/queue-tree.js";
import { loadRestrictions, restrictionAlerts } from "../parts/restrictions.js";
import { awaitsPromotion, UNDER_WAY } from "../parts/rollout.js";
import { tally } from "../parts/status.js";
import { subject, table } from "../parts/table.js";
import { usageChart } from "../parts/usage-chart.js";
import { explainer, loadLine, MAX_LISTED, waitingLine } from "../parts/why.js";
import { runButton } from "./jobs.js";
import { NODE_STATES } from "./nodes.js";
import { choosePartition } from "./queues.js";

const MAX_QUEUES = 9;
const MAX_WAITING = 4;
const MAX_ROLLOUTS = 20;

export function overviewPage(visit) {
  const chart = usageChart(visit);
  const chooseResource = resourceChooser();
  const explain = explainer();

  async function loadWork() {
    const [totals, all, rollouts, services] = await Promise.all([
      get("overview", { namespace: "*" }),
      get("queues"),
      getPage("deployments", { namespace: "*", filter: UNDER_WAY, per_page: MAX_ROLLOUTS }),
      // During an upgrade, the leader may lack this route.
      get("overview/services", { namespace: "*", per_page: 1 }).catch(unlessMissing),
    ]);
    const { queues, control } = choosePartition(all);
    const { resource } = chooseResource(queues[0]);
    const [usage, line] = await Promise.all([
      chart.load(queues, queues[0], resource),
      loadLine(all),
    ]);
    const next = await explain(line.toSorted((a, b) => a.place - b.place).slice(0, MAX_WAITING));
    return { totals, queues, control, usage, rollouts: rollouts.rows, line, next, services };
  }

  async function load() {
    const readsJobs = session.may("read-job");
    need(readsJobs || session.readsNodes, "read-job in some namespace, or node:read");
    const [work, pools, restrictions] = await Promise.all([
      readsJobs && loadWork(),
      session.readsNodes && get("overview/pools"),
      session.readsNodes && loadRestrictions(),
    ]);
    return { work, pools, restrictions };
  }

  function view({ work, pools, restrictions }) {
    const nodes = pools && nodeCounts(pools);
    const actions = work && [work.control, chooseResource(work.queues[0]).control, runButton()];
    return [
      heading("Overview", { actions }),
      attention(work, nodes, restrictions),
      h("div.stats", work && workStats(work), nodes && nodeStat(nodes)),
      work && h("div.columns", chart.view(work.usage), queueCard(work)),
      h("div.columns", work && lineCard(work), pools && poolCard(pools)),
    ];
  }

  return { title: "Overview", load, view };
}

function nodeCounts(pools) {
  const inState = (state) => [state, sum(pools.map((pool) => pool.States[state] ?? 0))];
  return Object.fromEntries(NODE_STATES.map(inState));
}

/** What someone may have to act on. */
function attention(work, nodes, restrictions) {
  const item = (tone, href, text) => h("a", { key: `${tone} ${href}`, class: tone, href }, text);
  const ofNodes = (state, tone) =>
    nodes[state] > 0 &&
    item(tone, to.page("nodes", { state }), `${count(nodes[state], "node")} ${state}`);
  const ofServices = (state, tone) =>
    work?.services?.States[state] > 0 &&
    item(
      tone,
      to.page("services", { state }),
      `${count(work.services.States[state], "service")} ${state}`,
    );
  const restricted = restrictions ? restrictionAlerts(restrictions) : [];
  const failed = work?.totals?.Jobs.failed;
  const items = [
    ofNodes("down", "bad"),
    ofNodes("disconnected", "warn"),
    ofServices("unhealthy", "bad"),
    ofServices("degraded", "warn"),
    ...restricted.map(([tone, text]) => item(tone, to.page("nodes"), text)),
    failed > 0 &&
      item("bad", to.page("jobs", { state: "failed" }), `${count(failed, "job")} failed`),
    ...(work ? work.rollouts : []).map((it) => {
      const text = awaitsPromotion(it) ? "awaits promotion" : "is rolling out";
      const tone = awaitsPromotion(it) || it.Status === "paused" ? "warn" : "busy";
      const what = `${it.JobID} v${it.JobVersion} ${it.Status === "paused" ? "is paused" : text}`;
      return item(tone, to.job(it.JobID, it.Namespace), what);
    }),
    ofNodes("draining", "busy"),
  ].filter(Boolean);
  return (
    items.length > 0 && h("nav.attention", { "aria-label": "Needs attention" }, items.slice(0, 8))
  );
}

function workStats({ totals: { Jobs, Copies }, line }) {
  const counted = (label, href, counts, order) =>
    stat(
      { label, href, value: number(counts[order[0]] ?? 0), unit: "running" },
      parts(counts, order),
      tally(counts, order.slice(1)),
    );
  return [
    counted("Jobs", to.page("jobs"), Jobs, JOB_STATES.slice(0, 3)),
    counted("Allocations", to.page("allocations"), Copies, LIVE_COPIES),
    lineStat(line),
  ];
}

function lineStat(line) {
  const reserved = line.filter((gang) => gang.Reserved).length;
  const value = number(line.length) + (line.length >= MAX_LISTED ? "+" : "");
  const since = Math.min(...line.map((gang) => toDate(gang.Since)));
  return stat(
    { label: "Waiting line", href: to.page("waiting"), value, unit: "in line" },
    parts({ reserved, waiting: line.length - reserved }, ["reserved", "waiting"]),
    note(line.length > 0 ? `The longest for ${duration(Date.now() - since)}` : "Nothing waits"),
  );
}

function nodeStat(nodes) {
  return stat(
    { label: "Nodes", href: to.page("nodes"), value: number(nodes.ready), unit: "ready" },
    parts(nodes, NODE_STATES),
    tally(nodes, NODE_STATES.slice(1)),
  );
}

/** As many whole levels of the tree as there is room for. */
function queueCard({ queues, usage }) {
  const down = (depth) => queues.slice(1).filter((it) => depthOf(it.Name) <= depth);
  const levels = [3, 2].map(down).find((it) => it.length <= MAX_QUEUES) ?? down(1);
  const shown = levels.length > 0 ? levels.slice(0, MAX_QUEUES) : queues;
  return card(
    { title: "Queues", aside: more("All queues", to.page("queues")) },
    queueTree(shown, usage.resource),
    shareLegend(),
  );
}

function lineCard({ next }) {
  return card(
    { title: "Next in line", aside: more("Waiting line", to.page("waiting")) },
    next.length > 0
      ? waitingLine(next, { isBrief: true })
      : empty("check", "Nothing waits", "All work that was submitted has room."),
  );
}

function poolCard(pools) {
  const name = (pool) => [
    subject(to.page("nodes", { pool: pool.Name }), pool.Name),
    note(separated([count(sum(Object.values(pool.States)), "node"), pool.System])),
  ];
  return card(
    { title: "Pools", aside: more("Map of nodes", to.page("nodes")) },
    pools.length > 0
      ? table([["Pool", name], ...loadColumns(pools)], pools, (pool) => pool.Name)
      : empty("nodes", "No nodes yet", ["Join one with ", h("code", "muster agent -client"), "."]),
  );
}
