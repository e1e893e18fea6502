// Starts the console, and keeps the page that is open up to date.

import { render } from "./core/dom.js";
import { listenToKeys } from "./core/keyboard.js";
import { followChanges } from "./core/live.js";
import { onNavigation } from "./core/location.js";
import { session } from "./core/session.js";
import { applyTheme } from "./core/theme.js";
import { Visit } from "./core/visit.js";
import { shell } from "./parts/shell.js";
import { shortcuts } from "./parts/shortcuts.js";
import { routeTo } from "./routes.js";

let visit = null;

function draw() {
  document.title = `${visit.title} · muster`;
  render(document.getElementById("console"), shell(visit));
}

/** Opens the page for the address, unless it is open already. Says whether it did. */
function arrive() {
  const route = routeTo(location.pathname);
  if (visit?.isAt(route)) return false;
  const isFirst = visit === null;
  visit?.leave();
  visit = new Visit(route, draw);
  draw();
  // On a narrow screen the menu scrolls sideways.
  const entry = document.querySelector(".sidebar [aria-current]");
  if (entry) entry.parentNode.scrollLeft = entry.offsetLeft - (innerWidth - entry.offsetWidth) / 2;
  if (!isFirst) {
    scrollTo(0, 0);
    document.querySelector("main").focus({ preventScroll: true });
  }
  document.querySelector("[name=token]")?.focus();
  return true;
}

async function refresh() {
  await session.renew();
  arrive();
  await visit.refresh();
}

applyTheme();
listenToKeys(shortcuts);
onNavigation(() => {
  if (!arrive()) draw();
  visit.refresh();
});
await refresh();
followChanges(refresh);
