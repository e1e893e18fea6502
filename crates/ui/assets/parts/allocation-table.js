// A page of allocations, with its filters.

import { get } from "../core/api.js";
import { h } from "../core/dom.js";
import { count, shortId } from "../core/format.js";
import { query, to } from "../core/location.js";
import { session } from "../core/session.js";
import { searchBox, stateChoice, toolbar } from "./controls.js";
import { card, empty, note, when } from "./layout.js";
import { status, tag } from "./status.js";
import { chosenPage, PER_PAGE, pager, subject, table } from "./table.js";

const STATES = ["running", "launching", "stopping", "orphaned", "failed", "lost", "succeeded"];

/** The page that the address asks for, of the allocations in `scope`. */
export function loadAllocations(scope) {
  const { search, state, queue, deployment } = query();
  const paging = { page: chosenPage(), per_page: PER_PAGE };
  return get("overview/allocations", { search, state, queue, deployment, ...paging, ...scope });
}

export function nodeLink({ NodeID, NodeName }) {
  const name = NodeName || shortId(NodeID);
  return session.readsNodes && NodeName ? h("a.quiet", { href: to.node(NodeID) }, name) : name;
}

function stateCell(it) {
  return h(
    "span.cluster",
    { title: it.Description },
    status(it.State),
    it.Canary && tag("canary", "busy"),
    it.Healthy === false && tag("unhealthy", "bad"),
    it.Restarts > 0 && tag(count(it.Restarts, "restart"), "warn"),
  );
}

/** `without` names a column that the page makes needless; `controls` are further filters. */
export function allocationList(page, { title, without, controls } = {}) {
  const job = (it) => [
    h("a.quiet", { href: to.job(it.JobID, it.Namespace) }, it.JobID),
    it.Namespace !== "default" && note(it.Namespace),
  ];
  const columns = [
    ["Allocation", (it) => subject(to.allocation(it.ID), it.Name)],
    ["ID", (it) => h("code", shortId(it.ID)), "minor"],
    ["State", stateCell],
    ["Job", job, "minor inline"],
    ["Version", (it) => it.JobVersion, "minor"],
    ["Node", nodeLink, "minor"],
    ["Created", (it) => when(it.CreateTime), "figure"],
  ].filter(([label]) => label !== without);
  const isFiltered = Object.keys(query()).length > 0;
  const nothing = isFiltered
    ? empty("search", "No allocation matches", "Try another name, or fewer filters.")
    : empty("allocations", "No allocations", "They appear here once the scheduler places work.");
  return card(
    { title },
    (page.Total > 0 || isFiltered) &&
      toolbar(searchBox("Search by name or ID"), stateChoice(STATES, page.States), controls),
    page.Total > 0 ? table(columns, page.Rows, (it) => it.ID) : nothing,
    pager(page),
  );
}
