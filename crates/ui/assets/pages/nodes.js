// A map of the nodes by pool, shaded by their load, and the same as a list.

import { get } from "../core/api.js";
import { h } from "../core/dom.js";
import { amounts, count, number, percent, RESOURCES, ratio, sum } from "../core/format.js";
import { moveFocus } from "../core/keyboard.js";
import { query, to } from "../core/location.js";
import { session } from "../core/session.js";
import { need } from "../core/visit.js";
import { loadColumns, meter } from "../parts/bars.js";
import {
  activeFilter,
  choice,
  countStates,
  searchBox,
  stateChoice,
  toolbar,
} from "../parts/controls.js";
import { card, empty, heading, note, separated } from "../parts/layout.js";
import { loadRestrictions, restrictionCards, withRestrictions } from "../parts/restrictions.js";
import { status, tag } from "../parts/status.js";
import { pageOf, pager, subject, table } from "../parts/table.js";

export const NODE_STATES = ["ready", "draining", "ineligible", "disconnected", "down"];
/** A pool with more nodes than this has small squares without names. */
const MAX_NAMED = 64;
/** Of one pool. The list has them all. */
const MAX_DRAWN = 5000;
const SHADES = 5;

/** Without a resource: of the one that it has least left of. */
function fullness({ Used, Capacity }, resource) {
  const resources = resource ? [resource] : Object.keys(RESOURCES);
  return Math.max(...resources.map((it) => ratio(Used[it], Capacity[it])));
}

function shadeOf(fraction) {
  return `shade-${Math.min(Math.ceil(fraction * SHADES), SHADES)}`;
}

function tile(node, position, resource, isNamed) {
  const fraction = fullness(node, resource);
  const load = `${percent(fraction)} full${node.Runs ? `, ${count(node.Runs, "run")}` : ""}`;
  const title = `${node.Name}: ${node.State}, ${load}`;
  const attributes = {
    key: node.ID ?? node.Name,
    href: node.ID && to.node(node.ID),
    role: node.ID ? null : "img",
    class: `is-${node.State} ${isNamed ? "" : shadeOf(fraction)}`,
    title,
    "aria-label": title,
    // One stop for each pool; the arrow keys go on from there.
    tabindex: position === 0 ? 0 : -1,
  };
  const figure = node.State === "ready" ? percent(fraction) : node.State;
  if (!isNamed) return h("a.tile", attributes);
  const resources = Object.keys(RESOURCES).filter(
    (it) => node.Capacity[it] > 0 && [it, ""].includes(resource),
  );
  const meters = resources.map((it) => meter(ratio(node.Used[it], node.Capacity[it])));
  return h("a.tile", attributes, h("span.name", node.Name), h("b", figure), meters);
}

function moveOnMap(event) {
  const tiles = [...event.currentTarget.children];
  const across = tiles.filter((it) => it.offsetTop === tiles[0].offsetTop).length;
  const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -across, ArrowDown: across }[event.key];
  if (!step) return;
  event.preventDefault();
  moveFocus(tiles, step);
}

function poolMap([name, nodes], resource) {
  const alive = nodes.filter((node) => node.State !== "down");
  const total = (field) =>
    Object.fromEntries(
      Object.keys(RESOURCES).map((it) => [it, sum(alive.map((node) => node[field][it] ?? 0))]),
    );
  const [used, capacity] = [total("Used"), total("Capacity")];
  const load = ([it, { label }]) =>
    capacity[it] > 0 && h("span", `${label} `, h("b", percent(ratio(used[it], capacity[it]))));
  const isNamed = nodes.length <= MAX_NAMED;
  return h(
    "section.pool",
    { key: name },
    h(
      "header",
      h("h2", name),
      nodes[0].System && tag(nodes[0].System),
      note(separated([count(nodes.length, "node"), amounts(capacity)])),
      h("span.loads", Object.entries(RESOURCES).map(load)),
    ),
    h(
      "div.map",
      { class: !isNamed && "dense", onkeydown: moveOnMap },
      nodes.slice(0, MAX_DRAWN).map((node, position) => tile(node, position, resource, isNamed)),
    ),
    nodes.length > MAX_DRAWN && note(`The list has ${number(nodes.length - MAX_DRAWN)} more.`),
  );
}

function mapLegend(pools, resource) {
  const hasSquares = pools.some((pool) => pool.length > MAX_NAMED);
  const hasBars = pools.some((pool) => pool.length <= MAX_NAMED);
  const shades = Array.from({ length: SHADES + 1 }, (_, it) => h("i", { class: `shade-${it}` }));
  const state = (kind, label) => h("li", h("i", { class: `is-${kind}` }), label);
  return h(
    "ul.legend",
    hasSquares && h("li", "Empty", h("span.ramp", shades), "Full"),
    hasBars && !resource && h("li", "Bars: CPU, memory and GPUs allocated"),
    state("draining", "Draining, ineligible or in maintenance"),
    state("down", "Down, disconnected or in quarantine"),
  );
}

function nodeTable(nodes) {
  const page = pageOf(nodes);
  const columns = [
    ["Node", (it) => (it.ID ? subject(to.node(it.ID), it.Name) : h("strong", it.Name))],
    ["State", (it) => status(it.State)],
    ["Pool", (it) => it.Pool, "minor"],
    ["Runs", (it) => it.Runs !== null && number(it.Runs), "minor"],
    ...loadColumns(nodes),
  ];
  return [table(columns, page.Rows, (it) => it.ID ?? `${it.Pool} ${it.Name}`), pager(page)];
}

export function nodesPage() {
  async function load() {
    need(session.readsNodes, "node:read");
    const [nodes, restrictions] = await Promise.all([get("overview/nodes"), loadRestrictions()]);
    return { all: withRestrictions(nodes, restrictions), restrictions };
  }

  function view({ all, restrictions }) {
    const { search = "", state, pool, view = "map", resource: asked } = query();
    const resources = Object.keys(RESOURCES).filter((it) =>
      all.some((node) => node.Capacity[it] > 0),
    );
    const resource = resources.find((it) => it === asked) ?? "";
    const text = search.toLowerCase();
    const found = all.filter(
      (it) =>
        (!pool || it.Pool === pool) &&
        (it.Name.toLowerCase().includes(text) || it.ID?.startsWith(text)),
    );
    const nodes = found.filter((it) => !state || it.State === state);
    const measures = [["", "Fullest"], ...resources.map((it) => [it, RESOURCES[it].label])];
    const pools = Map.groupBy(nodes, (it) => it.Pool);
    const map = () => [
      [...pools].map((group) => poolMap(group, resource)),
      mapLegend([...pools.values()], resource),
    ];
    const nothing =
      all.length > 0
        ? empty("search", "No node matches", "Try another name, or fewer filters.")
        : empty("nodes", "No nodes yet", [
            "Join one with ",
            h("code", "muster agent -client"),
            ".",
          ]);
    return [
      heading("Nodes", {
        actions: [
          view !== "list" && choice("resource", resource, measures),
          choice("view", view, Object.entries({ map: "Map", list: "List" })),
        ],
      }),
      restrictionCards(restrictions),
      card(
        {},
        toolbar(
          searchBox("Search by name or ID"),
          stateChoice(NODE_STATES, countStates(found)),
          activeFilter("pool"),
        ),
        nodes.length === 0 ? nothing : view === "list" ? nodeTable(nodes) : map(),
      ),
    ];
  }

  return { title: "Nodes", load, view };
}
