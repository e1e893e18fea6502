// Batch systems: their pools, the jobs that muster has handed them, and other people's jobs.

import { get, path } from "../core/api.js";
import { h } from "../core/dom.js";
import { count, number, ratio } from "../core/format.js";
import { query, to } from "../core/location.js";
import { session } from "../core/session.js";
import { need } from "../core/visit.js";
import { loadAllocations } from "../parts/allocation-table.js";
import { meter } from "../parts/bars.js";
import { choice } from "../parts/controls.js";
import { card, empty, heading, note, notice, separated, when } from "../parts/layout.js";
import { status, tag, tally } from "../parts/status.js";
import { pageOf, pager, subject, table } from "../parts/table.js";

function systemCard({ Name, Kind, Trouble, SampleTime, Pools }) {
  const name = (it) => [
    h(
      "span.cluster",
      subject(to.page("jobs", { pool: it.Name }), it.Name),
      it.DefaultCompute && tag("default"),
    ),
    note(separated([it.Virtual && `In partition ${it.Partition}`, it.Description])),
  ];
  const slots = ({ Slots, SlotsUsed, SlotKind }) =>
    h(
      "span.cluster",
      h("span.load.bare", meter(ratio(SlotsUsed, Slots))),
      `${number(SlotsUsed)} of ${count(Slots, SlotKind === "cpu" ? "CPU" : "GPU")}`,
    );
  const columns = [
    ["Pool", name],
    ["In use", slots],
    ["Nodes in service", (it) => `${it.NodesInService} of ${it.Nodes}`, "minor"],
    ["From muster", (it) => tally({ running: it.Running, queued: it.Queued }), "minor"],
    ["From others", (it) => tally({ running: it.OthersRunning, queued: it.OthersQueued }), "minor"],
  ];
  const aside = note(
    separated([Kind, SampleTime ? ["sampled ", when(SampleTime)] : "not sampled yet"]),
  );
  return card(
    { title: Name, aside },
    Trouble && notice("bad", `${Kind} is in trouble.`, Trouble),
    Pools.length > 0 && table(columns, Pools, (it) => it.Name),
  );
}

function ownJobs(page) {
  const columns = [
    ["Allocation", (it) => [subject(to.allocation(it.ID), it.Name), note(it.BatchJob?.Status)]],
    ["Batch job", (it) => h("code", it.BatchJob?.ID)],
    [
      "State",
      (it) => status(it.BatchJob && it.BatchJob.Phase !== "ended" ? it.BatchJob.Phase : it.State),
    ],
    ["Pool", (it) => it.BatchJob?.Pool, "minor"],
    ["User", (it) => it.BatchJob?.User, "minor"],
    ["Queue", (it) => h("a.quiet", { href: to.queue(it.Queue) }, it.Queue), "minor"],
    ["Submitted", (it) => when(it.CreateTime), "figure minor"],
  ];
  const hint = ["A job goes there when its ", h("code", "node_pool"), " names one of the pools."];
  return page.Total > 0
    ? table(columns, page.Rows, (it) => it.ID)
    : empty("hpc", "muster has no jobs there", hint);
}

function othersJobs(page) {
  const columns = [
    ["Name", (it) => h("strong", it.Name)],
    ["Batch job", (it) => h("code", it.ID)],
    ["State", (it) => status(it.State.toLowerCase(), it.Queued ? "warn" : "good")],
    ["Pool", (it) => it.Pool, "minor"],
    ["User", (it) => it.User, "minor"],
    ["Slots", (it) => number(it.Slots), "figure minor"],
    ["Submitted", (it) => when(it.SubmitTime), "figure minor"],
  ];
  return page.Total > 0 ? table(columns, page.Rows) : empty("hpc", "Nobody else has jobs there");
}

export function batchSystemsPage() {
  async function load() {
    const [readsJobs, { readsNodes }] = [session.may("read-job"), session];
    need(readsJobs || readsNodes, "read-job in some namespace, or node:read");
    const systems = readsNodes ? await get("hpc") : null;
    const ofOthers = !readsJobs || (readsNodes && query().whose === "others");
    const sampled = (systems ?? []).filter((it) => it.SampleTime);
    const page = ofOthers
      ? pageOf((await Promise.all(sampled.map((it) => get(path`hpc/${it.Name}/jobs`)))).flat())
      : await loadAllocations({ namespace: "*", dispatched: true });
    return { systems, ofOthers, page, hasChoice: readsJobs && readsNodes };
  }

  function view({ systems, ofOthers, page, hasChoice }) {
    const top = heading("Slurm and PBS", {
      lead: "muster admits the work, and the batch system chooses its nodes.",
    });
    if (systems?.length === 0) {
      const hint = [
        "Add a ",
        h("code", "slurm"),
        " or ",
        h("code", "pbs"),
        " block to the servers.",
      ];
      return [top, card({}, empty("hpc", "No batch system is configured", hint))];
    }
    const options = Object.entries({ own: "From muster", others: "From others" });
    const aside = hasChoice && choice("whose", ofOthers ? "others" : "own", options);
    return [
      top,
      systems?.map(systemCard),
      card({ title: "Jobs", aside }, ofOthers ? othersJobs(page) : ownJobs(page), pager(page)),
    ];
  }

  return { title: "Slurm and PBS", load, view };
}
