import { get } from "../core/api.js";
import { h } from "../core/dom.js";
import { session } from "../core/session.js";
import { need } from "../core/visit.js";
import { card, heading, notice } from "../parts/layout.js";
import { status, tag } from "../parts/status.js";
import { table } from "../parts/table.js";

export function serversPage() {
  function load() {
    need(session.readsNodes, "node:read");
    return Promise.all([get("agent/members"), get("status/leader")]);
  }

  function view([{ Members }, leader]) {
    const address = ({ Addr, Tags }) => {
      const host = Tags.rpc_addr ?? Addr;
      return `${host.includes(":") ? `[${host}]` : host}:${Tags.port}`;
    };
    const name = (it) =>
      h("span.cluster", h("strong", it.Name), address(it) === leader && tag("leader", "busy"));
    const columns = [
      ["Server", name],
      ["State", (it) => status(it.Status)],
      ["Address", (it) => h("code", address(it))],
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
      card(
        {},
        table(columns, Members, (it) => it.Name),
      ),
    ];
  }

  return { title: "Servers", load, view };
}
