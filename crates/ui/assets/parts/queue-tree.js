// Queues as a tree, each with a bar of its guarantee, entitlement, use and demand.

import { h } from "../core/dom.js";
import { amount, figure, number, RESOURCES, ratio } from "../core/format.js";
import { query, to } from "../core/location.js";
import { width } from "./bars.js";
import { choice } from "./controls.js";
import { icon } from "./icons.js";
import { tag } from "./status.js";
import { subject, table } from "./table.js";

/** How far beyond the largest entitlement demand may stretch the scale. */
const DEMAND_ROOM = 1.3;

export function depthOf(name) {
  return name.split(".").length - 1;
}

export function isBelow(name, top) {
  return name.startsWith(`${top}.`);
}

/** Chooses the resource that bars and charts show: at first, the one that is scarcest. */
export function resourceChooser() {
  let scarcest;
  return (top) => {
    const has = (it) => top.Entitlement[it] > 0 || top.Demand[it] > 0 || it !== "gpu";
    const resources = Object.keys(RESOURCES).filter(has);
    const pressure = (it) => ratio(top.Demand[it], top.Entitlement[it]);
    scarcest ??= resources.toSorted((a, b) => pressure(b) - pressure(a))[0];
    const resource = resources.includes(query().resource) ? query().resource : scarcest;
    const options = resources.map((it) => [it, RESOURCES[it].label]);
    return { resource, control: choice("resource", resource, options) };
  };
}

function levels(queue, resource) {
  return {
    guarantee: queue.Guaranteed[resource] ?? 0,
    entitlement: queue.Entitlement[resource] ?? 0,
    used: queue.Used[resource] ?? 0,
    demand: queue.Demand[resource] ?? 0,
    max: queue.Max[resource],
  };
}

/** All bars share one scale, so that they can be compared. */
function scaleOf(queues, resource) {
  const all = queues.map((queue) => levels(queue, resource));
  const most = (level) => all.reduce((highest, it) => Math.max(highest, it[level]), 0);
  const had = Math.max(most("guarantee"), most("entitlement"), most("used"));
  return Math.max(had, Math.min(most("demand"), had * DEMAND_ROOM)) || most("demand") || 1;
}

function bar(queue, resource, scale) {
  const { guarantee, entitlement, used, demand, max } = levels(queue, resource);
  const upTo = (kind, value, more) =>
    value > 0 && h(`i.${kind}`, { class: more, style: { "--at": width(value / scale) } });
  const title = Object.entries({ used, demand, entitlement, guarantee, max })
    .filter(([, value]) => value !== undefined)
    .map(([level, value]) => `${level} ${amount(resource, value)}`)
    .join(", ");
  return h(
    "span.share",
    { role: "img", title, "aria-label": title },
    upTo("entitlement", entitlement),
    demand > used && upTo("demand", demand, demand > scale && "beyond"),
    upTo("borrowed", used),
    upTo("used", Math.min(used, guarantee)),
    upTo("guarantee", guarantee),
    max <= scale && upTo("max", max),
  );
}

export function shareLegend() {
  const entry = ([kind, label]) => h("li", h("i", { class: kind }), label);
  const entries = Object.entries({
    used: "Used",
    borrowed: "Used beyond the guarantee",
    demand: "Waiting demand",
    entitlement: "Entitlement",
    guarantee: "Guarantee",
    max: "Max",
  });
  return h("ul.legend.shares", entries.map(entry));
}

function nameCell(queue, indent, folding) {
  const isFolded = folding?.isFolded(queue);
  const attributes = {
    "aria-label": `Queues below ${queue.Name}`,
    "aria-expanded": !isFolded,
    onclick: () => folding.toggle(queue),
  };
  return h(
    "span.branch",
    { class: indent === 0 ? "top" : !queue.Leaf && "parent", style: { "--depth": indent } },
    folding && (queue.Leaf ? h("span.fold") : h("button.fold", attributes, icon("chevron"))),
    subject(to.queue(queue.Name, queue.Partition), queue.Name.split(".").at(-1)),
    queue.Draining && tag("draining"),
  );
}

/** Each queue is followed by those below it. Without `folding` the table is a brief one. */
export function queueTree(queues, resource, folding) {
  const scale = scaleOf(queues, resource);
  const top = depthOf(queues[0].Name);
  const shown = (value, text) => (value > 0 ? text : h("span.none", "–"));
  const level = (label, field, kind = "figure minor") => [
    label,
    (it) => shown(it[field][resource], figure(resource, it[field][resource])),
    kind,
  ];
  const columns = [
    ["Queue", (it) => nameCell(it, depthOf(it.Name) - top, folding)],
    [RESOURCES[resource].label, (it) => bar(it, resource, scale), "wide"],
    level("Used", "Used", "figure"),
    folding && level("Demand", "Demand"),
    folding && level("Entitled", "Entitlement"),
    folding && level("Guarantee", "Guaranteed"),
    ["Waiting", (it) => shown(it.WaitingJobs, tag(number(it.WaitingJobs), "warn")), "figure minor"],
  ];
  return h(
    "div.tree",
    table(columns, queues, (it) => it.Name),
  );
}
