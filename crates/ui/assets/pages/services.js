// @ts-check
// The service registry: all services, and the instances of one with their checks.

import { get, path } from "../core/api.js";
import { h } from "../core/dom.js";
import { count, number, shortId } from "../core/format.js";
import { query, to } from "../core/location.js";
import { needToReadJobs } from "../core/visit.js";
import { nodeLink } from "../parts/allocation-table.js";
import {
  chosenNamespace,
  namespaceSelect,
  searchBox,
  stateChoice,
  toolbar,
} from "../parts/controls.js";
import { card, empty, heading, note, separated } from "../parts/layout.js";
import { checkResults, instanceList, serviceTable } from "../parts/services.js";
import { status } from "../parts/status.js";
import { chosenPage, PER_PAGE, pageOf, pager, subject } from "../parts/table.js";

const STATES = ["unhealthy", "degraded", "healthy"];
/** Each needs a question to its node. */
const INSTANCES_PER_PAGE = 20;

export function servicesPage() {
  function load() {
    needToReadJobs();
    const { search, state } = query();
    const paging = { page: chosenPage(), per_page: PER_PAGE };
    return get("overview/services", { namespace: chosenNamespace(), search, state, ...paging });
  }

  /** @param {Api.Page<Api.Service>} page */
  function view(page) {
    const isFiltered = Object.keys(query()).length > 0;
    const hint = ["A job's ", h("code", "service"), " blocks appear here while it runs."];
    const nothing = isFiltered
      ? empty("search", "No service matches", "Try another name, or fewer filters.")
      : empty("services", "No services", hint);
    return [
      heading("Services", { lead: "An instance is healthy while all of its checks pass." }),
      card(
        {},
        (page.Total > 0 || isFiltered) &&
          toolbar(searchBox("Search by name"), stateChoice(STATES, page.States), namespaceSelect()),
        page.Total > 0 ? serviceTable(page.Rows) : nothing,
        pager(page),
      ),
    ];
  }

  return { title: "Services", load, view };
}

/** @param {Visit} visit */
export function servicePage(visit) {
  const { name, namespace = "default" } = visit.parameters;
  const results = checkResults(visit);

  async function load() {
    /** @type {Api.Instance[]} */
    const all = await get(path`service/${name}`, { namespace });
    all.sort((a, b) => Number(a.Healthy) - Number(b.Healthy));
    /** @type {Api.Slice<Api.Instance>} */
    const page = pageOf(all, INSTANCES_PER_PAGE);
    results.want(page.Rows.map((instance) => instance.AllocID));
    return { page, healthy: all.filter((instance) => instance.Healthy).length };
  }

  /** @param {Api.Instance} instance */
  const origin = (instance) => [
    subject(to.allocation(instance.AllocID), shortId(instance.AllocID)),
    note(
      separated([
        h("a", { href: to.job(instance.JobID, namespace) }, instance.JobID),
        nodeLink(instance),
      ]),
    ),
  ];

  /** @param {Awaited<ReturnType<typeof load>>} data */
  function view({ page, healthy }) {
    const state = healthy === 0 ? "unhealthy" : healthy < page.Total ? "degraded" : "healthy";
    const hasInstances = page.Total > 0;
    return [
      heading(name, {
        trail: [["Services", to.page("services")]],
        badge: hasInstances && status(state),
        lead: separated([
          hasInstances && `${number(healthy)} of ${count(page.Total, "instance")} healthy`,
          namespace !== "default" && namespace,
        ]),
      }),
      card(
        { title: "Instances" },
        hasInstances
          ? instanceList(page.Rows, results, origin)
          : empty("services", "No instances", "No allocation offers this service now."),
        pager(page, INSTANCES_PER_PAGE),
      ),
    ];
  }

  return { title: name, load, view };
}
