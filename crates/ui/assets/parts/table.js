// Tables, and going through their pages.

import { h } from "../core/dom.js";
import { number } from "../core/format.js";
import { navigate, query, withQuery } from "../core/location.js";

export const PER_PAGE = 50;

/**
 * A column is a heading, what gives a row's cell, and classes: `figure` for numbers, `minor` to be
 * left out on a narrow screen, `wide` to take the spare room.
 * @template Row
 * @param {Column<Row>[]} columns
 * @param {Row[]} rows
 * @param {(row: Row) => string} [keyOf]
 */
export function table(columns, rows, keyOf) {
  const shown = columns.filter(Boolean);
  const headings = shown.map(([label, , kind]) => h("th", { class: kind, scope: "col" }, label));
  const cells = (row) => shown.map(([, cell, kind]) => h("td", { class: kind }, [cell(row)]));
  const lines = rows.map((row) => h("tr", { key: keyOf?.(row) }, cells(row)));
  return h("div.table", h("table", h("thead", h("tr", headings)), h("tbody", lines)));
}

/** The link that a row is about. `j` and `k` go from one to the next. */
export function subject(href, ...content) {
  return h("a.subject", { href }, content);
}

/** A page of a list that is here in full, in the shape of the server's pages. */
export function pageOf(all, perPage = PER_PAGE) {
  const Page = Math.min(chosenPage(), Math.max(Math.ceil(all.length / perPage), 1));
  return { Page, Total: all.length, Rows: all.slice((Page - 1) * perPage, Page * perPage) };
}

export function chosenPage() {
  return Math.min(Math.max(Number.parseInt(query().page, 10) || 1, 1), Number.MAX_SAFE_INTEGER);
}

function step(label, rel, href) {
  // It stays in place at either end, so that the focus does too.
  return h("a.button", { key: rel, rel, href, tabindex: 0, "aria-disabled": !href }, label);
}

export function pager({ Page, Total }, perPage = PER_PAGE) {
  const last = Math.ceil(Total / perPage);
  if (last <= 1) return null;
  const at = (page) => page !== Page && page >= 1 && page <= last && withQuery({ page });
  const onchange = ({ target }) => {
    navigate(withQuery({ page: target.value }));
    target.blur();
  };
  const [first, end] = [(Page - 1) * perPage + 1, Math.min(Page * perPage, Total)];
  return h(
    "nav.pager",
    { "aria-label": "Pages of the list" },
    h("span.range", `${number(first)}–${number(end)} of ${number(Total)}`),
    step("First", "first", at(1)),
    step("Previous", "prev", at(Page - 1)),
    h(
      "label",
      h("input", { inputmode: "numeric", "aria-label": "Page", value: String(Page), onchange }),
      `of ${number(last)}`,
    ),
    step("Next", "next", at(Page + 1)),
    step("Last", "last", at(last)),
  );
}

/** For the lists that are paged by a token, which the address holds as `from`. */
export function tokenPager(next) {
  const { from } = query();
  if (!from && !next) return null;
  return h(
    "nav.pager",
    { "aria-label": "Pages of the list" },
    step("First", "first", from && withQuery({})),
    step("Next", "next", next && withQuery({ from: next })),
  );
}
