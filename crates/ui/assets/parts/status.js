// The words for states, and the colour of each.

import { h } from "../core/dom.js";
import { capitalized, number } from "../core/format.js";

const TONES = {
  good: "running ready alive healthy bound leader passing",
  done: "succeeded successful complete completed",
  busy: "launching starting placed admitted stopping draining canary submitting pulling accepted reserved",
  warn: "waiting pending queued blocked paused held ineligible unknown disconnected orphaned degraded maintenance",
  bad: "failed failing lost down unhealthy rejected unavailable quarantined",
};
const TONE_OF = new Map(
  Object.entries(TONES).flatMap(([tone, words]) => words.split(" ").map((word) => [word, tone])),
);

export function toneOf(word) {
  return TONE_OF.get(word.toLowerCase()) ?? "idle";
}

export function status(word, tone = toneOf(word)) {
  return h("span.status", { class: tone }, capitalized(word));
}

export function tag(text, tone) {
  return h("span.tag", { class: tone }, text);
}

/** `3 running · 1 down`, each with its colour. `order` names the states that count. */
export function tally(counts, order = Object.keys(counts)) {
  const part = (word) =>
    h("span", { class: toneOf(word) }, `${number(counts[word])} ${word.toLowerCase()}`);
  return h("span.tally", order.filter((word) => counts[word] > 0).map(part));
}
