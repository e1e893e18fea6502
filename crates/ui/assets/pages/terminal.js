// @ts-check
// A terminal inside a task. Any site can link here, so nothing runs until a button is pressed.

import { get, path } from "../core/api.js";
import { h } from "../core/dom.js";
import { capitalized, shortId } from "../core/format.js";
import { session } from "../core/session.js";
import { need } from "../core/visit.js";
import { allocationHeading } from "../parts/allocation-heading.js";
import { card, empty } from "../parts/layout.js";
import { runCommand } from "../terminal/connection.js";
import { Display } from "../terminal/display.js";

const SHELL = [
  "/bin/sh",
  "-c",
  "export TERM=xterm-256color; command -v bash >/dev/null && exec bash; exec /bin/sh",
];

/** @param {Visit} visit */
export function terminalPage(visit) {
  const { id } = visit.parameters;
  /** @type {Display | null} That of the last command, which stays after it has ended. */
  let display = null;
  /** @type {AbortController | null} Ends the command that runs. */
  let running = null;
  let state = "";
  let typed = "";

  async function load() {
    /** @type {Api.Allocation} */
    const allocation = await get(path`allocation/${id}`);
    const { Namespace } = allocation;
    need(session.may("alloc-exec", Namespace), `alloc-exec in namespace ${Namespace}`);
    return allocation;
  }

  /** @param {string} text */
  function report(text) {
    state = text;
    visit.redraw();
  }

  /** @param {string} task */
  async function connect(task) {
    const stop = new AbortController();
    const signal = AbortSignal.any([visit.signal, stop.signal]);
    [running, display] = [stop, new Display()];
    report("Connecting…");
    display.fit();
    display.focus();
    // Ctrl+W, which deletes a word in a shell, closes the tab in a browser.
    addEventListener("beforeunload", (event) => event.preventDefault(), { signal });
    const command = typed.trim() ? typed.trim().split(/\s+/) : SHELL;
    const onOpen = () => report(`Connected to ${task}`);
    const ending = await runCommand(display, { allocation: id, task, command }, { signal, onOpen });
    stop.abort();
    running = null;
    report(capitalized(ending));
  }

  /** @param {string[]} tasks Those that run. */
  function controls(tasks) {
    /** @param {SubmitEvent & { target: HTMLFormElement }} event */
    const onsubmit = (event) => {
      event.preventDefault();
      if (running) running.abort();
      else connect(String(new FormData(event.target).get("task")));
    };
    const disabled = running !== null;
    const options = tasks.map((name) => h("option", { key: name, value: name }, name));
    return h(
      "form.toolbar.connect",
      { onsubmit },
      h("label.cluster", "Task", h("select", { name: "task", disabled }, options)),
      h("input", {
        name: "command",
        "aria-label": "Command",
        placeholder: "A shell, or type a command",
        spellcheck: "false",
        autocapitalize: "off",
        disabled,
        oninput: (/** @type {FieldEvent} */ { target }) => {
          typed = target.value;
        },
      }),
      running
        ? h("button.button", "Disconnect")
        : h("button.button.primary", { disabled: tasks.length === 0 }, "Connect"),
    );
  }

  /** @param {Api.Allocation} allocation */
  function view(allocation) {
    const states = Object.entries(allocation.TaskStates ?? {});
    const tasks = states.filter(([, task]) => task.State === "running").map(([name]) => name);
    const idle =
      tasks.length > 0
        ? empty("terminal", "Not connected", "Connect starts a shell inside the task.")
        : empty("terminal", "No task is running", "A terminal needs a task to run in.");
    const isConnected = state.startsWith("Connected");
    return [
      allocationHeading(allocation, "terminal"),
      card(
        { key: "terminal" },
        (tasks.length > 0 || display) && controls(tasks),
        display ? h("div.terminal-frame", { holds: display.element }) : idle,
        state && h("p.log-state", { role: "status", class: isConnected && "following" }, state),
      ),
    ];
  }

  return { title: `Terminal of ${shortId(id)}`, load, view };
}
