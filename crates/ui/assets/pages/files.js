// @ts-check
// The files of an allocation: a directory's entries, or one part of a file.

import { get, path, queryString, request } from "../core/api.js";
import { h } from "../core/dom.js";
import { amount, shortId } from "../core/format.js";
import { query, to } from "../core/location.js";
import { session } from "../core/session.js";
import { need } from "../core/visit.js";
import { allocationHeading } from "../parts/allocation-heading.js";
import { choice, searchBox, toolbar } from "../parts/controls.js";
import {
  fileContent,
  hexDump,
  MAX_CHARACTER_BYTES,
  textOf,
  visibleName,
} from "../parts/file-content.js";
import { icon } from "../parts/icons.js";
import { card, empty, note, notice, separated, when } from "../parts/layout.js";
import { chosenPage, pageOf, pager, subject, table } from "../parts/table.js";

const PART_BYTES = 64 * 1024;
/** The browser holds a download in full before it saves it. */
const MAX_DOWNLOAD_BYTES = 2 ** 30;
/** The browser needs a download's address only until it has begun to save it. */
const DOWNLOAD_ADDRESS_MS = 60_000;

/**
 * @typedef {object} Found What is at a path: one of `entries`, `part` and `problem`.
 * @property {string[]} names The path's.
 * @property {Api.File[]} [entries]
 * @property {{ file: Api.File, page: number, bytes: Uint8Array }} [part]
 * @property {string} [problem]
 */

/** @param {Visit} visit */
export function filesPage(visit) {
  const { id } = visit.parameters;
  let isDownloading = false;
  /** @type {{ path: string, message: string } | null} */
  let failedDownload = null;

  /** @param {string[]} names */
  const addressOf = (names) => to.allocation(id, "fs") + queryString({ path: names.join("/") });

  /**
   * @param {string[]} names
   * @returns {Promise<Found>}
   */
  async function find(names) {
    const asked = { path: `/${names.join("/")}` };
    /** @type {Api.File} */
    const file = await get(path`client/fs/stat/${id}`, asked);
    if (file.IsDir) return { names, entries: await get(path`client/fs/ls/${id}`, asked) };
    const page = Math.min(chosenPage(), Math.ceil(file.Size / PART_BYTES) || 1);
    const range = { offset: (page - 1) * PART_BYTES, limit: PART_BYTES + MAX_CHARACTER_BYTES - 1 };
    const response = await request(path`client/fs/readat/${id}`, { query: { ...asked, ...range } });
    return { names, part: { file, page, bytes: new Uint8Array(await response.arrayBuffer()) } };
  }

  async function load() {
    /** @type {Api.Allocation} */
    const allocation = await get(path`allocation/${id}`);
    const { Namespace } = allocation;
    need(session.may("read-fs", Namespace), `read-fs in namespace ${Namespace}`);
    const names = (query().path ?? "").split("/").filter(Boolean);
    // The way back up stays on the page, whatever is wrong with this path.
    const found = await find(names).catch((error) => ({ names, problem: error.message }));
    return { allocation, found };
  }

  /** @param {string[]} names */
  async function download(names) {
    const asked = { path: names.join("/") };
    [isDownloading, failedDownload] = [true, null];
    visit.redraw();
    try {
      const options = { query: asked, signal: visit.signal };
      const content = await (await request(path`client/fs/cat/${id}`, options)).blob();
      // With the file's own type, its address could be opened as a page of the console.
      const href = URL.createObjectURL(content.slice(0, content.size, "application/octet-stream"));
      const name = visibleName(names[names.length - 1]);
      Object.assign(document.createElement("a"), { href, download: name }).click();
      setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_ADDRESS_MS);
    } catch (error) {
      failedDownload = { ...asked, message: /** @type {Error} */ (error).message };
    }
    isDownloading = false;
    visit.redraw();
  }

  /** @param {string[]} names */
  function trail(names) {
    const steps = names.map((name, depth) => [
      icon("chevron"),
      h("a", { href: addressOf(names.slice(0, depth + 1)) }, visibleName(name)),
    ]);
    const root = h("a", { href: addressOf([]) }, shortId(id));
    return h("nav.trail.directories", { "aria-label": "Directories" }, root, steps);
  }

  /**
   * @param {string[]} names
   * @param {Api.File[]} entries
   */
  function directoryView(names, entries) {
    const text = (query().search ?? "").toLowerCase();
    const matches = entries.filter((entry) => entry.Name.toLowerCase().includes(text));
    const page = pageOf(matches.sort((a, b) => Number(b.IsDir) - Number(a.IsDir)));
    /** @param {Api.File} entry */
    const name = ({ Name, IsDir, FileMode }) =>
      h(
        "span.entry",
        icon(IsDir ? "folder" : "file"),
        subject(addressOf([...names, Name]), visibleName(Name)),
        FileMode.startsWith("L") && note("link"),
      );
    /** @type {Column<Api.File>[]} */
    const columns = [
      ["Name", name, "wide"],
      ["Mode", (entry) => h("code", entry.FileMode), "minor"],
      ["Size", (entry) => !entry.IsDir && amount("memory", entry.Size), "figure"],
      ["Changed", (entry) => when(entry.ModTime), "figure"],
    ];
    const nothing = text ? empty("search", "No name matches") : empty("folder", "Nothing is here");
    return [
      toolbar(trail(names), searchBox("Search by name")),
      page.Total > 0 ? table(columns, page.Rows, (entry) => entry.Name) : nothing,
      pager(page),
    ];
  }

  /**
   * @param {string[]} names
   * @param {NonNullable<Found["part"]>} part
   */
  function fileView(names, { file, page, bytes }) {
    const shownAs = query().as ?? (bytes.includes(0) ? "hex" : "text");
    const perLine = innerWidth < 700 ? 8 : 16;
    const text =
      shownAs === "hex"
        ? hexDump(bytes.subarray(0, PART_BYTES), (page - 1) * PART_BYTES, perLine)
        : textOf(bytes, PART_BYTES);
    const isTooLarge = file.Size > MAX_DOWNLOAD_BYTES;
    const button = h(
      "button.button",
      { disabled: isTooLarge || isDownloading, onclick: () => download(names) },
      isDownloading ? "Downloading…" : "Download",
    );
    const about = [
      amount("memory", file.Size),
      ["changed ", when(file.ModTime)],
      isTooLarge && ["too large to download here: use ", h("code", "muster alloc fs")],
    ];
    return [
      toolbar(
        trail(names),
        note(separated(about)),
        choice("as", shownAs, Object.entries({ text: "Text", hex: "Hex" })),
        button,
      ),
      failedDownload?.path === names.join("/") &&
        notice("bad", "The download failed.", failedDownload.message),
      bytes.length > 0
        ? fileContent(text, { key: `${page} ${shownAs} ${names}`, wraps: shownAs !== "hex" })
        : empty("file", "The file is empty"),
      pager({ Page: page, Total: file.Size }, PART_BYTES),
    ];
  }

  /** @param {Found} found */
  function problemView({ names, problem = "" }) {
    const text = names.some((name) => name.includes("\ufffd"))
      ? "Its name is not UTF-8, so only a terminal reaches it."
      : visibleName(problem);
    return [toolbar(trail(names)), empty("warning", "This cannot be shown", text)];
  }

  /** @param {{ allocation: Api.Allocation, found: Found }} data */
  function view({ allocation, found }) {
    const { names, entries, part } = found;
    return [
      allocationHeading(allocation, "fs"),
      card(
        { key: `files ${names}` },
        entries ? directoryView(names, entries) : part ? fileView(names, part) : problemView(found),
      ),
    ];
  }

  return { title: `Files of ${shortId(id)}`, load, view };
}
