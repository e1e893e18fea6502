// Dialogs, buttons that ask before they act, and the short messages that follow.

import { h, render } from "../core/dom.js";
import { icon } from "./icons.js";
import { notice } from "./layout.js";

const TOAST_MS = 5000;

/** `content(close)` describes it. Returns what draws it again. */
export function openDialog(title, content) {
  const dialog = document.body.appendChild(document.createElement("dialog"));
  const close = () => dialog.close();
  const draw = () => render(dialog, [h("h2", { id: "dialog-title" }, title), content(close)]);
  dialog.setAttribute("aria-labelledby", "dialog-title");
  dialog.onclose = () => dialog.remove();
  draw();
  dialog.showModal();
  return draw;
}

export function toast(text) {
  const element = document.getElementById("toasts").appendChild(document.createElement("p"));
  render(element, [icon("check"), text]);
  setTimeout(() => element.remove(), TOAST_MS);
}

/**
 * A button that asks `question` and then calls `run` with the values of `fields`. A refusal is
 * shown in the dialog. Unless `allowed`, it is disabled and says what it `needs`.
 */
export function action(visit, options) {
  const { label, tone, allowed, needs } = options;
  const title = allowed ? null : `This needs ${needs}`;
  const onclick = () => confirm(visit, options);
  return h("button.button", { key: label, class: tone, disabled: !allowed, title, onclick }, label);
}

function confirm(visit, { label, tone, question, detail, fields, run, done }) {
  let isBusy = false;
  let error = null;
  const draw = openDialog(question, (close) => {
    const onsubmit = async (event) => {
      event.preventDefault();
      if (isBusy) return;
      isBusy = true;
      draw();
      try {
        await run(Object.fromEntries(new FormData(event.target)));
        close();
        toast(done);
        visit.refresh();
      } catch (failure) {
        [isBusy, error] = [false, failure];
        draw();
      }
    };
    return h(
      "form",
      { onsubmit },
      h("p", detail),
      fields,
      error && notice("bad", "That did not work.", error.message),
      h(
        "footer",
        h("button.button", { type: "button", onclick: close }, "Cancel"),
        h("button.button.primary", { class: tone, "aria-disabled": isBusy }, label),
      ),
    );
  });
}
