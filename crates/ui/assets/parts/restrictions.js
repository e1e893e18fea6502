// @ts-check
// What keeps work off nodes that are up: quarantines, and windows of maintenance.

import { get, put } from "../core/api.js";
import { h } from "../core/dom.js";
import { capitalized, count, number, toDate } from "../core/format.js";
import { to } from "../core/location.js";
import { session } from "../core/session.js";
import { action } from "./dialog.js";
import { card, note, notice, separated, when } from "./layout.js";
import { status } from "./status.js";
import { table } from "./table.js";

/** Of the quarantines. */
const MAX_LISTED = 50;
/** Of the nodes of one window. */
const MAX_NAMED = 6;

/** @typedef {{ quarantines: Api.Quarantine[], windows: Api.Window[] }} Restrictions */

/** @returns {Promise<Restrictions>} */
export async function loadRestrictions() {
  const [quarantines, windows] = await Promise.all([get("quarantines"), get("maintenance")]);
  return { quarantines, windows };
}

/** @param {Api.Window} window */
function hasBegun({ Start }) {
  return toDate(Start).getTime() <= Date.now();
}

/** @param {Api.Window} window */
function schedule(window) {
  const end = ["ends ", when(window.End)];
  return hasBegun(window) ? ["It ", end] : ["It starts ", when(window.Start), " and ", end];
}

/** @param {Api.Quarantine} quarantine */
function trial({ OnTrial, TrialTime }) {
  if (OnTrial) return "On trial";
  return toDate(TrialTime).getTime() > Date.now()
    ? ["Trial ", when(TrialTime)]
    : "Awaits its trial";
}

/**
 * Gives the nodes that are ready but held back the state `quarantined` or `maintenance`.
 * @template {Api.NodeLoad} Node
 * @param {Node[]} nodes
 * @param {Restrictions} restrictions
 * @returns {Node[]}
 */
export function withRestrictions(nodes, { quarantines, windows }) {
  const states = new Map();
  for (const name of windows.filter(hasBegun).flatMap((window) => window.Nodes)) {
    states.set(name, "maintenance");
  }
  for (const { Node, Device } of quarantines) if (!Device) states.set(Node, "quarantined");
  return nodes.map((node) => {
    const state = states.get(node.ID ? node.Name : `${node.Pool}/${node.Name}`);
    return state && ["ready", "ineligible"].includes(node.State) ? { ...node, State: state } : node;
  });
}

/**
 * For the overview: the tone and the words of what needs attention.
 * @param {Restrictions} restrictions
 */
export function restrictionAlerts({ quarantines, windows }) {
  const devices = quarantines.filter((quarantine) => quarantine.Device).length;
  const nodes = quarantines.length - devices;
  const out = [nodes > 0 && count(nodes, "node"), devices > 0 && count(devices, "GPU")];
  const begun = windows.filter(hasBegun).length;
  const [shown, words] = begun > 0 ? [begun, "under way"] : [windows.length, "ahead"];
  return [
    quarantines.length > 0 && ["bad", `${out.filter(Boolean).join(" and ")} in quarantine`],
    shown > 0 && ["busy", `${count(shown, "maintenance window")} ${words}`],
  ].filter((alert) => alert !== false);
}

/** @param {string} name A node's, or `POOL/NAME`. */
function nodeSearch(name) {
  return h("a.quiet", { href: to.page("nodes", { search: name.split("/").at(-1) }) }, name);
}

/** @param {Restrictions} restrictions */
export function restrictionCards({ quarantines, windows }) {
  /** @type {Column<Api.Quarantine>[]} */
  const ofQuarantines = [
    ["Node", ({ Node, Device }) => [h("strong", nodeSearch(Node)), Device && note(Device)]],
    ["Reason", (quarantine) => [capitalized(quarantine.Reason), note(trial(quarantine))]],
    ["Since", ({ Since }) => when(Since), "figure minor"],
  ];
  /** @param {Api.Window} window */
  const nodes = ({ Nodes, Queue }) => [
    separated(Nodes.slice(0, MAX_NAMED).map(nodeSearch), ", "),
    Nodes.length > MAX_NAMED && ` and ${number(Nodes.length - MAX_NAMED)} more`,
    Queue && note(`Kept for ${Queue}`),
  ];
  /** @param {Api.Window} window */
  const time = (window) => [
    hasBegun(window) ? status("under way", "busy") : ["Starts ", when(window.Start)],
    note("Ends ", when(window.End)),
  ];
  /** @type {Column<Api.Window>[]} */
  const ofWindows = [
    ["Window", ({ Name, Reason }) => [h("strong", Name), Reason && note(Reason)]],
    ["Nodes", nodes],
    ["Time", time],
  ];
  const hidden = quarantines.length - MAX_LISTED;
  const aside = hidden > 0 && note(`muster node quarantine lists ${number(hidden)} more`);
  return (
    quarantines.length + windows.length > 0 &&
    h(
      "div.columns.ragged",
      quarantines.length > 0 &&
        card(
          { title: "Quarantine", aside },
          table(ofQuarantines, quarantines.slice(0, MAX_LISTED)),
        ),
      windows.length > 0 && card({ title: "Maintenance" }, table(ofWindows, windows)),
    )
  );
}

/**
 * @param {string} name The node's.
 * @param {Restrictions} restrictions
 */
export function restrictionNotices(name, { quarantines, windows }) {
  /** @param {Api.Quarantine} quarantine */
  const ofQuarantine = (quarantine) =>
    notice("bad", `${quarantine.Device || "This node"} is in quarantine.`, [
      `${capitalized(quarantine.Reason)}. `,
      trial(quarantine),
      ".",
    ]);
  /** @param {Api.Window} window */
  const ofWindow = (window) =>
    notice("warn", `This node is in the maintenance window ${window.Name}.`, [
      schedule(window),
      ". ",
      window.Queue && `It is kept for ${window.Queue}. `,
      window.Reason,
    ]);
  return [
    quarantines.filter((quarantine) => quarantine.Node === name).map(ofQuarantine),
    windows.filter((window) => window.Nodes.includes(name)).map(ofWindow),
  ];
}

/**
 * @param {Visit} visit
 * @param {{ ID: string, Name: string }} node
 * @param {Restrictions} restrictions
 */
export function releaseButton(visit, { ID, Name }, { quarantines }) {
  return (
    quarantines.some((quarantine) => quarantine.Node === Name) &&
    action(visit, {
      label: "Release",
      allowed: session.writesNodes,
      needs: "node:write",
      question: `Release ${Name} from quarantine?`,
      detail: "It and its GPUs take work again at once, without a trial.",
      run: () => put("quarantines/release", { Node: ID }),
      done: `Released ${Name}`,
    })
  );
}
