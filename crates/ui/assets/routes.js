// Which page an address under /ui/ opens. Nomad's addresses work too, as its command line prints them.

import { session } from "./core/session.js";
import { allocationPage } from "./pages/allocation.js";
import { allocationsPage } from "./pages/allocations.js";
import { evaluationsPage } from "./pages/evaluations.js";
import { eventsPage } from "./pages/events.js";
import { filesPage } from "./pages/files.js";
import { historyPage } from "./pages/history.js";
import { batchSystemsPage } from "./pages/hpc.js";
import { jobPage } from "./pages/job.js";
import { jobsPage } from "./pages/jobs.js";
import { applicationPage, applicationsPage } from "./pages/kubernetes.js";
import { missingPage } from "./pages/missing.js";
import { nodePage } from "./pages/node.js";
import { nodesPage } from "./pages/nodes.js";
import { overviewPage } from "./pages/overview.js";
import { queuesPage } from "./pages/queues.js";
import { rolloutsPage } from "./pages/rollouts.js";
import { serversPage } from "./pages/servers.js";
import { servicePage, servicesPage } from "./pages/services.js";
import { signInPage } from "./pages/sign-in.js";
import { submitPage } from "./pages/submit.js";
import { terminalPage } from "./pages/terminal.js";
import { usagePage } from "./pages/usage.js";
import { variablePage, variablesPage } from "./pages/variables.js";
import { volumePage, volumesPage } from "./pages/volumes.js";
import { waitingPage } from "./pages/waiting.js";
import { whatIfPage } from "./pages/what-if.js";

/** A pattern, whose groups are the page's parameters; the page; and its entry in the menu. */
const ROUTES = [
  [/^$/, overviewPage, ""],
  [/^queues(?:\/(?<name>.+))?$/, queuesPage, "queues"],
  [/^waiting$/, waitingPage, "waiting"],
  [/^what-if$/, whatIfPage, "what-if"],
  [/^jobs$/, jobsPage, "jobs"],
  [/^jobs\/run$/, submitPage, "jobs"],
  [/^jobs\/(?<id>.+)@(?<namespace>[^@/]+)(?:\/(?<tab>[^/]+))?$/, jobPage, "jobs"],
  [/^jobs\/(?<id>.+?)(?:\/(?<tab>deployments))?$/, jobPage, "jobs"],
  [/^(?:rollouts|deployments)$/, rolloutsPage, "rollouts"],
  [/^allocations$/, allocationsPage, "allocations"],
  [/^allocations\/(?<id>[^/]+)\/fs$/, filesPage, "allocations"],
  [/^allocations\/(?<id>[^/]+)\/terminal$/, terminalPage, "allocations"],
  [/^allocations\/(?<id>[^/]+)(?:\/(?<task>[^/]+).*)?$/, allocationPage, "allocations"],
  [/^services$/, servicesPage, "services"],
  [/^services\/(?<name>.+?)(?:@(?<namespace>[^@/]+))?$/, servicePage, "services"],
  [/^history$/, historyPage, "history"],
  [/^usage$/, usagePage, "usage"],
  [/^(?:volumes|storage)$/, volumesPage, "volumes"],
  [/^volumes\/(?<kind>host|csi)\/(?<id>.+)@(?<namespace>[^@/]+)$/, volumePage, "volumes"],
  [/^evaluations$/, evaluationsPage, "events"],
  [/^events$/, eventsPage, "events"],
  [/^(?:nodes|clients|topology)$/, nodesPage, "nodes"],
  [/^(?:nodes|clients)\/(?<id>[^/]+)/, nodePage, "nodes"],
  [/^kubernetes$/, applicationsPage, "kubernetes"],
  [/^kubernetes\/(?<id>.+)$/, applicationPage, "kubernetes"],
  [/^hpc$/, batchSystemsPage, "hpc"],
  [/^servers/, serversPage, "servers"],
  [/^variables\/var\/(?<path>.+?)(?:@(?<namespace>[^@/]+))?$/, variablePage, "variables"],
  [/^variables(?:\/path\/(?<prefix>.+))?$/, variablesPage, "variables"],
  [/^(?:sign-in|settings\/tokens)$/, signInPage, null],
];

function decode(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    // A percent sign that escapes nothing.
    return text;
  }
}

export function routeTo(pathname) {
  if (session.isShutOut) return { open: signInPage, section: null, parameters: {} };
  const path = pathname.replace(/^\/ui\/?|\/$/g, "");
  for (const [pattern, open, section] of ROUTES) {
    const match = pattern.exec(path);
    if (!match) continue;
    const given = Object.entries(match.groups ?? {}).filter(([, text]) => text !== undefined);
    const parameters = Object.fromEntries(given.map(([name, text]) => [name, decode(text)]));
    return { open, section, parameters };
  }
  return { open: missingPage, section: null, parameters: {} };
}
