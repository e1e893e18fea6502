import { get } from "../core/api.js";
import { h } from "../core/dom.js";
import { session } from "../core/session.js";
import { need } from "../core/visit.js";
import { failureTolerance, loadServerHealth } from "../parts/failure-tolerance.js";
import { card, heading, notice } from "../parts/layout.js";
import { status, tag } from "../parts/status.js";
import { table } from "../parts/table.js";

export function serversPage() {
  function load() {
    need(session.readsNodes, "node:read");
    return Promise.all([get("agent/members"), get("status/leader"), loadServerHealth()]);
  }

  function view([{ Members }, leader, health]) {
    const address = ({ Addr, Tags }) => {
      const host = Tags.rpc_addr ?? Addr;
      return `${host.includes(":") ? `[${host}]` : host}:${Tags.port}`;
    };
    const name = (it) =>
      h("span.cluster", h("strong", it.Name), address(it) === leader && tag("leader", "busy"));
    // A server's health may name it without its region.
    const healthOf = ({ Name, Tags }) =>
      health?.Servers.find(
        (server) =>
          server.ID === Tags.id || [server.Name, `${server.Name}.${Tags.region}`].includes(Name),
      );
    const condition = (member) => {
      const server = healthOf(member);
      return server && status(server.Healthy ? "healthy" : "unhealthy");
    };
    const columns = [
      ["Server", name],
      ["State", (it) => status(it.Status)],
      health && ["Health", condition],
      health && ["Last contact", (member) => healthOf(member)?.LastContact, "minor"],
      ["Address", (it) => h("code", address(it)), "minor"],
      ["Datacenter", (it) => it.Tags.dc, "minor"],
      ["Version", (it) => it.Tags.build, "minor"],
    ];
    return [
      heading("Servers", { lead: "They keep the cluster's state, and the leader schedules." }),
      !leader &&
        notice(
          "bad",
          "There is no leader.",
          "Nothing is scheduled until a majority of the servers is back.",
        ),
      health && failureTolerance(health),
      card(
        {},
        table(columns, Members, (it) => it.Name),
      ),
    ];
  }

  return { title: "Servers", load, view };
}
