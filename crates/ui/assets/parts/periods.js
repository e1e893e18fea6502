// @ts-check
// The stretch of the past that a page looks at, and its division into the columns of a plot.

import { query } from "../core/location.js";
import { choice } from "./controls.js";

export const HOUR_MS = 3_600_000;
export const DAY_MS = 24 * HOUR_MS;

/** @type {Record<string, number>} */
const LENGTHS = { "1h": HOUR_MS, "24h": DAY_MS, "7d": 7 * DAY_MS, "30d": 30 * DAY_MS };

/** @param {string[]} offered They include the default, `24h`. */
export function chosenPeriod(offered) {
  const name = offered.find((each) => each === query().period) ?? "24h";
  const options = offered.map((each) => [each, each]);
  return { name, length: LENGTHS[name], control: choice("period", name, options) };
}

/**
 * The bounds of periods of one length that cover the time between two others. They fall on the
 * local clock's round times, as far as whole hours of UTC allow: the server adds up by those.
 * @param {number} from
 * @param {number} to
 * @param {number} step
 */
export function boundsOf(from, to, step) {
  const shift = Math.round(new Date(to).getTimezoneOffset() / 60) * HOUR_MS;
  const first = Math.floor((from - shift) / step) * step + shift;
  const periods = Math.floor((to - first) / step) + 1;
  return Array.from({ length: periods + 1 }, (_, position) => first + position * step);
}

/**
 * What a plot needs to name its columns, and to label its axis.
 * @param {number[]} bounds
 */
export function timeLabels(bounds) {
  const [first, last] = [bounds[0], bounds[bounds.length - 1]];
  /** @type {Intl.DateTimeFormatOptions} */
  const day = { month: "short", day: "numeric" };
  /** @type {Intl.DateTimeFormatOptions} */
  const time = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
  if (bounds[1] - first < 60_000) time.second = "2-digit";
  const whole = new Intl.DateTimeFormat([], { ...day, ...time });
  const brief = new Intl.DateTimeFormat([], last - first > 3 * DAY_MS ? day : time);
  return {
    periods: bounds.slice(1).map((end, position) => whole.formatRange(bounds[position], end)),
    across: [0, 0.25, 0.5, 0.75, 1].map((part) => brief.format(first + (last - first) * part)),
  };
}
