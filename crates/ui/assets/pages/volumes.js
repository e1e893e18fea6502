// @ts-check
// Dynamic host volumes, CSI volumes and their plugins, and who uses one volume.

import { get, path } from "../core/api.js";
import { h } from "../core/dom.js";
import { amount, capitalized, shortId } from "../core/format.js";
import { query, to } from "../core/location.js";
import { session } from "../core/session.js";
import { need } from "../core/visit.js";
import { nodeLink } from "../parts/allocation-table.js";
import { chosenNamespace, namespaceSelect, searchBox, toolbar } from "../parts/controls.js";
import { card, empty, facts, heading, note, notice, separated, when } from "../parts/layout.js";
import { status, tag } from "../parts/status.js";
import { pageOf, pager, subject, table } from "../parts/table.js";

/** @typedef {"host" | "csi"} Kind */
/** @typedef {Api.Volume & { kind: Kind }} Volume */

const KINDS = { host: "Host", csi: "CSI" };

/** @param {Volume} volume */
function stateOf({ State, Schedulable }) {
  return status(State ?? (Schedulable ? "ready" : "unavailable"));
}

/**
 * Jobs ask for a host volume by its name, and for a CSI volume by its id.
 * @param {Volume} volume
 */
function sourceOf({ kind, ID, Name }) {
  return kind === "host" ? Name : ID;
}

/** @param {Volume} volume */
function capacityOf({ Capacity, CapacityBytes }) {
  const bytes = Capacity ?? CapacityBytes;
  return bytes ? amount("memory", bytes) : null;
}

/**
 * @param {string | undefined} id
 * @param {Map<string | null, string>} names
 */
function nodeOf(id, names) {
  return id && nodeLink({ NodeID: id, NodeName: names.get(id) });
}

/** @param {string} [prefix] Of the ids of the nodes that are wanted. */
async function nodeNames(prefix) {
  /** @type {{ ID: string | null, Name: string }[]} */
  const nodes = session.readsNodes ? await get("overview/nodes", { prefix }) : [];
  return new Map(nodes.map((node) => [node.ID, node.Name]));
}

/** @param {Api.Plugin[]} plugins */
function pluginCard(plugins) {
  /** @type {(healthy: number, expected: number) => View} */
  const health = (healthy, expected) =>
    status(
      `${healthy} of ${expected} healthy`,
      healthy === 0 ? "bad" : healthy < expected ? "warn" : "good",
    );
  /** @type {Column<Api.Plugin>[]} */
  const columns = [
    ["Plugin", (plugin) => [h("strong", plugin.ID), note(plugin.Provider, " ", plugin.Version)]],
    [
      "Controllers",
      ({ ControllerRequired, ControllersHealthy, ControllersExpected }) =>
        ControllerRequired ? health(ControllersHealthy, ControllersExpected) : note("Not needed"),
    ],
    ["Nodes", (plugin) => health(plugin.NodesHealthy, plugin.NodesExpected)],
  ];
  return card(
    { title: "CSI plugins" },
    table(columns, plugins, (plugin) => plugin.ID),
  );
}

export function volumesPage() {
  /** @param {Kind} kind */
  async function list(kind) {
    /** @type {Api.Volume[]} */
    const volumes = await get("volumes", { type: kind, namespace: chosenNamespace() });
    return volumes.map((volume) => ({ ...volume, kind }));
  }

  async function load() {
    const listsCsi = session.may("csi-list-volume");
    const rights = "host-volume-read or csi-list-volume in some namespace";
    need(listsCsi || session.may("host-volume-read"), rights);
    /** @type {[Volume[], Volume[], Api.Plugin[]]} */
    const [host, csi, plugins] = await Promise.all([
      list("host"),
      list("csi"),
      listsCsi || session.readsNodes ? get("plugins", { type: "csi" }) : [],
    ]);
    const volumes = [...host, ...csi].sort((a, b) => sourceOf(a).localeCompare(sourceOf(b)));
    return { volumes, plugins, names: host.length > 0 ? await nodeNames() : new Map() };
  }

  /** @param {Awaited<ReturnType<typeof load>>} data */
  function view({ volumes, plugins, names }) {
    const text = (query().search ?? "").toLowerCase();
    const page = pageOf(volumes.filter((volume) => sourceOf(volume).toLowerCase().includes(text)));
    /** @param {Volume} volume */
    const address = ({ kind, ID, Namespace }) => path`/ui/volumes/${kind}/${ID}@${Namespace}`;
    /** @param {Volume} volume */
    const name = (volume) => [
      volume.kind === "host" || session.may("csi-read-volume", volume.Namespace)
        ? subject(address(volume), sourceOf(volume))
        : h("strong", sourceOf(volume)),
      volume.Namespace !== "default" && note(volume.Namespace),
    ];
    /** @param {Volume} volume */
    const place = ({ NodeID, CurrentWriters = 0, CurrentReaders = 0 }) =>
      nodeOf(NodeID, names) ||
      separated([
        CurrentWriters > 0 && `${CurrentWriters} writing`,
        CurrentReaders > 0 && `${CurrentReaders} reading`,
      ]);
    /** @type {Column<Volume>[]} */
    const columns = [
      ["Volume", name, "inline"],
      ["Kind", (volume) => KINDS[volume.kind]],
      ["State", stateOf],
      ["Plugin", (volume) => volume.PluginID, "minor"],
      ["Node or claims", place, "minor"],
      ["Capacity", capacityOf, "figure minor"],
    ];
    const nothing = text
      ? empty("search", "No volume matches", "Try another name.")
      : empty("volumes", "No volumes", ["Make one with ", h("code", "muster volume create"), "."]);
    return [
      heading("Volumes"),
      card(
        { key: "volumes" },
        toolbar(searchBox("Search by name"), namespaceSelect()),
        page.Total > 0 ? table(columns, page.Rows, address) : nothing,
        pager(page),
      ),
      plugins.length > 0 && pluginCard(plugins),
    ];
  }

  return { title: "Volumes", load, view };
}

/**
 * A CSI volume's claims outlast their allocations until they are released, so both are listed.
 * @param {Volume} volume
 */
function userCard({ Allocations, Claims }) {
  const allocations = new Map((Allocations ?? []).map((stub) => [stub.ID, stub]));
  const claims = new Map((Claims ?? []).map((claim) => [claim.AllocID, claim]));
  const page = pageOf([...new Set([...allocations.keys(), ...claims.keys()])]);
  /** @param {string} id */
  const name = (id) => {
    const [stub, claim] = [allocations.get(id), claims.get(id)];
    return [
      stub ? subject(to.allocation(id), stub.Name) : h("code", shortId(id)),
      claim?.Trouble && note(`Its claim is not released: ${claim.Trouble}`),
    ];
  };
  /** @param {string} id */
  const state = (id) => {
    const [stub, claim] = [allocations.get(id), claims.get(id)];
    const access = claim && tag(claim.ReadOnly ? "reads" : "writes");
    return h("span.cluster", stub && status(stub.ClientStatus), access);
  };
  /** @type {Column<string>[]} */
  const columns = [
    ["Allocation", name],
    ["State", state],
    [
      "Node",
      (id) => nodeLink({ NodeID: "", NodeName: "", ...claims.get(id), ...allocations.get(id) }),
      "minor",
    ],
  ];
  return card(
    { title: "Used by" },
    page.Total > 0
      ? table(columns, page.Rows, (id) => id)
      : empty("allocations", "No allocation to show"),
    pager(page),
  );
}

/** @param {Visit} visit */
export function volumePage(visit) {
  const { id, namespace } = visit.parameters;
  const kind = /** @type {Kind} */ (visit.parameters.kind);
  const page = { title: "Volume", load, view };

  async function load() {
    /** @type {Volume} */
    const volume = { ...(await get(path`volume/${kind}/${id}`, { namespace })), kind };
    page.title = sourceOf(volume);
    return { volume, names: volume.NodeID ? await nodeNames(volume.NodeID) : new Map() };
  }

  /** @param {Awaited<ReturnType<typeof load>>} data */
  function view({ volume, names }) {
    const modes = (volume.RequestedCapabilities ?? []).map((capability) =>
      h("div", `${capability.AccessMode}, ${capability.AttachmentMode}`),
    );
    const trouble =
      volume.Schedulable === false ? "its plugin lacks healthy instances" : volume.Trouble;
    return [
      heading(sourceOf(volume), {
        trail: [["Volumes", to.page("volumes")]],
        badge: stateOf(volume),
      }),
      trouble && notice("bad", "No new work can use this volume.", capitalized(trouble)),
      card(
        { key: "facts" },
        facts([
          ["Kind", KINDS[kind]],
          ["ID", kind === "host" && h("code", volume.ID)],
          ["Namespace", volume.Namespace],
          ["Plugin", volume.PluginID],
          ["Node", nodeOf(volume.NodeID, names)],
          ["Path", volume.HostPath && h("code", volume.HostPath)],
          ["Provider's ID", volume.ExternalID && h("code", volume.ExternalID)],
          ["Capacity", capacityOf(volume)],
          ["Modes", modes.length > 0 && modes],
          ["Created", when(volume.CreateTime)],
        ]),
      ),
      userCard(volume),
    ];
  }

  return page;
}
