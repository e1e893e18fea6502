// The tabs of a job's page. Their names are those in Nomad's addresses.

import { get, path, put, unlessMissing } from "../core/api.js";
import { h } from "../core/dom.js";
import { amount, count, duration, number, sum } from "../core/format.js";
import { to } from "../core/location.js";
import { session } from "../core/session.js";
import { allocationList, loadAllocations } from "../parts/allocation-table.js";
import { arrayCard, loadElements } from "../parts/array-map.js";
import { activeFilter } from "../parts/controls.js";
import { action } from "../parts/dialog.js";
import { jobDiff } from "../parts/diff.js";
import { evaluationTable } from "../parts/evaluation.js";
import { ALL_COPIES, copiesBar, jobTable, kindOf, loadJobs } from "../parts/job-table.js";
import { card, empty, facts, note, notice, separated, when } from "../parts/layout.js";
import { isUnderWay, rolloutCard, rolloutTable } from "../parts/rollout.js";
import { serviceTable } from "../parts/services.js";
import { tag, tally } from "../parts/status.js";
import { pageOf, pager, table } from "../parts/table.js";
import { whyCard } from "../parts/why.js";
import { useTab } from "./job-use.js";

function isParent(job) {
  return Boolean(job.Periodic || (job.ParameterizedJob && !job.Dispatched));
}

function hasServices({ TaskGroups }) {
  const owners = TaskGroups.flatMap((group) => [group, ...group.Tasks]);
  return owners.some((owner) => owner.Services?.length > 0);
}

function jobFacts(job, row) {
  const dependency = (id) => h("a", { href: to.job(id, job.Namespace) }, id);
  return facts([
    ["Type", kindOf(row ?? job)],
    ["Queue", row && h("a", { href: to.queue(row.Queue) }, row.Queue)],
    ["Pool", job.NodePool],
    ["Priority", job.Priority],
    ["Version", job.Version],
    ["Schedule", job.Periodic && h("code", job.Periodic.Spec || job.Periodic.Specs?.join(", "))],
    ["After", job.After?.length > 0 && separated(job.After.map(dependency), ", ")],
    ["Submitted", when(job.SubmitTime)],
  ]);
}

/** What one copy of a group asks for, as its file puts it. */
function asks({ Tasks, MaxRunDuration }) {
  const total = (field) => sum(Tasks.map((task) => task.Resources[field] ?? 0));
  const devices = Tasks.flatMap((task) => task.Resources.Devices ?? []);
  return separated([
    ...devices.map((it) => `${it.Fraction || it.Count} × ${it.Name}`),
    total("Cores") > 0 && count(total("Cores"), "core"),
    total("CPU") > 0 && `${number(total("CPU"))} MHz`,
    amount("memory", total("MemoryMB") * 2 ** 20),
    MaxRunDuration && `up to ${duration(MaxRunDuration / 1e6)}`,
  ]);
}

function groupTable(job, { Summary }) {
  const counts = (group) => Summary[group.Name] ?? {};
  const tasks = (group) => group.Tasks.map((task) => `${task.Name} (${task.Driver})`).join(", ");
  const columns = [
    ["Group", (group) => [h("strong", group.Name), note(tasks(group))]],
    ["Running", (group) => copiesBar(job.Type, counts(group))],
    ["Allocations", (group) => tally(counts(group), ALL_COPIES), "minor"],
    ["Each asks for", asks, "minor"],
  ];
  return table(columns, job.TaskGroups, (group) => group.Name);
}

function childrenCard(page) {
  const nothing = empty("jobs", "Nothing launched yet", "The jobs that it launches appear here.");
  return card(
    { title: "Launched jobs" },
    page.Total > 0 ? jobTable(page.Rows) : nothing,
    pager(page),
  );
}

const overview = {
  label: "Overview",
  async load({ job, read }) {
    const namespace = job.Namespace;
    const [summary, why, rollout, allocations, children, services, elements] = await Promise.all([
      read("/summary"),
      !job.Stop && !isParent(job) && read("/why"),
      read("/deployment"),
      !isParent(job) && loadAllocations({ job: job.ID, namespace }),
      isParent(job) &&
        session.may("list-jobs", namespace) &&
        loadJobs({ parent: job.ID, namespace }),
      // During an upgrade, the leader may lack these two routes.
      hasServices(job) && get("overview/services", { job: job.ID, namespace }).catch(unlessMissing),
      job.Array && !isParent(job) && loadElements(job).catch(unlessMissing),
    ]);
    return { summary, why, rollout, allocations, children, services, elements };
  },
  view: ({ visit, job, row, summary, why, rollout, allocations, children, services, elements }) => [
    rollout?.Status === "failed" &&
      notice(
        "bad",
        `The rollout of version ${rollout.JobVersion} failed.`,
        rollout.StatusDescription,
      ),
    whyCard(why),
    rollout &&
      isUnderWay(rollout) &&
      rolloutCard(visit, rollout, `Rollout of version ${rollout.JobVersion}`),
    card({ key: "facts" }, jobFacts(job, row), groupTable(job, summary)),
    services?.Total > 0 &&
      card({ title: "Services" }, serviceTable(services.Rows, { ofOneJob: true })),
    elements && arrayCard(elements),
    allocations &&
      allocationList(allocations, { without: "Job", controls: activeFilter("deployment") }),
    children && childrenCard(children),
  ],
};

const rollouts = {
  name: "deployments",
  label: "Rollouts",
  load: async ({ read }) => ({ page: pageOf(await read("/deployments")) }),
  view: ({ visit, page }) => [
    page.Rows.filter(isUnderWay).map((it) =>
      rolloutCard(visit, it, `Rollout of version ${it.JobVersion}`),
    ),
    card(
      {},
      page.Total > 0
        ? rolloutTable(page.Rows, { ofOneJob: true })
        : empty("rollouts", "No rollouts", "Each new version of a service makes one."),
      pager(page),
    ),
  ],
};

function revert(visit, job, version) {
  const { ID, Namespace, Version } = version;
  const body = { JobID: ID, JobVersion: Version, EnforcePriorVersion: job.Version };
  return action(visit, {
    label: "Revert",
    allowed: session.may("revert-job", Namespace),
    needs: `submit-job in namespace ${Namespace}`,
    question: `Revert ${ID} to version ${Version}?`,
    detail: "That version's definition is submitted as a new version.",
    run: () => put(path`job/${ID}/revert`, body, { namespace: Namespace }),
    done: `Reverted ${ID} to version ${Version}`,
  });
}

const versions = {
  name: "versions",
  label: "Versions",
  load: ({ read }) => read("/versions", { diffs: true }),
  view: ({ visit, job, Versions, Diffs }) =>
    Versions.map((version, position) => {
      const isCurrent = version.Version === job.Version;
      const aside = h(
        "div.cluster",
        isCurrent && tag("current", "busy"),
        version.Stable && tag("stable", "good"),
        version.VersionTag && tag(version.VersionTag.Name),
        note(when(version.SubmitTime)),
        !isCurrent && revert(visit, job, version),
      );
      const diff = Diffs?.[position];
      const first = h("p.summary", "The oldest version that is kept.");
      return card({ title: `Version ${version.Version}`, aside }, diff ? jobDiff(diff) : first);
    }),
};

const evaluations = {
  name: "evaluations",
  label: "Evaluations",
  async load({ read }) {
    const all = await read("/evaluations");
    return { page: pageOf(all.toSorted((a, b) => b.CreateIndex - a.CreateIndex)) };
  },
  view: ({ page }) =>
    card(
      {},
      page.Total > 0
        ? evaluationTable(page.Rows, { ofOneJob: true })
        : empty("events", "No evaluations", "The scheduler has not looked at this job lately."),
      pager(page),
    ),
};

const definition = {
  name: "definition",
  label: "Definition",
  load: () => ({}),
  view({ job }) {
    const text = JSON.stringify(job, (_, value) => value ?? undefined, 2);
    return card({}, h("pre.source", { tabindex: 0 }, text));
  },
};

export const TABS = [overview, useTab, rollouts, versions, evaluations, definition];
