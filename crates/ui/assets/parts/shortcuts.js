// What each key does, and the dialog that lists them.

import { h } from "../core/dom.js";
import { moveFocus } from "../core/keyboard.js";
import { navigate, to } from "../core/location.js";
import { switchTheme } from "../core/theme.js";
import { openDialog } from "./dialog.js";
import { MENU } from "./menu.js";

const find = (selector) => document.querySelector(`main ${selector}`);
const rows = () => document.querySelectorAll("main a.subject");

export const shortcuts = [
  ...MENU.flatMap((group) => group.entries).map(({ section, label, key }) => ({
    keys: `g ${key}`,
    label,
    run: () => navigate(to.page(section)),
  })),
  { keys: "/", label: "Search the list", run: () => find("[type=search]")?.focus() },
  { keys: "j", label: "Next row", run: () => moveFocus(rows(), 1) },
  { keys: "k", label: "Previous row", run: () => moveFocus(rows(), -1) },
  { keys: "]", label: "Next page", run: () => find("[rel=next]")?.click() },
  { keys: "[", label: "Previous page", run: () => find("[rel=prev]")?.click() },
  { keys: "n", label: "Run a job", run: () => navigate(to.page("jobs/run")) },
  { keys: "t", label: "Light or dark", run: switchTheme },
  { keys: "?", label: "These shortcuts", run: showShortcuts },
];

export function showShortcuts() {
  const row = ({ keys, label }) =>
    h(
      "li",
      h("span", label),
      keys.split(" ").map((key) => h("kbd", key)),
    );
  openDialog("Keyboard shortcuts", (close) => [
    h("ul.shortcuts", shortcuts.map(row)),
    h("footer", h("button.button", { onclick: close }, "Close")),
  ]);
}
