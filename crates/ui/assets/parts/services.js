// @ts-check
// Services with their health, and the results of their checks.

/** @import { Answer } from "../core/background.js" */
import { get, path } from "../core/api.js";
import { Background } from "../core/background.js";
import { h } from "../core/dom.js";
import { capitalized, number } from "../core/format.js";
import { to } from "../core/location.js";
import { parts } from "./bars.js";
import { card, note, separated, when } from "./layout.js";
import { status, tag } from "./status.js";
import { subject, table } from "./table.js";

const CHECKS_MS = 2000;
const CHECK_WORDS = { success: "passing", failure: "failing", pending: "pending" };

/**
 * Only an allocation's node has the results of its checks.
 * @param {Visit} visit
 * @returns {Background<Api.Check[]>} By the allocation's id.
 */
export function checkResults(visit) {
  /** @param {string} id */
  const ask = async (id) => Object.values(await get(path`allocation/${id}/checks`));
  return new Background(visit, ask, () => CHECKS_MS);
}

/** @param {string[]} names */
export function tags(names) {
  return h(
    "span.cluster.tags",
    names.map((name) => tag(name)),
  );
}

/**
 * @param {Api.Service[]} services
 * @param {{ ofOneJob?: boolean }} [options]
 */
export function serviceTable(services, { ofOneJob } = {}) {
  /** @param {Api.Service} service */
  const health = ({ Healthy, Instances }) =>
    h(
      "span.load.copies",
      parts({ healthy: Healthy, unhealthy: Instances - Healthy }, ["healthy", "unhealthy"]),
      h("span", `${number(Healthy)}/${number(Instances)}`),
    );
  /** @param {Api.Service} service */
  const jobs = ({ Jobs, Namespace }) =>
    separated(
      Jobs.map((id) => h("a.quiet", { href: to.job(id, Namespace) }, id)),
      ", ",
    );
  /** @param {Api.Service} service */
  const name = ({ Name, Namespace }) => [
    subject(to.service(Name, Namespace), Name),
    !ofOneJob && Namespace !== "default" && note(Namespace),
  ];
  /** @type {Column<Api.Service>[]} */
  const columns = [
    ["Service", name, "inline"],
    ["State", (service) => status(service.State)],
    ["Healthy", health],
    !ofOneJob && ["Job", jobs, "minor"],
    ["Tags", (service) => tags(service.Tags), "minor"],
  ];
  return table(columns, services, (service) => to.service(service.Name, service.Namespace));
}

/** @param {Api.Check} check */
function checkLine({ ID, Check, Status, StatusCode, Output, Timestamp }) {
  const about = [StatusCode && `HTTP ${StatusCode}`, Timestamp > 0 && when(Timestamp * 1e9)];
  return h(
    "li",
    { key: ID },
    h("span.cluster", status(CHECK_WORDS[Status]), h("b", Check), note(separated(about))),
    Status !== "success" && Output && h("pre", Output),
  );
}

/**
 * @param {Api.Instance} instance
 * @param {Answer<Api.Check[]>} results Of its allocation.
 */
function checkList({ ServiceName }, { value, error }) {
  if (!value) return note(error ? `No results: ${error.message}` : "Asking its node…");
  const checks = value.filter((check) => check.Service === ServiceName);
  checks.sort((a, b) => a.Check.localeCompare(b.Check));
  return checks.length > 0 ? h("ul.checks", checks.map(checkLine)) : note("It has no checks.");
}

/**
 * @param {Api.Instance[]} instances
 * @param {Background<Api.Check[]>} results
 * @param {(instance: Api.Instance) => View} name What sets one apart from the others.
 */
export function instanceList(instances, results, name) {
  /** @param {Api.Instance} instance */
  const item = (instance) => {
    const { ID, Address, Port, Healthy, AllocID } = instance;
    const host = Address.includes(":") ? `[${Address}]` : Address;
    return h(
      "li",
      { key: ID },
      h("div", name(instance), h("code", Port ? `${host}:${Port}` : host), tags(instance.Tags)),
      h("div", status(Healthy ? "healthy" : "unhealthy")),
      h("div", checkList(instance, results.get(AllocID))),
    );
  };
  return h("ul.instances", instances.map(item));
}

/**
 * The services of one allocation.
 * @param {Api.Instance[]} instances
 * @param {Background<Api.Check[]>} results
 * @param {string} id The allocation's.
 */
export function allocationServices(instances, results, id) {
  /** @param {Api.Instance} instance */
  const name = ({ ServiceName, Namespace }) =>
    subject(to.service(ServiceName, Namespace), ServiceName);
  // A service that could not be registered has only a failing check to show for it.
  const unregistered = (results.get(id).value ?? []).filter((check) => !check.Service);
  return (
    instances.length + unregistered.length > 0 &&
    card(
      { title: "Services" },
      unregistered.map((check) => h("p.summary", capitalized(check.Output))),
      instanceList(instances, results, name),
    )
  );
}
