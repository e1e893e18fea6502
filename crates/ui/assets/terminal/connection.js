// @ts-check
// The WebSocket of `alloc exec`, between a display and a command inside a task.

/** @import { Display } from "./display.js" */
import { path, queryString, request, storedToken } from "../core/api.js";
import { session } from "../core/session.js";

/** An empty frame this often keeps proxies from closing a quiet connection. */
const KEEP_ALIVE_MS = 10_000;
/** A node takes frames of up to 1 MiB, so a long paste goes in pieces. */
const CHUNK_BYTES = 16_384;

/** @param {Uint8Array} bytes */
function toBase64(bytes) {
  return btoa(String.fromCharCode(...bytes));
}

/** @param {string} text */
function fromBase64(text) {
  const binary = atob(text);
  return new Uint8Array(binary.length).map((_, position) => binary.charCodeAt(position));
}

/** A WebSocket takes no header but these, and a token must not be in an address. */
function subprotocols() {
  const token = session.rights?.ACL && storedToken();
  if (!token) return [];
  const encoded = btoa(token).replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "");
  return ["muster.exec", `muster.token.${encoded}`];
}

/**
 * A browser hides why a handshake was refused. A plain request to the same address is told.
 * @param {string} route
 * @param {object} query
 */
async function refusal(route, query) {
  const general = "The connection could not be made. A proxy in between has to pass WebSockets on.";
  return request(route, { query }).then(
    () => general,
    (error) => (error.message.includes("takes a WebSocket") ? general : error.message),
  );
}

/**
 * Runs a command until it ends or `signal` aborts.
 * @param {Display} display
 * @param {{ allocation: string, task: string, command: string[] }} target
 * @param {{ signal: AbortSignal, onOpen: () => void }} options
 * @returns {Promise<string>} How it ended, as a sentence.
 */
export function runCommand(display, { allocation, task, command }, { signal, onOpen }) {
  const route = path`client/allocation/${allocation}/exec`;
  const query = { task, tty: true, command: JSON.stringify(command) };
  const address = `${location.origin.replace("http", "ws")}/v1/${route}${queryString(query)}`;
  const socket = new WebSocket(address, subprotocols());
  /** @param {object} frame */
  const send = (frame) => {
    if (socket.readyState === WebSocket.OPEN) socket.send(JSON.stringify(frame));
  };
  const keepAlive = setInterval(() => send({}), KEEP_ALIVE_MS);
  let hasOpened = false;
  let ending = "";

  display.onResize = () => send({ tty_size: display.size });
  display.onInput = (text) => {
    const bytes = new TextEncoder().encode(text);
    for (let start = 0; start < bytes.length; start += CHUNK_BYTES) {
      send({ stdin: { data: toBase64(bytes.subarray(start, start + CHUNK_BYTES)) } });
    }
  };
  socket.onopen = () => {
    hasOpened = true;
    display.onResize();
    onOpen();
  };
  socket.onmessage = ({ data }) => {
    /** @type {Api.ExecFrame} */
    const frame = JSON.parse(data);
    const output = (frame.stdout ?? frame.stderr)?.data;
    if (output) display.write(fromBase64(output));
    if (frame.exited) ending = `The command ended with status ${frame.result?.exit_code ?? 0}.`;
  };
  return new Promise((resolve) => {
    signal.addEventListener("abort", () => {
      socket.close(1000);
      resolve("Disconnected.");
    });
    socket.onclose = ({ reason }) => {
      clearInterval(keepAlive);
      if (!hasOpened && !signal.aborted) resolve(refusal(route, query));
      else resolve(ending || reason || "The connection was lost.");
    };
  });
}
