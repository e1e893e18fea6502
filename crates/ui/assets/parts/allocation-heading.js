// @ts-check
// What the pages of one allocation have at their top.

import { h } from "../core/dom.js";
import { to } from "../core/location.js";
import { session } from "../core/session.js";
import { heading } from "./layout.js";
import { status, tag } from "./status.js";

/**
 * @param {Api.Allocation} allocation
 * @param {"" | "fs" | "terminal"} current
 * @param {View} [actions]
 */
export function allocationHeading(allocation, current, actions) {
  const { ID, Name, JobID, Namespace, ClientStatus, DeploymentStatus: health } = allocation;
  /** @type {(tab: string, label: string) => View} */
  const link = (tab, label) =>
    h(
      "a",
      { href: to.allocation(ID, tab), "aria-current": tab === current ? "page" : null },
      label,
    );
  const others = [
    session.may("read-fs", Namespace) && link("fs", "Files"),
    session.may("alloc-exec", Namespace) && link("terminal", "Terminal"),
  ];
  return [
    heading(Name, {
      trail: [
        ["Jobs", to.page("jobs")],
        [JobID, to.job(JobID, Namespace)],
      ],
      badge: [
        status(ClientStatus),
        health?.Canary && tag("canary", "busy"),
        health?.Healthy === false && tag("unhealthy", "bad"),
      ],
      lead: ClientStatus === "pending" && allocation.ClientDescription,
      actions,
    }),
    others.some(Boolean) &&
      h("nav.tabs", { "aria-label": "Parts of the allocation" }, link("", "Overview"), others),
  ];
}
