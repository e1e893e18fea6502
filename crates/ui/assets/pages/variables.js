// Variables, to read only. A value is on the page only once it has been asked for.

import { get, getPage, path } from "../core/api.js";
import { h } from "../core/dom.js";
import { query, to } from "../core/location.js";
import { chosenNamespace, namespaceSelect, searchBox, toolbar } from "../parts/controls.js";
import { card, empty, heading, when } from "../parts/layout.js";
import { PER_PAGE, subject, table, tokenPager } from "../parts/table.js";

export function variablesPage(visit) {
  function load() {
    const { search = visit.parameters.prefix, from } = query();
    const paging = { per_page: PER_PAGE, next_token: from };
    return getPage("vars", { namespace: chosenNamespace(), prefix: search, ...paging });
  }

  function view({ rows, next }) {
    const address = (it) => path`/ui/variables/var/${it.Path}@${it.Namespace}`;
    const columns = [
      ["Path", (it) => subject(address(it), it.Path)],
      ["Namespace", (it) => it.Namespace],
      ["Changed", (it) => when(it.ModifyTime), "figure"],
    ];
    const hint = ["Set one with ", h("code", "muster var put"), "."];
    return [
      heading("Variables"),
      card(
        {},
        toolbar(searchBox("Search by the start of a path"), namespaceSelect()),
        rows.length > 0
          ? table(columns, rows, address)
          : empty("variables", "No variables to show", hint),
        tokenPager(next),
      ),
    ];
  }

  return { title: "Variables", load, view };
}

export function variablePage(visit) {
  const { path: name, namespace = query().namespace ?? "default" } = visit.parameters;
  let isShown = false;

  function toggle() {
    isShown = !isShown;
    visit.redraw();
  }

  function view({ Items, ModifyTime }) {
    const columns = [
      ["Key", ([key]) => h("strong", key), "fixed"],
      ["Value", ([, value]) => h("code.value", isShown ? value : "••••••••"), "wide"],
    ];
    return [
      heading(name, {
        trail: [["Variables", to.page("variables")]],
        lead: [`In ${namespace}, changed `, when(ModifyTime)],
        actions: h("button.button", { onclick: toggle }, isShown ? "Hide values" : "Show values"),
      }),
      card({}, table(columns, Object.entries(Items))),
    ];
  }

  return { title: name, load: () => get(path`var/${name}`, { namespace }), view };
}
