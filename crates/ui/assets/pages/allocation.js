// One allocation: where it runs, its tasks and services, and the use, output and events of one task.

import { get, path, put } from "../core/api.js";
import { h } from "../core/dom.js";
import { clock, shortId } from "../core/format.js";
import { query, to, withQuery } from "../core/location.js";
import { session } from "../core/session.js";
import { allocationHeading } from "../parts/allocation-heading.js";
import { nodeLink } from "../parts/allocation-table.js";
import { choice } from "../parts/controls.js";
import { action } from "../parts/dialog.js";
import { card, empty, facts, note, notice, separated, when } from "../parts/layout.js";
import { logViewer } from "../parts/logs.js";
import { allocationUse } from "../parts/real-use.js";
import { allocationServices, checkResults } from "../parts/services.js";
import { status, tag } from "../parts/status.js";
import { subject, table } from "../parts/table.js";

const STREAMS = ["stdout", "stderr"];

function tasksOf({ Job, TaskGroup, TaskStates, AllocatedResources }) {
  const { Tasks } = Job.TaskGroups.find((group) => group.Name === TaskGroup);
  const states = new Map(Object.entries(TaskStates ?? {}));
  return Tasks.map(({ Name, Driver }) => ({
    Name,
    Driver,
    given: AllocatedResources.Tasks[Name],
    ...(states.get(Name) ?? { State: "pending", Restarts: 0, Events: [] }),
  }));
}

export function allocationPage(visit) {
  const { id } = visit.parameters;
  const logs = logViewer(visit);
  const use = allocationUse(visit);
  const checks = checkResults(visit);

  async function load() {
    const allocation = await get(path`allocation/${id}`);
    const tasks = tasksOf(allocation);
    const task =
      tasks.find((it) => it.Name === (query().task ?? visit.parameters.task)) ?? tasks[0];
    const stream = STREAMS.find((it) => it === query().stream) ?? STREAMS[0];
    const readsLogs = session.may("read-logs", allocation.Namespace);
    if (readsLogs && task.StartedAt) logs.follow(id, task, stream);
    const [services] = await Promise.all([
      get(path`allocation/${id}/services`),
      use.load(allocation),
    ]);
    checks.want(allocation.ClientStatus === "running" && !allocation.BatchJob ? [id] : []);
    return { allocation, tasks, task, stream, readsLogs, services };
  }

  function actions({ Name, Namespace, DesiredStatus, ClientStatus }) {
    if (DesiredStatus !== "run" || !["pending", "running"].includes(ClientStatus)) return null;
    return action(visit, {
      label: "Stop",
      tone: "danger",
      allowed: session.may("alloc-lifecycle", Namespace),
      needs: `alloc-lifecycle in namespace ${Namespace}`,
      question: `Stop ${Name}?`,
      detail: "The scheduler then places another in its stead.",
      run: () => put(path`allocation/${id}/stop`, undefined, { namespace: Namespace }),
      done: `Stopped ${Name}`,
    });
  }

  function logCard({ allocation, task, stream, readsLogs }) {
    const title = `Output of ${task.Name}`;
    if (!readsLogs) {
      const text = `That needs read-logs in namespace ${allocation.Namespace}.`;
      return card({ title }, empty("variables", "You may not read logs", text));
    }
    if (!task.StartedAt) return card({ title }, empty("waiting", "The task has not started"));
    const options = STREAMS.map((it) => [it, it]);
    return card({ title, aside: choice("stream", stream, options) }, logs.view());
  }

  function view(data) {
    const { allocation, tasks, task, services } = data;
    const { DesiredDescription } = allocation;
    return [
      allocationHeading(allocation, "", actions(allocation)),
      DesiredDescription && notice("warn", "The scheduler stopped it.", DesiredDescription),
      card({ key: "facts" }, allocationFacts(allocation), taskTable(allocation, tasks, use)),
      allocationServices(services, checks, id),
      use.view(allocation, task.Name),
      logCard(data),
      task.Events.length > 0 && card({ title: `Events of ${task.Name}` }, eventTable(task.Events)),
    ];
  }

  return { title: `Allocation ${shortId(id)}`, load, view };
}

function allocationFacts(allocation) {
  const other = (id) => id && h("a", { href: to.allocation(id) }, h("code", shortId(id)));
  const batch = allocation.BatchJob;
  const ports = allocation.AllocatedResources.Shared.Ports ?? [];
  const port = (it) => h("div", `${it.Label} `, h("code", `${it.HostIP}:${it.Value}`));
  return facts([
    ["ID", h("code", allocation.ID)],
    ["Node", batch?.Nodes.join(", ") || nodeLink(allocation)],
    ["Batch job", batch && separated([batch.System, batch.ID, batch.Status || batch.Phase])],
    ["Runs as", batch?.User],
    ["Version", allocation.Job.Version],
    ["Ports", ports.length > 0 && ports.map(port)],
    ["Replaces", other(allocation.PreviousAllocation)],
    ["Replaced by", other(allocation.NextAllocation)],
    ["Created", when(allocation.CreateTime)],
  ]);
}

function taskTable(allocation, tasks, use) {
  const state = (it) => (it.State !== "dead" ? it.State : it.Failed ? "failed" : "complete");
  const devices = ({ given }) =>
    separated(
      (given?.Devices ?? []).map((device) => `${device.DeviceIDs.length} × ${device.Name}`),
    );
  const columns = [
    ["Task", (it) => [subject(withQuery({ task: it.Name }), it.Name), note(it.Driver)], "inline"],
    ["State", (it) => status(state(it))],
    ["CPU", (task) => use.cell(allocation, task.Name, "cpu"), "minor"],
    ["Memory", (task) => use.cell(allocation, task.Name, "memory"), "minor"],
    tasks.some((task) => task.given?.Devices?.length > 0) && ["Devices", devices, "minor"],
    ["Restarts", (it) => it.Restarts, "figure minor"],
    ["Started", (it) => when(it.StartedAt), "figure"],
  ];
  return table(columns, tasks, (it) => it.Name);
}

function eventTable(events) {
  const columns = [
    ["Time", (it) => [clock(it.Time, { seconds: true }), note(when(it.Time))], "inline fixed"],
    ["Event", (it) => (it.FailsTask ? tag(it.Type, "bad") : it.Type), "fixed"],
    ["Detail", (it) => it.DisplayMessage, "wide"],
  ];
  return table(columns, events.toReversed());
}
