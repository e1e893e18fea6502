// Running a job: its file, then the plan of what would happen, then the job exactly as planned.

import { get, path, put, unlessMissing } from "../core/api.js";
import { h } from "../core/dom.js";
import { capitalized, count, number } from "../core/format.js";
import { navigate, query, to } from "../core/location.js";
import { session } from "../core/session.js";
import { need } from "../core/visit.js";
import { toast } from "../parts/dialog.js";
import { jobDiff } from "../parts/diff.js";
import { placementFailures } from "../parts/evaluation.js";
import { card, empty, heading, notice, when } from "../parts/layout.js";
import { tag } from "../parts/status.js";
import { table } from "../parts/table.js";

/** The server takes no larger request. */
const MAX_FILE_BYTES = 16 * 2 ** 20;
const EXAMPLE = `job "hello" {
  type = "batch"

  group "greeters" {
    count = 2

    task "greet" {
      driver = "raw_exec"

      config {
        command = "/bin/sh"
        args    = ["-c", "echo Hello from $NOMAD_ALLOC_NAME"]
      }

      resources {
        cpu    = 50
        memory = 16
      }
    }
  }
}
`;
/** A field of the plan's updates, its words and its tone. */
const TREATMENTS = [
  ["Place", "to create", "good"],
  ["Canary", "as canaries", "busy"],
  ["DestructiveUpdate", "to replace", "warn"],
  ["InPlaceUpdate", "to update in place", "busy"],
  ["Migrate", "to migrate", "warn"],
  ["Stop", "to stop", "bad"],
  ["Ignore", "left for now", "idle"],
];

/** A `-var` flag as a line of a variables file. Lists and maps are written as they were given. */
function assignment([name, value]) {
  const quoted = JSON.stringify(value).replace(/([$%])\{/g, "$1$1{");
  return `${name} = ${/^\s*[[{]/.test(value) ? value : quoted}`;
}

/** Several files and flags, once joined, may set a name twice or mix JSON with HCL. */
async function areReadable({ source, variables }, namespace) {
  if (!variables) return true;
  try {
    await put("jobs/parse", { JobHCL: source, Variables: variables }, { namespace });
    return true;
  } catch (failure) {
    return !failure.message.includes("variables.hcl:");
  }
}

/** The file that a job was last submitted from, or else the job as JSON. */
async function sourceOf(id, namespace) {
  const job = await get(path`job/${id}`, { namespace });
  const asked = { namespace, version: job.Version };
  const kept = await get(path`job/${id}/submission`, asked).catch(unlessMissing);
  if (kept?.Source) {
    const lines = [kept.Variables, ...Object.entries(kept.VariableFlags ?? {}).map(assignment)];
    const written = { source: kept.Source, variables: lines.filter(Boolean).join("\n") };
    if (await areReadable(written, namespace)) return written;
  }
  const source = JSON.stringify({ ...job, Stop: false }, (_, value) => value ?? undefined, 2);
  return { source, variables: "" };
}

async function makePlan({ source, variables, namespace }) {
  const isJson = source.trimStart().startsWith("{");
  const read = isJson
    ? JSON.parse(source.trimStart())
    : await put("jobs/parse", { JobHCL: source, Variables: variables }, { namespace });
  const job = read.Job ?? read;
  job.Namespace ||= namespace;
  job.ID ||= job.Name;
  if (!job.ID) throw new Error("The job has no ID.");
  const scope = { namespace: job.Namespace };
  const plan = await put(path`job/${job.ID}/plan`, { Job: job, Diff: true }, scope);
  const submission = { Source: source, Variables: variables, Format: isJson ? "json" : "hcl2" };
  return { job, plan, submission };
}

export function submitPage(visit) {
  const asked = query();
  const open = session.namespaces("plan-job");
  const namespace = asked.namespace ?? (open.includes("default") ? "default" : open[0]);
  let draft = { source: "", variables: "", namespace };
  let isLoaded = !asked.job;
  let isBusy = false;
  let planned = null;
  let error = null;

  async function load() {
    need(session.may("plan-job"), "submit-job in some namespace");
    if (isLoaded) return;
    const found = await sourceOf(asked.job, namespace);
    if (!isLoaded) draft = { ...draft, ...found };
    isLoaded = true;
  }

  /** A plan holds only for the text that it was made from. */
  function edit(changes) {
    [draft, planned, error] = [{ ...draft, ...changes }, null, null];
    visit.redraw();
  }

  async function attempt(work) {
    if (isBusy) return;
    [isBusy, error] = [true, null];
    visit.redraw();
    try {
      await work();
    } catch (failure) {
      [planned, error] = [null, failure];
    }
    isBusy = false;
    visit.redraw();
    document.querySelector(".outcome")?.scrollIntoView({ block: "nearest" });
  }

  const plan = () =>
    attempt(async () => {
      const basis = draft;
      const made = await makePlan(basis);
      if (draft === basis) planned = made;
    });

  const run = () =>
    attempt(async () => {
      const { job, plan, submission } = planned;
      // The server refuses it if someone else has changed the job since the plan.
      const unchanged = { EnforceIndex: true, JobModifyIndex: plan.JobModifyIndex };
      const body = { Job: job, Submission: submission, ...unchanged };
      await put("jobs", body, { namespace: job.Namespace });
      toast(`Submitted ${job.ID}`);
      navigate(to.job(job.ID, job.Namespace));
    });

  const openFile = ({ target }) =>
    attempt(async () => {
      const [file] = target.files;
      target.value = "";
      if (file.size > MAX_FILE_BYTES) throw new Error(`${file.name} is larger than 16 MiB.`);
      edit({ source: await file.text() });
    });

  function editor() {
    const field = (name, attributes) =>
      h("textarea", {
        name,
        value: draft[name],
        spellcheck: "false",
        oninput: ({ target }) => edit({ [name]: target.value }),
        onkeydown: (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && plan(),
        ...attributes,
      });
    const onchange = ({ target }) => edit({ namespace: target.value });
    const aside = h(
      "div.actions",
      !draft.source &&
        h("button.button", { onclick: () => edit({ source: EXAMPLE }) }, "Use an example"),
      h("label.button", "Open a file", h("input.hidden", { type: "file", onchange: openFile })),
    );
    return card(
      { title: "Job file", aside },
      field("source", {
        "aria-label": "Job file",
        placeholder: "Paste a job file, in HCL or JSON",
        class: "editor",
      }),
      h(
        "details.variables",
        { open: Boolean(draft.variables) || null },
        h("summary", "Values of variables"),
        field("variables", {
          "aria-label": "Values of variables",
          placeholder: 'name = "value"',
          rows: 3,
        }),
      ),
      h(
        "footer",
        open.length > 1 &&
          h(
            "label.cluster",
            "Namespace, unless the file names one",
            h(
              "select",
              { value: draft.namespace, onchange },
              open.map((it) => h("option", { value: it }, it)),
            ),
          ),
        h(
          "button.button",
          { class: !planned && "primary", disabled: !draft.source.trim(), onclick: plan },
          "Plan",
        ),
      ),
    );
  }

  function outcome() {
    if (error)
      return card(
        { title: "Plan" },
        notice("bad", "Nothing has changed.", capitalized(error.message)),
      );
    if (!planned) {
      const text = "A plan shows what the scheduler would do, and changes nothing.";
      return card({ title: "Plan" }, empty("jobs", isBusy ? "Planning…" : "No plan yet", text));
    }
    const { job } = planned;
    const allowed = session.may("register-job", job.Namespace);
    const title = allowed ? null : `This needs submit-job in namespace ${job.Namespace}`;
    return card(
      { title: "Plan", aside: tag(planned.plan.JobModifyIndex > 0 ? "update" : "new job", "busy") },
      preview(planned.plan),
      h(
        "footer",
        h("button.button.primary", { disabled: !allowed, title, onclick: run }, `Run ${job.ID}`),
      ),
    );
  }

  return {
    title: "Run a job",
    load,
    view: () => [
      heading(asked.job ? `Edit ${asked.job}` : "Run a job", {
        trail: [["Jobs", to.page("jobs")]],
      }),
      h("div.columns.submit", editor(), h("div.outcome", { "aria-live": "polite" }, outcome())),
    ],
  };
}

function preview({ Annotations, Diff, FailedTGAllocs, NextPeriodicLaunch, Warnings }) {
  const treatments = ([, updates]) =>
    h(
      "span.cluster",
      TREATMENTS.filter(([field]) => updates[field] > 0).map(([field, words, tone]) =>
        tag(`${number(updates[field])} ${words}`, tone),
      ),
    );
  const columns = [
    ["Group", ([name]) => h("strong", name)],
    ["Allocations", treatments, "wide"],
  ];
  const evicted = Annotations.PreemptedAllocs ?? [];
  const victims = [...new Set(evicted.map((it) => it.JobID))].join(", ");
  return [
    FailedTGAllocs
      ? placementFailures(FailedTGAllocs)
      : notice("good", "Everything can be placed."),
    evicted.length > 0 &&
      notice("warn", `It would evict ${count(evicted.length, "allocation")}.`, `Of ${victims}`),
    NextPeriodicLaunch && notice("good", ["It would first launch ", when(NextPeriodicLaunch), "."]),
    Warnings && notice("warn", "Warnings", Warnings),
    table(columns, Object.entries(Annotations.DesiredTGUpdates)),
    jobDiff(Diff),
  ];
}
