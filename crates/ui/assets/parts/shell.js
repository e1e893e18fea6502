// What surrounds every page: the menu, who is signed in, and a page's loading and failure.

import { h } from "../core/dom.js";
import { capitalized } from "../core/format.js";
import { to } from "../core/location.js";
import { session } from "../core/session.js";
import { switchTheme } from "../core/theme.js";
import { icon } from "./icons.js";
import { empty, notice } from "./layout.js";
import { MENU } from "./menu.js";
import { showShortcuts } from "./shortcuts.js";

const FAILURES = {
  0: ["warning", "The agent cannot be reached"],
  403: ["variables", "You may not see this"],
  404: ["search", "Not found"],
  503: ["servers", "The cluster cannot answer just now"],
};

export function shell(visit) {
  const isLive = !session.trouble;
  const skip = (event) => {
    event.preventDefault();
    document.querySelector("main").focus();
  };
  const isLoading = visit.data === undefined && !visit.error;
  const main = h("main", { id: "page", tabindex: -1, "aria-busy": isLoading }, content(visit));
  if (session.isShutOut) return main;
  return [
    h("a.skip", { href: "#page", onclick: skip }, "Skip to the page"),
    h(
      "header.sidebar",
      h(
        "a.brand",
        { href: to.page("") },
        h("img", { src: "/ui/assets/icon.svg", alt: "" }),
        "muster",
      ),
      h("span.pulse", { class: !isLive && "lost", role: "status" }, isLive ? "Live" : "Offline"),
      menu(visit.route.section),
      h(
        "div.account",
        account(),
        tool("keyboard", "Keyboard shortcuts", showShortcuts),
        tool("theme", "Switch between light and dark", switchTheme),
        session.rights?.User && tool("leave", "Sign out", () => session.signOut()),
      ),
    ),
    main,
  ];
}

function menu(current) {
  const entry = ({ section, label }) =>
    h(
      "a",
      { href: to.page(section), "aria-current": section === current ? "page" : null },
      icon(section || "overview"),
      label,
    );
  return h(
    "nav",
    { "aria-label": "Pages" },
    MENU.map(({ heading, entries }) => [heading && h("p", heading), entries.map(entry)]),
  );
}

function account() {
  const { ACL, User } = session.rights ?? {};
  if (User) return h("a.user", { href: to.page("sign-in"), title: `Signed in as ${User}` }, User);
  return ACL ? h("a.user", { href: to.page("sign-in") }, "Sign in") : h("span.user");
}

function tool(name, label, onclick) {
  return h("button.tool", { class: name, title: label, "aria-label": label, onclick }, icon(name));
}

function content({ page, data, error }) {
  if (data !== undefined) {
    const stale = error && notice("bad", "This page is out of date. Trying again.", error.message);
    return [stale, h("div.page", page.view(data))];
  }
  if (!error) return h("div.skeleton", { "aria-label": "Loading" }, h("i"), h("i"), h("i"));
  const [symbol, title] = FAILURES[error.status] ?? ["warning", "That did not work"];
  const way =
    error.status === 403
      ? h("a.button", { href: to.page("sign-in") }, "Sign in with another token")
      : error.status === 404 && h("a.button", { href: to.page("") }, "Go to the overview");
  return h("div.failure", { role: "alert" }, empty(symbol, title, capitalized(error.message), way));
}
