// @ts-check
// How many more servers the cluster can lose.

import { get } from "../core/api.js";
import { count } from "../core/format.js";
import { session } from "../core/session.js";
import { notice } from "./layout.js";

/** @returns {Promise<Api.ServerHealth | null>} `null` if it may not be read, or is not known. */
export async function loadServerHealth() {
  if (!session.rights?.Operator) return null;
  return get("operator/autopilot/health").catch((error) => {
    // An unhealthy cluster answers 429, with the same body. So does an overloaded server, with text.
    const isReport = error.status === 429 && error.message.startsWith("{");
    return isReport ? JSON.parse(error.message) : null;
  });
}

/** @param {Api.ServerHealth} health */
export function failureTolerance({ Healthy, FailureTolerance, Servers }) {
  const ailing = Servers.filter((server) => !server.Healthy).map((server) => server.Name);
  const title =
    FailureTolerance > 0
      ? `The cluster can lose ${count(FailureTolerance, "server")} and go on.`
      : "The cluster cannot lose a server and go on.";
  const advice = FailureTolerance === 0 && "It takes three servers to outlast the loss of one.";
  return notice(
    FailureTolerance > 0 && Healthy ? "good" : FailureTolerance > 0 || Healthy ? "warn" : "bad",
    title,
    ailing.length > 0 ? `Not healthy: ${ailing.join(", ")}` : Servers.length < 3 && advice,
  );
}
