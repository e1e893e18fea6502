// One node: its load, what runs on it, and draining it.

import { get, path, put } from "../core/api.js";
import { h } from "../core/dom.js";
import { amount, figure, percent, RESOURCES, ratio, shortId } from "../core/format.js";
import { to } from "../core/location.js";
import { session } from "../core/session.js";
import { need } from "../core/visit.js";
import { allocationList, loadAllocations } from "../parts/allocation-table.js";
import { meter } from "../parts/bars.js";
import { action } from "../parts/dialog.js";
import { card, facts, heading, note, notice, stat, when } from "../parts/layout.js";
import { nodeUse } from "../parts/real-use.js";
import {
  loadRestrictions,
  releaseButton,
  restrictionNotices,
  withRestrictions,
} from "../parts/restrictions.js";
import { status } from "../parts/status.js";
import { table } from "../parts/table.js";

/** In seconds. The API takes zero for no deadline, and less for one that has passed. */
const DEADLINES = [
  [3600, "After 1 hour"],
  [600, "After 10 minutes"],
  [86_400, "After 1 day"],
  [0, "Never"],
  [-1, "At once"],
];

function drainFields() {
  const option = ([value, label]) => h("option", { value }, label);
  return [
    h(
      "label.field",
      "Stop whatever is left",
      h("select", { name: "deadline" }, DEADLINES.map(option)),
    ),
    h(
      "label.check",
      h("input", { type: "checkbox", name: "keepSystem" }),
      "Leave system jobs running",
    ),
  ];
}

/** A batch system's machine can only be kept from new work. */
function actions(visit, { ID, Name, Drain, SchedulingEligibility }, isOwn) {
  const act = (options) =>
    action(visit, { allowed: session.writesNodes, needs: "node:write", ...options });
  const drain = (body) => put(path`node/${ID}/drain`, { NodeID: ID, ...body });
  if (Drain) {
    return act({
      label: "End the drain",
      question: `End the drain of ${Name}?`,
      detail: "What is still there stays, and the node takes new work again.",
      run: () => drain({ DrainSpec: null, MarkEligible: true }),
      done: `${Name} takes work again`,
    });
  }
  const isOpen = SchedulingEligibility === "eligible";
  const Eligibility = isOpen ? "ineligible" : "eligible";
  return [
    act({
      label: `Mark ${Eligibility}`,
      question: `Mark ${Name} ${Eligibility}?`,
      detail: isOpen
        ? "It keeps what it runs, but is given no new work."
        : "It is given new work again.",
      run: () => put(path`node/${ID}/eligibility`, { NodeID: ID, Eligibility }),
      done: `${Name} is ${Eligibility}`,
    }),
    isOwn &&
      act({
        label: "Drain",
        tone: "danger",
        question: `Drain ${Name}?`,
        detail:
          "It takes no new work. Services move to other nodes, and batch work may finish first.",
        fields: drainFields(),
        run: ({ deadline, keepSystem }) =>
          drain({ DrainSpec: { Deadline: deadline * 1e9, IgnoreSystemJobs: Boolean(keepSystem) } }),
        done: `Draining ${Name}`,
      }),
  ];
}

function loadStats({ Used, Capacity }) {
  return Object.entries(RESOURCES).map(([resource, { label }]) => {
    const fraction = ratio(Used[resource], Capacity[resource]);
    const [value, unit] = [
      figure(resource, Used[resource]),
      `of ${amount(resource, Capacity[resource])}`,
    ];
    return (
      Capacity[resource] > 0 &&
      stat({ label, value, unit }, meter(fraction), note(`${percent(fraction)} allocated`))
    );
  });
}

function nodeFacts(node) {
  const drivers = Object.entries(node.Drivers).filter(([, driver]) => driver.Healthy);
  const devices = node.NodeResources.Devices ?? [];
  return facts([
    ["ID", h("code", node.ID)],
    ["Datacenter", node.Datacenter],
    ["Class", node.NodeClass],
    ["Address", node.HTTPAddr],
    ["Drivers", drivers.map(([name]) => name).join(", ")],
    ["Devices", devices.map((it) => `${it.Instances.length} × ${it.Name}`).join(", ")],
  ]);
}

function details({ Events, Attributes, Meta }) {
  const events = [
    ["Event", (it) => it.Message, "wide"],
    ["Time", (it) => when(it.Timestamp), "figure"],
  ];
  const named = (prefix, values) =>
    Object.entries(values ?? {}).map(([name, value]) => [`${prefix}.${name}`, value]);
  const properties = [
    ["Name", ([name]) => h("code", name)],
    ["Value", ([, value]) => value],
  ];
  return h(
    "div.columns.ragged",
    card({ title: "Events" }, table(events, Events.toReversed())),
    card(
      { title: "Properties" },
      table(properties, [...named("meta", Meta), ...named("attr", Attributes)]),
    ),
  );
}

export function nodePage(visit) {
  const { id } = visit.parameters;
  const page = { title: `Node ${shortId(id)}`, load, view };
  const use = nodeUse(visit);

  async function load() {
    need(session.readsNodes, "node:read");
    const [node, loads, allocations, restrictions] = await Promise.all([
      get(path`node/${id}`),
      get("overview/nodes", { prefix: id }),
      session.may("read-job") && loadAllocations({ node: id, namespace: "*" }),
      loadRestrictions(),
    ]);
    page.title = node.Name;
    const [summary] = withRestrictions(loads, restrictions);
    use.load(node.Status === "ready" && summary && !summary.System ? [id] : []);
    return { node, summary, allocations, restrictions };
  }

  function view({ node, summary, allocations, restrictions }) {
    const deadline = node.DrainStrategy?.ForceDeadline;
    return [
      heading(node.Name, {
        trail: [
          ["Nodes", to.page("nodes")],
          [node.NodePool, to.page("nodes", { pool: node.NodePool })],
        ],
        badge: status(summary?.State ?? node.Status),
        actions: [
          releaseButton(visit, node, restrictions),
          actions(visit, node, summary && !summary.System),
        ],
      }),
      node.Drain &&
        notice(
          "warn",
          "This node is being drained.",
          deadline && ["What is left is stopped ", when(deadline), "."],
        ),
      restrictionNotices(node.Name, restrictions),
      summary && h("div.stats", loadStats(summary)),
      use.view(id),
      card({ key: "facts" }, nodeFacts(node)),
      allocations && allocationList(allocations, { without: "Node" }),
      details(node),
    ];
  }

  return page;
}
