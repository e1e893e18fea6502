// The applications that muster schedules on Kubernetes, and the pods of one.

import { get, path } from "../core/api.js";
import { h } from "../core/dom.js";
import { amounts, count, number } from "../core/format.js";
import { query, to } from "../core/location.js";
import { needToReadJobs } from "../core/visit.js";
import { parts } from "../parts/bars.js";
import { countStates, searchBox, stateChoice, toolbar } from "../parts/controls.js";
import { card, empty, facts, heading, note, when } from "../parts/layout.js";
import { status, tag } from "../parts/status.js";
import { pageOf, pager, subject, table } from "../parts/table.js";
import { whyCard } from "../parts/why.js";

function queueLink({ Queue }) {
  return Queue && h("a.quiet", { href: to.queue(Queue) }, Queue);
}

function podsBar({ Running, Waiting }) {
  const text = Running + Waiting > 0 && `${number(Running)}/${number(Running + Waiting)}`;
  return h(
    "span.load.copies",
    parts({ Running, Waiting }, ["Running", "Waiting"]),
    h("span", text),
  );
}

export function applicationsPage() {
  function load() {
    needToReadJobs();
    return get("apps");
  }

  function view(all) {
    const { search = "", state } = query();
    const text = search.toLowerCase();
    const found = all.filter((it) => `${it.ID} ${it.Namespace}`.toLowerCase().includes(text));
    const chosen = found.filter((it) => !state || it.State === state);
    const page = pageOf(chosen.toSorted((a, b) => b.CreateTime - a.CreateTime));
    const address = (it) => to.application(it.ID, it.Pool);
    const columns = [
      ["Application", (it) => [subject(address(it), it.ID), note(`${it.Namespace} · ${it.User}`)]],
      ["State", (it) => status(it.State)],
      ["Pods", podsBar, "minor"],
      ["Uses", (it) => amounts(it.Used), "minor"],
      ["Queue", queueLink, "minor"],
      ["Pool", (it) => it.Pool, "minor"],
      ["Created", (it) => when(it.CreateTime), "figure"],
    ];
    const hint = ["They are the pods that name muster as their ", h("code", "schedulerName"), "."];
    const nothing =
      all.length > 0
        ? empty("search", "No application matches", "Try another name, or all states.")
        : empty("kubernetes", "No applications", hint);
    return [
      heading("Kubernetes", { lead: "Applications, which share their queues with jobs." }),
      card(
        {},
        all.length > 0 &&
          toolbar(searchBox("Search by name or namespace"), stateChoice([], countStates(found))),
        page.Total > 0 ? table(columns, page.Rows, address) : nothing,
        pager(page),
      ),
    ];
  }

  return { title: "Kubernetes", load, view };
}

export function applicationPage(visit) {
  const { id } = visit.parameters;

  function view({ App, Tasks, Why }) {
    const page = pageOf(Tasks);
    const name = (it) => [
      h("span.cluster", h("strong", it.Name), it.Placeholder && tag("placeholder")),
      it.Reason && note(it.Reason),
    ];
    const columns = [
      ["Pod", name],
      ["State", (it) => status(it.State)],
      ["Node", (it) => it.Node, "minor fixed"],
      ["Asks for", (it) => amounts(it.Request), "minor fixed"],
      Tasks.some((it) => it.Gang) && ["Gang", (it) => it.Gang, "minor"],
      ["Created", (it) => when(it.CreateTime), "figure"],
    ];
    return [
      heading(id, { trail: [["Kubernetes", to.page("kubernetes")]], badge: status(App.State) }),
      whyCard(Why),
      card(
        { key: "facts" },
        facts([
          ["Namespace", App.Namespace],
          ["Queue", queueLink(App)],
          ["Pool", App.Pool],
          ["User", App.User],
          ["Uses", App.Running > 0 && `${amounts(App.Used)} in ${count(App.Running, "pod")}`],
          ["Waits for", App.Waiting > 0 && `${amounts(App.Asks)} in ${count(App.Waiting, "pod")}`],
          ["Created", when(App.CreateTime)],
        ]),
        Tasks.length > 0 && table(columns, page.Rows, (it) => `${it.Namespace}/${it.Name}`),
        pager(page),
      ),
    ];
  }

  return { title: id, load: () => get(path`app/${id}`, { pool: query().pool }), view };
}
