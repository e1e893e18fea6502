import { h } from "../core/dom.js";
import { query, to } from "../core/location.js";
import { session } from "../core/session.js";
import { need } from "../core/visit.js";
import {
  activeFilter,
  chosenNamespace,
  namespaceSelect,
  searchBox,
  stateChoice,
  toolbar,
} from "../parts/controls.js";
import { icon } from "../parts/icons.js";
import { JOB_STATES, jobTable, loadJobs } from "../parts/job-table.js";
import { card, empty, heading } from "../parts/layout.js";
import { pager } from "../parts/table.js";

export function runButton() {
  const attributes = { href: to.page("jobs/run") };
  return session.may("plan-job") && h("a.button.primary", attributes, icon("plus"), "Run a job");
}

export function jobsPage() {
  function load() {
    need(session.may("list-jobs"), "list-jobs in some namespace");
    return loadJobs({ namespace: chosenNamespace() });
  }

  function view(page) {
    const isFiltered = Object.keys(query()).length > 0;
    const nothing = isFiltered
      ? empty("search", "No job matches", "Try another name, or fewer filters.")
      : empty(
          "jobs",
          "No jobs yet",
          ["Run one here, or with ", h("code", "muster job run"), "."],
          runButton(),
        );
    return [
      heading("Jobs", { actions: runButton() }),
      card(
        {},
        (page.Total > 0 || isFiltered) &&
          toolbar(
            searchBox("Search by name"),
            stateChoice(JOB_STATES, page.States),
            activeFilter("queue"),
            activeFilter("pool"),
            namespaceSelect(),
          ),
        page.Total > 0 ? jobTable(page.Rows) : nothing,
        pager(page),
      ),
    ];
  }

  return { title: "Jobs", load, view };
}
