// Filters and choices. Each lives in a parameter of the address.

import { h } from "../core/dom.js";
import { capitalized, number } from "../core/format.js";
import { navigate, query, withQuery } from "../core/location.js";
import { session } from "../core/session.js";
import { icon } from "./icons.js";

const TYPING_MS = 200;
let typing;

export function searchBox(placeholder) {
  const oninput = ({ target }) => {
    const search = () => navigate(withQuery({ search: target.value.trim() }), { replace: true });
    clearTimeout(typing);
    typing = setTimeout(() => target.isConnected && search(), TYPING_MS);
  };
  const value = query().search ?? "";
  return h(
    "label.search",
    icon("search"),
    h("input", { type: "search", placeholder, "aria-label": placeholder, value, oninput }),
    h("kbd", "/"),
  );
}

/** `options` holds pairs of a value and its label. */
export function choice(name, current, options) {
  const option = ([value, label]) =>
    h(
      "a",
      { key: value, href: withQuery({ [name]: value }), "aria-current": value === current },
      label,
    );
  return h("div.choice", { key: name, role: "group", "aria-label": name }, options.map(option));
}

/** A choice among the states that have rows, in the given order. */
export function stateChoice(order, counts) {
  const current = query().state ?? "";
  const states = [...new Set([...order, ...Object.keys(counts)])];
  const shown = states.filter((state) => counts[state] > 0 || state === current);
  const label = (state) => [capitalized(state), h("small", number(counts[state] ?? 0))];
  return choice("state", current, [["", "All"], ...shown.map((state) => [state, label(state)])]);
}

export function select(name, current, options) {
  const onchange = ({ target }) => navigate(withQuery({ [name]: target.value }));
  return h(
    "select",
    { key: name, "aria-label": capitalized(name), value: current, onchange },
    options.map(([value, label]) => h("option", { key: value, value }, label)),
  );
}

export function chosenNamespace() {
  return query().namespace ?? "*";
}

/** Nothing, where there is only one. */
export function namespaceSelect() {
  const names = Object.keys(session.rights?.Namespaces ?? {});
  const options = [["*", "All namespaces"], ...names.map((name) => [name, name])];
  return names.length > 1 && select("namespace", chosenNamespace(), options);
}

/** Shows a filter that another page has set, and lifts it. */
export function activeFilter(name) {
  const value = query()[name];
  const attributes = { href: withQuery({ [name]: null }), title: "Remove this filter" };
  return value && h("a.button.filter", attributes, `${capitalized(name)}: ${value}`, h("b", "×"));
}

export function toolbar(...controls) {
  return h("div.toolbar", controls);
}

/** For `stateChoice`, of a list that is here in full. */
export function countStates(rows) {
  const groups = [...Map.groupBy(rows, (row) => row.State)];
  return Object.fromEntries(groups.map(([state, members]) => [state, members.length]));
}
