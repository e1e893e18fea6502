// @ts-check
// An array as a map of its elements. In a large one a square stands for many, and opens to show them.

import { get } from "../core/api.js";
import { h } from "../core/dom.js";
import { capitalized, count, number, sum } from "../core/format.js";
import { moveFocus } from "../core/keyboard.js";
import { query, to, withQuery } from "../core/location.js";
import { card, note } from "./layout.js";
import { legend } from "./plot.js";
import { table } from "./table.js";

const STATES = ["succeeded", "failed", "cancelled", "running", "waiting"];
/** The server draws up to this many elements one by one. */
const MAX_CELLS = 1000;
/** The least weight of a state in a square, so that one failure in 10,000 can be seen. */
const LEAST_SHARE = 0.4;

/**
 * @param {Api.Job} job
 * @returns {Promise<Api.Elements>}
 */
export function loadElements({ ID, Namespace }) {
  const [, from, to] = /^(\d{1,9})-(\d{1,9})$/.exec(query().elements ?? "") ?? [];
  const window = Number(from) < Number(to) ? { from, to } : {};
  return get("overview/elements", { job: ID, namespace: Namespace, ...window });
}

/** @param {Record<string, number>} states */
function bands(states) {
  const total = sum(Object.values(states));
  return STATES.filter((state) => states[state] > 0).map((state) => {
    const share = Math.max(states[state] / total, LEAST_SHARE);
    return h("i", { key: state, class: state, style: { flex: share * 100 } });
  });
}

/**
 * @param {Api.Elements} map
 * @param {Api.Elements["Cells"][number]} cell
 * @param {number} position Of the cell in the map.
 */
function square({ From, Step }, { First, Last, States, Cause, Allocation }, position) {
  const present = STATES.filter((state) => States[state] > 0);
  const size = Math.max(Step, MAX_CELLS);
  const start = Math.floor((From + position * Step) / size) * size;
  const [href, title] =
    Step === 1
      ? [Allocation && to.allocation(Allocation), `${First}: ${Cause ?? present[0]}`]
      : [
          withQuery({ elements: `${start}-${start + size}` }),
          `${First}–${Last}: ${present.map((state) => `${number(States[state])} ${state}`).join(", ")}`,
        ];
  // One stop for the whole map; the arrow keys go on from there.
  const tabindex = position === 0 ? 0 : -1;
  return h("a", { href, title, role: href ? null : "img", tabindex }, bands(States));
}

/** @param {KeyboardEvent & { currentTarget: HTMLElement }} event */
function moveOnMap(event) {
  const squares = [...event.currentTarget.querySelectorAll("a")];
  const across = squares.filter((square) => square.offsetTop === squares[0].offsetTop).length;
  const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -across, ArrowDown: across }[event.key];
  if (!step) return;
  event.preventDefault();
  moveFocus(squares, step);
}

/** @param {Api.Elements["Causes"]} causes */
function causeTable(causes) {
  /** @type {Column<Api.Elements["Causes"][number]>[]} */
  const columns = [
    ["Did not succeed", ({ Cause }) => capitalized(Cause)],
    ["Count", ({ Count }) => number(Count), "figure"],
    [
      "Indexes",
      ({ Indexes, Count, Named }) => h("code.value", Indexes, Count > Named && ",…"),
      "minor",
    ],
    ["", ({ Example }) => Example && h("a", { href: to.allocation(Example) }, "Example"), "figure"],
  ];
  return table(columns, causes, ({ Cause }) => Cause);
}

/** @param {Api.Elements} map */
export function arrayCard(map) {
  const { Total, States, Causes, From, To, Step, Cells } = map;
  const isPart = To - From < Total;
  const shown = isPart && Cells.length > 0 && `Indexes ${Cells[0].First}–${Cells.at(-1)?.Last}. `;
  const aside = h(
    "div.cluster",
    note(shown, Step > 1 && `A square is ${number(Step)} elements; open it to see them.`),
    isPart && h("a.button", { href: withQuery({ elements: null }) }, "Show all"),
  );
  const present = STATES.filter((state) => States[state] > 0);
  return card(
    { key: "elements", title: count(Total, "element"), aside },
    h(
      "div.elements",
      h(
        "div.squares",
        { class: Cells.length <= 200 && "few", onkeydown: moveOnMap },
        Cells.map((cell, position) => square(map, cell, position)),
      ),
      legend(
        present.map((state) => ({
          label: capitalized(state),
          kind: state,
          figure: number(States[state]),
        })),
      ),
    ),
    Causes.length > 0 && causeTable(Causes),
  );
}
