// What happens in the cluster, as it happens.

import { readText, request } from "../core/api.js";
import { h } from "../core/dom.js";
import { clock, shortId } from "../core/format.js";
import { coalesced, keepStreaming } from "../core/live.js";
import { query, to } from "../core/location.js";
import { session } from "../core/session.js";
import { need } from "../core/visit.js";
import { choice, searchBox, toolbar } from "../parts/controls.js";
import { card, empty, heading, notice } from "../parts/layout.js";
import { status, tag } from "../parts/status.js";
import { subject, table } from "../parts/table.js";

/** Of each topic, so that a flood of allocations does not push the rest out. */
const MAX_KEPT = 200;

/** For each topic: its label, and what a row says of its object. */
const TOPICS = {
  Job: {
    label: "Job",
    describe: (it, { Deleted }) => ({
      name: it.ID,
      href: to.job(it.ID, it.Namespace),
      state: Deleted ? "purged" : it.Stop ? "stopped" : it.Status,
      detail: `Version ${it.Version}`,
    }),
  },
  Deployment: {
    label: "Rollout",
    describe: (it) => ({
      name: `${it.JobID} v${it.JobVersion}`,
      href: to.job(it.JobID, it.Namespace, "deployments"),
      state: it.Status,
      detail: it.StatusDescription,
      time: it.ModifyTime,
    }),
  },
  Allocation: {
    label: "Allocation",
    describe: (it) => ({
      name: it.Name,
      href: to.allocation(it.ID),
      state: it.ClientStatus,
      detail: it.DesiredDescription || `${it.ClientDescription || "Placed"} on ${it.NodeName}`,
      time: it.ModifyTime,
    }),
  },
  Node: {
    label: "Node",
    describe: (it) => ({
      name: it.Name || shortId(it.ID),
      href: to.node(it.ID),
      state: it.Drain ? "draining" : it.Status,
      detail: it.Events.at(-1)?.Message,
      time: it.Events.at(-1)?.Timestamp,
    }),
  },
};

export function eventsPage(visit) {
  const kept = new Map(Object.keys(TOPICS).map((topic) => [topic, []]));
  const show = coalesced(visit.redraw, 250);
  const topics = Object.keys(TOPICS).filter((topic) =>
    topic === "Node" ? session.readsNodes : session.may("read-job"),
  );
  let [index, serial, trouble, frozen] = [0, 0, null, null];

  function take({ Index, Events = [] }) {
    index = Index ?? index;
    // A job says only when it was submitted, so it borrows the time of its entry's other events.
    const shared = Events.map(({ Topic, Payload }) => Payload[Topic].ModifyTime).find(Boolean);
    for (const { Topic, Payload } of Events) {
      const row = TOPICS[Topic].describe(Payload[Topic], Payload);
      const time = row.time ?? shared ?? (!Payload.Deleted && Payload[Topic].SubmitTime);
      const rows = kept.get(Topic);
      const last = rows.findLast((it) => it.href === row.href && it.name === row.name);
      // Something has changed that a row does not show.
      if (last?.state === row.state && last.detail === row.detail) continue;
      if (rows.push({ ...row, time, topic: Topic, serial: serial++ }) > MAX_KEPT) rows.shift();
    }
    show();
  }

  async function read(signal) {
    const asked = { namespace: "*", topic: topics, index: index + 1 };
    const response = await request("event/stream", { query: asked, signal });
    let rest = "";
    trouble = null;
    await readText(response, (text) => {
      const lines = text.split("\n");
      lines[0] = rest + lines[0];
      rest = lines.pop();
      for (const line of lines) take(JSON.parse(line));
    });
  }

  function report(error) {
    trouble = error.message;
    show();
  }

  function togglePause() {
    frozen = frozen ? null : [...kept.values()].flat();
    visit.redraw();
  }

  function view() {
    const { topic = "", search = "" } = query();
    const rows = (frozen ?? [...kept.values()].flat())
      .filter((it) => [it.topic, ""].includes(topic))
      .filter((it) => it.name.toLowerCase().includes(search.toLowerCase()))
      .sort((a, b) => b.serial - a.serial);
    const columns = [
      ["Time", (it) => it.time && h("span.none", clock(it.time, { seconds: true })), "fixed"],
      ["Kind", (it) => tag(TOPICS[it.topic].label), "minor"],
      ["Name", (it) => subject(it.href, it.name)],
      ["State", (it) => status(it.state)],
      ["Detail", (it) => h("span.none", it.detail), "minor"],
    ];
    const options = [["", "All"], ...topics.map((it) => [it, `${TOPICS[it].label}s`])];
    const actions = [
      session.may("read-job") && h("a.button", { href: to.page("evaluations") }, "Evaluations"),
      h("button.button", { onclick: togglePause }, frozen ? "Resume" : "Pause"),
    ];
    return [
      heading("Events", {
        lead: "The newest first, from the last that the server has kept.",
        actions,
      }),
      trouble && notice("bad", "No events are arriving. Trying again.", trouble),
      card(
        {},
        toolbar(searchBox("Search by name"), choice("topic", topic, options)),
        rows.length > 0
          ? table(columns, rows.slice(0, MAX_KEPT), (it) => it.serial)
          : empty("events", "Listening", "Changes appear here as they happen."),
      ),
    ];
  }

  if (topics.length > 0) keepStreaming(visit.signal, read, report);
  const load = () => need(topics.length > 0, "read-job in some namespace, or node:read");
  return { title: "Events", load, view };
}
