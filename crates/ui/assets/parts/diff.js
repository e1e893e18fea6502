// What differs between two versions of a job.

import { h } from "../core/dom.js";
import { tag } from "./status.js";

/** Values with more characters than this get lines of their own. */
const MAX_INLINE = 60;
const SIGNS = { Added: "+", Deleted: "−", Edited: "~" };

function line(depth, { Type, Annotations }, ...content) {
  return h(
    "div",
    { class: Type.toLowerCase(), style: { "--depth": depth } },
    h("span.sign", { "aria-label": Type }, SIGNS[Type]),
    h(
      "span",
      content,
      (Annotations ?? []).map((text) => tag(text, "warn")),
    ),
  );
}

function field(depth, change) {
  const { Type, Name, Old, New } = change;
  const [before, after] = [h("del", JSON.stringify(Old)), h("ins", JSON.stringify(New))];
  const value = { Added: after, Deleted: before, Edited: [before, " → ", after] }[Type];
  const isLong = Old.length + New.length > MAX_INLINE;
  return line(depth, change, `${Name}: `, h("span", { class: isLong && "long" }, value));
}

function block(depth, diff, label) {
  const changed = (list) => (list ?? []).filter((it) => it.Type !== "None");
  return [
    line(depth, diff, h("b", label)),
    changed(diff.Fields).map((it) => field(depth + 1, it)),
    changed(diff.Objects).map((it) => block(depth + 1, it, it.Name)),
    changed(diff.TaskGroups).map((it) => block(depth + 1, it, `group "${it.Name}"`)),
    changed(diff.Tasks).map((it) => block(depth + 1, it, `task "${it.Name}"`)),
  ];
}

export function jobDiff(diff) {
  if (diff.Type === "None") return h("p.summary", "The job's definition does not change.");
  return h("div.diff", { tabindex: 0 }, block(0, diff, `job "${diff.ID}"`));
}
