// The tree of queues from the root or from any queue: shares, use over time, and whose work it is.

import { ApiError, get, path } from "../core/api.js";
import { h } from "../core/dom.js";
import { amount, amounts, count, figure, number, RESOURCES, ratio } from "../core/format.js";
import { query, to } from "../core/location.js";
import { needToReadJobs } from "../core/visit.js";
import { meter } from "../parts/bars.js";
import { select } from "../parts/controls.js";
import { card, heading, more, note, stat, when } from "../parts/layout.js";
import { depthOf, isBelow, queueTree, resourceChooser, shareLegend } from "../parts/queue-tree.js";
import { tag } from "../parts/status.js";
import { pageOf, pager, table } from "../parts/table.js";
import { usageChart } from "../parts/usage-chart.js";
import { explainer, inLine, waitingLine, workLink } from "../parts/why.js";

/** A tree of more queues than this starts folded. */
const MAX_UNFOLDED = 60;
const QUEUES_PER_PAGE = 200;
const MAX_WAITING = 5;
const MAX_RUNNING = 15;

/** The queues of the partition that the address names, or else of the first that has `name`. */
export function choosePartition(all, name = "root") {
  const partitions = all.filter((it) => it.Name === name).map((it) => it.Partition);
  const chosen = partitions.includes(query().partition) ? query().partition : partitions[0];
  const options = partitions.map((it) => [it, `Partition ${it}`]);
  return {
    queues: all.filter((it) => it.Partition === chosen),
    control: partitions.length > 1 && select("partition", chosen, options),
  };
}

export function queuesPage(visit) {
  const name = (visit.parameters.name ?? "root").toLowerCase();
  const isRoot = name === "root";
  const chart = usageChart(visit);
  const chooseResource = resourceChooser();
  const explain = explainer();
  const toggled = new Set();

  async function load() {
    needToReadJobs();
    const { queues, control } = choosePartition(await get("queues"), name);
    const top = queues.find((it) => it.Name === name);
    if (!top) throw new ApiError(404, `There is no queue ${name}, or it has no work any more.`);
    const [usage, status] = await Promise.all([
      chart.load(queues, top, chooseResource(top).resource),
      !isRoot && get(path`queue/${name}`, { partition: top.Partition }),
    ]);
    const next = status && (await explain(inLine([status]).slice(0, MAX_WAITING)));
    const below = queues.filter((it) => isBelow(it.Name, name));
    return { top, below, control, usage, status, next };
  }

  function treeCard({ top, below, usage }) {
    const startsFolded = (queue) => below.length > MAX_UNFOLDED && queue !== top;
    const isFolded = (queue) => toggled.has(queue.Name) !== startsFolded(queue);
    const toggle = (queue) => {
      if (!toggled.delete(queue.Name)) toggled.add(queue.Name);
      visit.redraw();
    };
    let folded = null;
    const shown = (isRoot && below.length > 0 ? below : [top, ...below]).filter((queue) => {
      if (folded && isBelow(queue.Name, folded)) return false;
      folded = isFolded(queue) ? queue.Name : null;
      return true;
    });
    const page = pageOf(shown, QUEUES_PER_PAGE);
    return card(
      { title: "Shares" },
      queueTree(page.Rows, usage.resource, { isFolded, toggle }),
      pager(page, QUEUES_PER_PAGE),
      shareLegend(),
    );
  }

  function view(data) {
    const { top, control, usage, status, next } = data;
    const steps = name.split(".");
    const above = (step, at) => [
      at === 0 ? "Queues" : step,
      to.queue(steps.slice(0, at + 1).join("."), top.Partition),
    ];
    return [
      heading(isRoot ? "Queues" : steps.at(-1), {
        trail: steps.slice(0, depthOf(name)).map(above),
        badge: top.Draining && tag("draining"),
        lead: isRoot && "What each team is guaranteed, is entitled to just now, uses and wants.",
        actions: [control, chooseResource(top).control],
      }),
      h("div.stats", stats(top, isRoot)),
      treeCard(data),
      chart.view(usage),
      status && workCards(name, status, next),
    ];
  }

  return { title: isRoot ? "Queues" : name, load, view };
}

function stats(queue, isRoot) {
  const ofResource = ([resource, { label }]) => {
    const [used, had, demand] = ["Used", "Entitlement", "Demand"].map(
      (it) => queue[it][resource] ?? 0,
    );
    const unit = `of ${amount(resource, had)}${isRoot ? "" : " entitled"}`;
    const waiting =
      demand > used ? `${amount(resource, demand - used)} more wanted` : "No more wanted";
    return (
      had + demand > 0 &&
      stat({ label, value: figure(resource, used), unit }, meter(ratio(used, had)), note(waiting))
    );
  };
  const href = to.page("jobs", { queue: isRoot ? null : queue.Name });
  return [
    Object.entries(RESOURCES).map(ofResource),
    stat(
      { label: "Jobs", href, value: number(queue.RunningJobs), unit: "running" },
      note(`${number(queue.WaitingJobs)} waiting`),
    ),
  ];
}

function workCards(name, { Pending, Running, Victims }, next) {
  const columns = [
    ["Work", workLink],
    ["Queue", (it) => it.Queue, "minor"],
    ["Runs", (it) => number(it.Runs), "figure"],
    ["Holds", (it) => amounts(it.Holds)],
    ["Ends at the latest", (it) => when(it.Until), "figure minor"],
  ];
  const line = more(`All ${number(Pending.length)}`, to.page("waiting", { queue: name }));
  const evicted =
    Victims.length > 0 && tag(`${count(Victims.length, "run")} being evicted`, "warn");
  return [
    next.length > 0 && card({ title: "Waiting", aside: line }, waitingLine(next)),
    Running.length > 0 &&
      card(
        {
          title: "Largest running work",
          aside: evicted || more("All jobs", to.page("jobs", { queue: name })),
        },
        table(columns, Running.slice(0, MAX_RUNNING)),
      ),
  ];
}
