// A task's output, as it is written.

import { path, readText, request } from "../core/api.js";
import { h } from "../core/dom.js";
import { coalesced, keepStreaming } from "../core/live.js";

const TAIL_BYTES = 100_000;
/** Earlier output is dropped. */
const MAX_CHARACTERS = 400_000;
/** Output is kept in pieces of about this size, so that new lines leave a selection alone. */
const PIECE = 4000;
/** Colours and cursor movements. */
// biome-ignore lint/suspicious/noControlCharactersInRegex: that is what it looks for
const ESCAPES = /\x1b\[[0-?]*[ -/]*[@-~]/g;

export function logViewer(visit) {
  let current = null;
  let pieces = [];
  let made = 0;
  let state = "";
  let isAtEnd = true;
  let hasEnded = false;

  const show = coalesced(() => {
    visit.redraw();
    const element = document.querySelector("pre.log");
    if (element && isAtEnd) element.scrollTop = element.scrollHeight;
  });

  function append(text) {
    const last = pieces.at(-1);
    if (last && (last.text.length < PIECE || !last.text.endsWith("\n"))) {
      last.text = (last.text + text).slice(-MAX_CHARACTERS);
    } else {
      pieces.push({ key: made++, text: text.slice(-MAX_CHARACTERS) });
    }
    let length = pieces.reduce((total, piece) => total + piece.text.length, 0);
    while (length > MAX_CHARACTERS) length -= pieces.shift().text.length;
    show();
  }

  function report(text) {
    state = text;
    show();
  }

  /** Follows a stream, unless that is the one which is being followed. A restart is a new one. */
  function follow(allocation, { Name: task, State, Restarts }, type) {
    const key = JSON.stringify([task, type, Restarts]);
    hasEnded = State === "dead";
    if (current?.key === key) return;
    current?.stop.abort();
    current = { key, stop: new AbortController() };
    [pieces, isAtEnd, state] = [[], true, "Connecting…"];
    const query = { task, type, follow: true, plain: true, origin: "end", offset: TAIL_BYTES };
    const read = async (signal) => {
      const response = await request(path`client/fs/logs/${allocation}`, { query, signal });
      pieces = [];
      report("Following");
      await readText(response, append);
      report(hasEnded ? "The task has ended" : "Connecting…");
      return hasEnded;
    };
    const stop = AbortSignal.any([visit.signal, current.stop.signal]);
    keepStreaming(stop, read, (error) => report(`No logs for now: ${error.message}`));
  }

  function view() {
    const onscroll = ({ target }) => {
      isAtEnd = target.scrollHeight - target.scrollTop - target.clientHeight < 24;
    };
    const text = pieces.map(({ key, text }) => h("span", { key }, text.replace(ESCAPES, "")));
    return [
      h("pre.log", { tabindex: 0, "aria-label": "Output", onscroll }, text),
      h("p.log-state", { class: state === "Following" && "following" }, state),
    ];
  }

  return { follow, view };
}
