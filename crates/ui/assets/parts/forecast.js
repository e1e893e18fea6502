// @ts-check
// The answer to a what-if: for each job, when its copies start as things are, and with the change.

import { h } from "../core/dom.js";
import { count, duration, number } from "../core/format.js";
import { width } from "./bars.js";
import { empty, note, notice, separated } from "./layout.js";
import { legend } from "./plot.js";
import { tag } from "./status.js";
import { pageOf, pager, table } from "./table.js";

/** Starts that are closer together than this count as the same. In nanoseconds. */
const MOMENT = 1e9;

/**
 * @param {Api.Prospect} prospect
 * @returns {[words: string, tone: string] | null} `null` if the change makes no difference.
 */
function verdict({ AsIs: before, WithChange: after }) {
  /** @param {"FirstStart" | "LastStart"} field */
  const delay = (field) => Math.trunc(((after[field] ?? 0) - (before[field] ?? 0)) / MOMENT);
  if (after.Evicted > before.Evicted) return ["evicted", "bad"];
  if (after.Evicted < before.Evicted) return ["fewer evicted", "good"];
  if (after.Started > before.Started) return [before.Started ? "more start" : "starts", "good"];
  if (after.Started < before.Started) return ["fewer start", "warn"];
  if (after.Waiting !== before.Waiting) return ["waits", "warn"];
  const later = delay("FirstStart") || delay("LastStart");
  return later > 0 ? ["later", "warn"] : later < 0 ? ["sooner", "good"] : null;
}

/**
 * @param {Api.Fate} fate
 * @param {number} from When the forecast begins.
 */
function inWords({ Started, FirstStart, LastStart, Evicted, FirstEviction, Waiting }, from) {
  /** @param {number | null} time */
  const at = (time) =>
    time === null || time - from < MOMENT ? "now" : `in ${duration((time - from) / 1e6)}`;
  const last = at(LastStart) !== at(FirstStart) ? `, the last ${at(LastStart)}` : "";
  const pieces = [
    Started > 0 &&
      `${number(Started)} ${Started === 1 ? "starts" : "start"} ${at(FirstStart)}${last}`,
    Evicted > 0 && `${number(Evicted)} evicted ${at(FirstEviction)}`,
    Waiting > 0 && `${number(Waiting)} still waiting`,
  ];
  return pieces.some(Boolean) ? separated(pieces) : h("span.none", "Nothing happens");
}

/**
 * @param {Api.Fate} fate
 * @param {Api.Forecast} forecast
 */
function timeline({ FirstStart, LastStart, FirstEviction, Waiting }, { From, Until }) {
  /** @param {number} time */
  const at = (time) => Math.max(time - From, 0) / (Until - From || 1);
  /** @type {(kind: string, from: number, to: number) => View} */
  const band = (kind, from, to) =>
    h("i", { class: kind, style: { left: width(at(from)), width: width(at(to) - at(from)) } });
  const waitsUntil = Waiting > 0 ? Until : LastStart;
  return h(
    "span.timeline",
    { "aria-hidden": true },
    waitsUntil !== null && band("demand", FirstEviction ?? From, waitsUntil),
    FirstStart !== null && band("good", FirstStart, LastStart ?? FirstStart),
    FirstEviction !== null && band("bad", FirstEviction, FirstEviction),
  );
}

/**
 * @param {Api.Forecast} forecast
 * @param {{ hasChange: boolean, showsAll: boolean }} options
 */
export function forecastView(forecast, { hasChange, showsAll }) {
  const { From, Until, CutShort, Warnings, Work } = forecast;
  const shown = hasChange && !showsAll ? Work.filter(verdict) : Work;
  /** @param {Api.Prospect} prospect */
  const name = (prospect) => {
    const change = verdict(prospect);
    const title = prospect.Name ? h("strong", prospect.Name) : h("span.none", "Someone else's job");
    const namespace = prospect.Namespace !== "default" && prospect.Namespace;
    return [
      h("span.cluster", title, change && tag(...change)),
      note(separated([prospect.Queue, namespace])),
    ];
  };
  /** @param {Api.Fate} fate */
  const cell = (fate) => [inWords(fate, From), timeline(fate, forecast)];
  /** @type {Column<Api.Prospect>[]} */
  const columns = [
    ["Job", name],
    ["As things are", ({ AsIs }) => cell(AsIs), "fate"],
    hasChange && ["With the change", ({ WithChange }) => cell(WithChange), "fate"],
  ];
  const [page, span] = [pageOf(shown), duration((Until - From) / 1e6)];
  const nothing = hasChange
    ? empty("check", "It makes no difference", `Nothing would go otherwise within ${span}.`)
    : empty("check", "Nothing waits", `Nothing would start or be evicted within ${span}.`);
  const affected = count(Work.filter(verdict).length, "job");
  return [
    CutShort && notice("warn", `It looks only ${span} ahead.`, "Going further took too long."),
    (Warnings ?? []).map((text) => notice("warn", "Warning", text)),
    page.Total === 0
      ? nothing
      : [
          h(
            "p.summary",
            hasChange && `It makes a difference to ${affected}. `,
            `Each bar spans the next ${span}.`,
          ),
          table(columns, page.Rows),
          pager(page),
          legend([
            { label: "Waits", kind: "demand" },
            { label: "Starts", kind: "good" },
            { label: "First eviction", kind: "bad" },
          ]),
        ],
  ];
}
