// @ts-check
// Asks who would start and who would be evicted with other nodes, other queues or one more job.

import { get, put } from "../core/api.js";
import { h } from "../core/dom.js";
import { capitalized } from "../core/format.js";
import { session } from "../core/session.js";
import { needToReadJobs } from "../core/visit.js";
import { forecastView } from "../parts/forecast.js";
import { card, empty, heading, notice } from "../parts/layout.js";

const HORIZONS = { 1: "1 hour", 6: "6 hours", 24: "24 hours", 72: "3 days", 720: "30 days" };

/** @typedef {Record<"added" | "removed" | "queues" | "job" | "hours", string>} Draft */

/** @param {string} text */
function items(text) {
  return text
    .split(",")
    .map((item) => item.trim())
    .filter(Boolean);
}

/** @param {string} text As in `gpu-1=4, gpu-2=1`. */
function addedNodes(text) {
  /** @type {Map<string, number>} */
  const counts = new Map();
  for (const item of items(text)) {
    const [, node, count] = /^(.+?)\s*=\s*(\d{1,9})$/.exec(item) ?? [];
    if (!node) throw new Error(`Write the nodes to add as NODE=COUNT, not as "${item}".`);
    counts.set(node, (counts.get(node) ?? 0) + Number(count));
  }
  return Object.fromEntries(counts);
}

/** @param {string} source In HCL or JSON. */
async function parseJob(source) {
  const open = session.namespaces("plan-job");
  const namespace = open.includes("default") ? "default" : open[0];
  const read = source.startsWith("{")
    ? JSON.parse(source)
    : await put("jobs/parse", { JobHCL: source }, { namespace });
  const job = read.Job ?? read;
  return { ...job, ID: job.ID || job.Name, Namespace: job.Namespace || namespace };
}

/** @param {Draft} draft */
async function ask({ added, removed, queues, job, hours }) {
  const body = {
    AddNodes: addedNodes(added),
    RemoveNodes: items(removed),
    Queues: queues.trim() ? { Source: queues } : null,
    Job: job.trim() ? await parseJob(job.trim()) : null,
    Horizon: Number(hours) * 3600e9,
  };
  /** @type {Api.Forecast} */
  const forecast = await put("what-if", body, { namespace: body.Job?.Namespace });
  return { forecast, hasChange: [added, removed, queues, job].some((text) => text.trim()) };
}

/** @param {Visit} visit */
export function whatIfPage(visit) {
  /** @type {Draft} */
  let draft = { added: "", removed: "", queues: "", job: "", hours: "24" };
  /** @type {(Awaited<ReturnType<typeof ask>> & { basis: Draft }) | null} */
  let answer = null;
  let problem = "";
  let isBusy = false;
  let showsAll = false;

  /** @param {Partial<Draft>} changes */
  function edit(changes) {
    draft = { ...draft, ...changes };
    visit.redraw();
  }

  /** @param {() => Promise<void>} work */
  async function attempt(work) {
    if (isBusy) return;
    [isBusy, problem] = [true, ""];
    visit.redraw();
    await work().catch((error) => {
      [answer, problem] = [null, error.message];
    });
    isBusy = false;
    visit.redraw();
  }

  /** @param {SubmitEvent} event */
  async function onsubmit(event) {
    event.preventDefault();
    const basis = draft;
    await attempt(async () => {
      answer = { ...(await ask(basis)), basis };
    });
    document.querySelector(".outcome")?.scrollIntoView({ block: "nearest" });
  }

  const copyQueues = () =>
    attempt(async () => {
      const { Source } = await get("queues/config");
      if (!Source) throw new Error("No queue file has been applied yet.");
      edit({ queues: Source });
    });

  /** @type {(tag: string, name: keyof Draft, attributes: object, options?: View) => View} */
  const control = (tag, name, attributes, options) => {
    const oninput = (/** @type {FieldEvent} */ { target }) => edit({ [name]: target.value });
    return h(
      tag,
      { name, value: draft[name], spellcheck: "false", oninput, ...attributes },
      options,
    );
  };

  function form() {
    const horizons = Object.entries(HORIZONS).map(([value, label]) =>
      h("option", { value }, label),
    );
    /** @type {(label: string, name: keyof Draft, placeholder: string) => View} */
    const line = (label, name, placeholder) =>
      h("label.field", label, control("input", name, { placeholder }));
    /** @type {(label: string, name: keyof Draft, placeholder: string, aside?: View) => View} */
    const file = (label, name, placeholder, aside) =>
      h(
        "div.field",
        h("span.cluster", label, aside),
        control("textarea", name, { placeholder, rows: 6, "aria-label": label }),
      );
    const copy = h("button.link", { type: "button", onclick: copyQueues }, "Copy the one in force");
    return h(
      "form.card",
      { onsubmit, "aria-label": "The change" },
      h("header", h("h2", "The change")),
      h(
        "div.fields",
        session.readsNodes && [
          line("Add nodes like these", "added", "gpu-1=4, cpu-7=10"),
          line("Remove nodes", "removed", "old-1, old-2"),
        ],
        session.rights?.Operator && file("Another queue file", "queues", "queues.yaml", copy),
        session.may("plan-job") && file("One more job", "job", "A job file, in HCL or JSON"),
      ),
      h(
        "footer",
        h("label.cluster", "Look ahead", control("select", "hours", {}, horizons)),
        h(
          "button.button.primary",
          { "aria-disabled": isBusy },
          isBusy ? "Working…" : "Work it out",
        ),
      ),
    );
  }

  function outcome() {
    const title = "Forecast";
    if (problem) return card({ title }, notice("bad", "That did not work.", capitalized(problem)));
    if (!answer) {
      const text = "With no change, it says who starts when as things are.";
      return card({ title }, empty("what-if", "No forecast yet", text));
    }
    const { forecast, hasChange, basis } = answer;
    const onchange = (/** @type {FieldEvent} */ { target }) => {
      showsAll = target.checked;
      visit.redraw();
    };
    const box = h("input", { type: "checkbox", checked: showsAll, onchange });
    return card(
      { title, aside: hasChange && h("label.check", box, "Also the jobs that it leaves alone") },
      basis !== draft && notice("warn", "The change has been edited since this was worked out."),
      forecastView(forecast, { hasChange, showsAll }),
    );
  }

  return {
    title: "What-if",
    load: async () => needToReadJobs(),
    view: () => [
      heading("What-if", {
        lead: "The scheduler tries a change on a copy of the cluster. It assumes that nothing else is submitted, and that each run ends at its time limit.",
      }),
      form(),
      h("div.outcome", { "aria-live": "polite" }, outcome()),
    ],
  };
}
