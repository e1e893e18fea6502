// Shortcuts: single keys, and pairs such as `g j`.

export function listenToKeys(shortcuts) {
  let previous = "";
  addEventListener("keydown", (event) => {
    const isTyping = event.target.matches("input, select, textarea");
    if (isTyping && event.key === "Escape") event.target.blur();
    const isBusy = isTyping || document.querySelector("dialog[open]");
    if (isBusy || event.ctrlKey || event.metaKey || event.altKey) return;
    const named = (keys) => shortcuts.find((shortcut) => shortcut.keys === keys);
    const shortcut = named(`${previous} ${event.key}`) ?? named(event.key);
    previous = shortcut ? "" : event.key;
    if (!shortcut) return;
    event.preventDefault();
    shortcut.run();
  });
}

/** Moves the focus by `step` places among `elements`, or else to the first of them. */
export function moveFocus(elements, step) {
  const all = [...elements];
  const position = all.indexOf(document.activeElement);
  all[position < 0 ? 0 : Math.min(Math.max(position + step, 0), all.length - 1)]?.focus();
}
