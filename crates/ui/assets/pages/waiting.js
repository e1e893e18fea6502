// All work that waits, in its order, with the reason and the expected start.

import { get } from "../core/api.js";
import { number } from "../core/format.js";
import { query } from "../core/location.js";
import { needToReadJobs } from "../core/visit.js";
import { activeFilter, searchBox, toolbar } from "../parts/controls.js";
import { card, empty, heading, notice } from "../parts/layout.js";
import { pageOf, pager } from "../parts/table.js";
import { explainer, loadLine, MAX_LISTED, waitingLine } from "../parts/why.js";

/** Each row is a question to the scheduler. */
const PER_PAGE = 15;

export function waitingPage() {
  const explain = explainer();

  async function load() {
    needToReadJobs();
    const { queue, search = "" } = query();
    const line = await loadLine(await get("queues"), queue);
    const matches = (gang) =>
      `${gang.JobID} ${gang.Queue}`.toLowerCase().includes(search.toLowerCase());
    const page = pageOf(line.filter(matches), PER_PAGE);
    return { page, gangs: await explain(page.Rows), length: line.length };
  }

  function view({ page, gangs, length }) {
    const nothing =
      length > 0
        ? empty("search", "Nothing in line matches", "Try another job or queue.")
        : empty("check", "Nothing waits", "All work that was submitted has room.");
    return [
      heading("Waiting line", {
        lead: "In order within each queue. Estimates assume that all work runs to its time limit.",
      }),
      length >= MAX_LISTED &&
        notice(
          "warn",
          `Only the first ${number(MAX_LISTED)} are listed.`,
          "A queue's page leads to its own line.",
        ),
      card(
        {},
        toolbar(searchBox("Search by job or queue"), activeFilter("queue")),
        gangs.length > 0 ? waitingLine(gangs) : nothing,
        pager(page, PER_PAGE),
      ),
    ];
  }

  return { title: "Waiting line", load, view };
}
