import { h } from "../core/dom.js";
import { to } from "../core/location.js";
import { empty } from "../parts/layout.js";

export function missingPage() {
  const home = h("a.button", { href: to.page("") }, "Go to the overview");
  const text = "The console has nothing at this address.";
  return {
    title: "No such page",
    view: () => h("div.failure", empty("search", "No such page", text, home)),
  };
}
