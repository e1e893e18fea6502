// @ts-check
// What tasks and nodes really use, beside what was asked for.

import { get, path } from "../core/api.js";
import { Background } from "../core/background.js";
import { h } from "../core/dom.js";
import { amount, clock, number, percent, ratio, sum, toDate, unitOf } from "../core/format.js";
import { width } from "./bars.js";
import { card, facts, note, separated } from "./layout.js";
import { legend, useOverTime } from "./plot.js";

const MIB = 2 ** 20;
const SAMPLE_MS = 2000;
/** Of one task. Earlier ones are dropped. */
const MAX_SAMPLES = 300;

/** @type {import("./plot.js").Scale} */
export const BYTES = {
  format: (value) => amount("memory", Math.round(value)),
  unit: (highest) => unitOf("memory", highest).size,
};
/** @type {import("./plot.js").Scale} */
export const MEGAHERTZ = { format: (value) => `${number(Math.round(value))} MHz`, isWhole: true };
/** @type {import("./plot.js").Scale} */
export const CORES = { format: (value) => amount("vcore", value * 1000) };

/** @typedef {{ cpu: number, memory: number }} Use In MHz and in bytes. */

/**
 * @param {Api.TaskResources[]} tasks
 * @returns {Use}
 */
export function askedBy(tasks) {
  return {
    cpu: sum(tasks.map((task) => task.Cpu.CpuShares)),
    memory: sum(tasks.map((task) => task.Memory.MemoryMB)) * MIB,
  };
}

/**
 * @param {Api.Usage} usage
 * @returns {Use}
 */
export function usedIn({ ResourceUsage: { CpuStats, MemoryStats } }) {
  return { cpu: CpuStats.TotalTicks, memory: MemoryStats.RSS };
}

/**
 * A bar that is full when all that was asked for is used, with both figures.
 * @param {number} used
 * @param {number} asked
 * @param {import("./plot.js").Scale} scale
 */
export function useBar(used, asked, { format }) {
  const fraction = ratio(used, asked);
  return h(
    "span.use",
    { title: percent(fraction) },
    h("span", h("b", format(used)), ` of ${format(asked)}`),
    h(
      "span.meter",
      { class: fraction > 1 && "full", "aria-hidden": true },
      h("i", { style: { width: width(fraction) } }),
    ),
  );
}

/**
 * The mean over a run that has ended, or `null` if it was not measured. The CPU time includes
 * that of starting the run, so of one under a second the mean would say nothing.
 * @param {Api.Run} run
 */
export function coresUsed({ CPUTime, Started, Ended }) {
  const length = Started && Ended ? Ended - Started : 0;
  return CPUTime !== null && length >= 1e9 ? CPUTime / length : null;
}

/** @param {Api.Run} run */
export function cpuBar(run) {
  const used = coresUsed(run);
  return used !== null && useBar(used, run.Asked.Cores, { format: number });
}

/** @param {Api.Run} run */
export function memoryBar({ PeakMemory, Asked }) {
  return PeakMemory !== null && useBar(PeakMemory, Asked.MemoryMB * MIB, BYTES);
}

/** @param {Api.DeviceUsage[] | null} models */
function gpuFacts(models) {
  const instances = (models ?? []).flatMap(({ Name, InstanceStats }) =>
    Object.entries(InstanceStats).map(([id, { Stats }]) => {
      const { "GPU utilization": busy, "Memory state": memory } = Stats.Attributes;
      const bar =
        memory?.IntDenominatorVal &&
        useBar(memory.IntNumeratorVal * MIB, memory.IntDenominatorVal * MIB, BYTES);
      return [`${Name} ${id.slice(0, 12)}`, [busy && `${busy.IntNumeratorVal}% busy`, bar]];
    }),
  );
  return instances.length > 0 && facts(instances);
}

/**
 * The use of an allocation's tasks: as it is measured while they run, and from the history afterwards.
 * @param {Visit} visit
 */
export function allocationUse(visit) {
  /** @type {Map<string, (Use & { time: number })[]>} By task, since the page was opened. */
  const samples = new Map();

  /** @param {string} id */
  async function measure(id) {
    /** @type {Api.AllocationUsage} */
    const answer = await get(path`client/allocation/${id}/stats`);
    for (const [task, usage] of Object.entries(answer.Tasks)) {
      const sample = { ...usedIn(usage), time: usage.Timestamp };
      samples.set(task, [...(samples.get(task) ?? []), sample].slice(-MAX_SAMPLES));
    }
    return answer;
  }
  const present = new Background(visit, measure, () => SAMPLE_MS);

  /**
   * The history is searched by job and by time, so that an array's other elements stay out.
   * @param {Api.Allocation} allocation
   */
  async function recall({ ID, JobID, Namespace, TaskStates }) {
    const ends = Object.values(TaskStates ?? {}).flatMap((task) => task.FinishedAt ?? []);
    const end = Math.max(...ends.map((time) => toDate(time).getTime()));
    if (!(end > 0)) return undefined;
    const [since, until] = [end - 2000, end + 2000].map((time) => new Date(time).toISOString());
    /** @type {Api.Run[]} */
    const runs = await get("history", { job: JobID, namespace: Namespace, since, until });
    return runs.find((run) => run.ID === ID);
  }
  /** @type {Api.Run | undefined} */
  let past;

  /** @param {Api.Allocation} allocation */
  async function load(allocation) {
    const { ID, ClientStatus, BatchJob } = allocation;
    // Only muster's own nodes measure what still runs.
    present.want(ClientStatus === "running" && !BatchJob ? [ID] : []);
    if (["complete", "failed"].includes(ClientStatus)) past ??= await recall(allocation);
  }

  /**
   * @param {Api.Allocation} allocation
   * @param {string} task
   * @param {keyof Use} resource
   */
  function cell({ ID, AllocatedResources }, task, resource) {
    const [usage, given] = [present.get(ID).value?.Tasks[task], AllocatedResources.Tasks[task]];
    if (!given) return null;
    const [asked, scale] = [askedBy([given])[resource], resource === "cpu" ? MEGAHERTZ : BYTES];
    return usage ? useBar(usedIn(usage)[resource], asked, scale) : scale.format(asked);
  }

  /**
   * @param {Api.Allocation} allocation
   * @param {string} task
   */
  function view({ ID, AllocatedResources }, task) {
    if (past) {
      const bars = [
        ["Cores, on average", cpuBar(past)],
        ["Memory, at its peak", memoryBar(past)],
      ];
      return bars.some(([, bar]) => bar) && card({ title: "What it used" }, facts(bars));
    }
    const { value, error } = present.get(ID);
    const title = `Use of ${task}`;
    if (error) return card({ title }, h("p.summary", `It cannot be measured: ${error.message}`));
    const [usage, taken] = [value?.Tasks[task], samples.get(task)];
    if (!usage || !taken) return null;
    const asked = askedBy([AllocatedResources.Tasks[task]]);
    const times = taken.map((sample) => sample.time);
    const across = [clock(times[0], { seconds: true }), "now"];
    /** @type {(label: string, resource: keyof Use, scale: import("./plot.js").Scale) => View} */
    const plot = (label, resource, scale) => {
      const used = taken.map((sample) => sample[resource]);
      return h(
        "figure",
        h("figcaption", label),
        useOverTime({ label, times, across, used, asked: asked[resource], scale }),
        legend([
          { label: "Used", kind: "series-0", figure: scale.format(used[used.length - 1]) },
          { label: "Asked for", kind: "line", figure: scale.format(asked[resource]) },
          { label: "Highest", kind: "bare", figure: scale.format(Math.max(...used)) },
        ]),
      );
    };
    const { CpuStats, MemoryStats, DeviceStats } = usage.ResourceUsage;
    const about = [
      "Since this page was opened",
      MemoryStats.Cache > 0 && `${BYTES.format(MemoryStats.Cache)} of file cache besides`,
      CpuStats.ThrottledPeriods > 0 && "its CPU has been throttled",
    ];
    return card(
      { title, aside: note(separated(about)) },
      h("div.figures", plot("CPU", "cpu", MEGAHERTZ), plot("Memory", "memory", BYTES)),
      gpuFacts(DeviceStats),
    );
  }

  return { load, cell, view };
}

/**
 * What a whole machine uses, with all that runs on it beside muster's tasks.
 * @param {Visit} visit
 */
export function nodeUse(visit) {
  /** @type {Background<Api.HostUsage>} */
  const hosts = new Background(
    visit,
    (id) => get("client/stats", { node_id: id }),
    () => SAMPLE_MS,
  );

  /** @param {string} id */
  function view(id) {
    const { value, error } = hosts.get(id);
    const title = "Real use";
    if (error) return card({ title }, h("p.summary", `It cannot be measured: ${error.message}`));
    if (!value) return null;
    const { CPU, Memory, AllocDirStats, DeviceStats } = value;
    const busy = sum(CPU.map((core) => core.TotalPercent)) / 100;
    return card(
      { title, aside: note("Of the whole machine") },
      facts([
        ["Cores", useBar(busy, CPU.length, { format: number })],
        ["Memory", useBar(Memory.Used, Memory.Total, BYTES)],
        ["Disk of allocations", useBar(AllocDirStats.Used, AllocDirStats.Size, BYTES)],
      ]),
      gpuFacts(DeviceStats),
    );
  }

  return { load: (/** @type {string[]} */ ids) => hosts.want(ids), view };
}
