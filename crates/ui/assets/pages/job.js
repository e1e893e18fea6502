// One job: its heading and actions, above one of its tabs.

import { get, path, remove } from "../core/api.js";
import { h } from "../core/dom.js";
import { query, to } from "../core/location.js";
import { session } from "../core/session.js";
import { action } from "../parts/dialog.js";
import { heading } from "../parts/layout.js";
import { status } from "../parts/status.js";
import { TABS } from "./job-tabs.js";

/** Some of the links that Nomad's command line prints do not say. */
async function findNamespace(id) {
  const asked = { job: id, namespace: "*" };
  const jobs = session.may("list-jobs") ? (await get("overview/jobs", asked)).Rows : [];
  return jobs.length === 1 ? jobs[0].Namespace : "default";
}

export function jobPage(visit) {
  const { id } = visit.parameters;
  let namespace = visit.parameters.namespace ?? query().namespace;
  const read = (route, more) => get(path`job/${id}` + route, { namespace, ...more });

  /** Only the list of jobs says which queue one is in, and how it has ended. */
  async function readRow() {
    if (!session.may("list-jobs", namespace)) return undefined;
    return (await get("overview/jobs", { job: id, namespace })).Rows[0];
  }

  async function load() {
    namespace ??= await findNamespace(id);
    const tab = TABS.find((it) => it.name === visit.parameters.tab) ?? TABS[0];
    const [job, row] = await Promise.all([read(""), readRow()]);
    return { job, row, tab, content: await tab.load({ visit, job, read }) };
  }

  function actions(job) {
    const edit = to.page("jobs/run", { job: id, namespace });
    const isOver = job.Stop || job.Status === "dead";
    return [
      session.may("plan-job", namespace) &&
        h("a.button", { href: edit }, isOver ? "Run again" : "Edit"),
      !isOver &&
        action(visit, {
          label: "Stop",
          tone: "danger",
          allowed: session.may("deregister-job", namespace),
          needs: `submit-job in namespace ${namespace}`,
          question: `Stop ${id}?`,
          detail:
            "All of its allocations are stopped. It keeps its versions, and can be run again.",
          run: () => remove(path`job/${id}`, { namespace }),
          done: `Stopped ${id}`,
        }),
    ];
  }

  function view({ job, row, tab, content }) {
    const link = (it) =>
      h(
        "a",
        { href: to.job(id, namespace, it.name), "aria-current": it === tab ? "page" : null },
        it.label,
      );
    const trail = [
      ["Jobs", to.page("jobs")],
      namespace !== "default" && [namespace, to.page("jobs", { namespace })],
      job.ParentID && [job.ParentID, to.job(job.ParentID, namespace)],
    ];
    return [
      heading(id, {
        trail: trail.filter(Boolean),
        badge: status(row?.State ?? job.Status),
        lead: job.Name !== id && job.Name,
        actions: actions(job),
      }),
      h("nav.tabs", { "aria-label": "Parts of the job" }, TABS.map(link)),
      tab.view({ visit, job, row, ...content }),
    ];
  }

  return { title: id, load, view };
}
