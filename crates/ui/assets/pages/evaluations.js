// The scheduler's evaluations, with the one that the address names above the list.

import { get, getPage, path } from "../core/api.js";
import { h } from "../core/dom.js";
import { shortId } from "../core/format.js";
import { query, to } from "../core/location.js";
import { needToReadJobs } from "../core/visit.js";
import { chosenNamespace, namespaceSelect } from "../parts/controls.js";
import { evaluationTable, placementFailures } from "../parts/evaluation.js";
import { card, empty, facts, heading, when } from "../parts/layout.js";
import { status } from "../parts/status.js";
import { PER_PAGE, tokenPager } from "../parts/table.js";

function details(it) {
  const other = (id) => id && h("a", { href: to.evaluation(id) }, h("code", shortId(id)));
  return card(
    { title: `Evaluation ${shortId(it.ID)}`, aside: status(it.Status) },
    facts([
      ["Job", h("a", { href: to.job(it.JobID, it.Namespace) }, it.JobID)],
      ["Triggered by", it.TriggeredBy],
      ["Priority", it.Priority],
      ["Follows", other(it.PreviousEval)],
      ["Continued in", other(it.BlockedEval)],
      ["Delayed until", when(it.WaitUntil)],
      ["Created", when(it.CreateTime)],
      ["Description", it.StatusDescription],
    ]),
    placementFailures(it.FailedTGAllocs),
  );
}

export function evaluationsPage() {
  async function load() {
    needToReadJobs();
    const { currentEval, from } = query();
    const paging = { reverse: true, per_page: PER_PAGE, next_token: from };
    const [page, current] = await Promise.all([
      getPage("evaluations", { namespace: chosenNamespace(), ...paging }),
      currentEval && get(path`evaluation/${currentEval}`),
    ]);
    return { page, current };
  }

  function view({ page, current }) {
    return [
      heading("Evaluations", {
        trail: [["Events", to.page("events")]],
        lead: "Each time that the scheduler looked at a job.",
        actions: namespaceSelect(),
      }),
      current && details(current),
      card(
        {},
        page.rows.length > 0 ? evaluationTable(page.rows) : empty("events", "No evaluations"),
        tokenPager(page.next),
      ),
    ];
  }

  return { title: "Evaluations", load, view };
}
