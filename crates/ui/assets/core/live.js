// Live updates.
//
// A browser opens only six connections to a host, for all of its tabs together. So a tab keeps one
// blocking query open, and at most one stream; a hidden tab keeps neither.

import { get } from "./api.js";
import { session } from "./session.js";

/** What is not in the servers' log, such as pods and the time, is at most this old. */
const LONGEST_WAIT = "4s";
const SHORTEST_PAUSE_MS = 750;
const LONGEST_PAUSE_MS = 10_000;
/** A page that is slow to load rests for this many times as long, so as not to burden the leader. */
const REST = 4;
const RETRY_MS = 2000;

function sleep(milliseconds) {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}

async function visible() {
  while (document.hidden) {
    await new Promise((resolve) => addEventListener("visibilitychange", resolve, { once: true }));
  }
}

export async function followChanges(refresh) {
  let index = 0;
  let took = 0;
  for (;;) {
    await sleep(Math.min(Math.max(took * REST, SHORTEST_PAUSE_MS), LONGEST_PAUSE_MS));
    await visible();
    if (session.isShutOut) continue;
    try {
      index = (await get("overview/changes", { index, wait: LONGEST_WAIT })).Index;
    } catch {
      // The refresh runs into the same trouble, and shows it.
      await sleep(SHORTEST_PAUSE_MS);
    }
    const began = performance.now();
    await refresh().catch(console.error);
    took = performance.now() - began;
  }
}

/**
 * Keeps `read(signal)` going while the tab is visible, until it returns `true` or `stop` aborts.
 * `report` hears of each failure.
 */
export async function keepStreaming(stop, read, report) {
  for (await visible(); !stop.aborted; await visible()) {
    const attempt = new AbortController();
    const signal = AbortSignal.any([stop, attempt.signal]);
    addEventListener("visibilitychange", () => attempt.abort(), { signal });
    try {
      if (await read(signal)) return;
    } catch (error) {
      if (signal.aborted) continue;
      report(error);
    } finally {
      attempt.abort();
    }
    await sleep(RETRY_MS);
  }
}

/** Calls `action` soon, and once however often it is asked for meanwhile. */
export function coalesced(action, milliseconds = 100) {
  let timer = null;
  return () => {
    if (timer !== null) return;
    timer = setTimeout(() => {
      timer = null;
      action();
    }, milliseconds);
  };
}

/** Remembers each answer for a while, for what is costly to ask and slow to change. */
export function memory(milliseconds) {
  const known = new Map();
  return (key, ask) => {
    const now = performance.now();
    for (const [other, { until }] of known) if (until < now) known.delete(other);
    if (!known.has(key)) {
      const answer = ask();
      known.set(key, { until: now + milliseconds, answer });
      answer.catch(() => known.delete(key));
    }
    return known.get(key).answer;
  };
}
