// Describes elements with `h`, and brings the document in line with `render`.
//
// A string only ever becomes a text node or an attribute's value, so no name can turn into markup.
// Elements are kept from one rendering to the next, and with them focus, selection and scrolling.

const SVG = "http://www.w3.org/2000/svg";

class Description {
  constructor(selector, attributes, children) {
    this.selector = selector;
    this.attributes = attributes;
    this.children = children;
  }
}

/** For each node that `render` made: its key among its siblings, and its attributes. */
const rendered = new WeakMap();

/**
 * `h("a.button.primary", { href }, "Run")`. Children may be nested lists, in which `null`,
 * `undefined` and booleans are left out. A `key` says which element is which in a list that changes.
 * In place of children, `holds` may give an element that something else draws.
 */
export function h(selector, ...rest) {
  const hasAttributes = rest[0]?.constructor === Object;
  return new Description(selector, hasAttributes ? rest.shift() : {}, rest);
}

export function render(parent, content) {
  const wanted = byKey(content);
  const kept = new Map();
  for (const node of [...parent.childNodes]) {
    const key = rendered.get(node)?.key;
    if (wanted.has(key)) kept.set(key, node);
    else node.remove();
  }
  let next = parent.firstChild;
  for (const [key, child] of wanted) {
    const node = kept.get(key) ?? create(parent, child);
    update(node, key, child);
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function byKey(content) {
  const children = new Map();
  const seen = new Map();
  for (const child of [content].flat(Infinity)) {
    if (child == null || typeof child === "boolean" || child === "") continue;
    const kind = child instanceof Description ? `${child.selector} ${child.attributes.key}` : "";
    seen.set(kind, (seen.get(kind) ?? 0) + 1);
    children.set(`${seen.get(kind)} ${kind}`, child);
  }
  return children;
}

function create(parent, child) {
  if (!(child instanceof Description)) return document.createTextNode("");
  const [tag] = child.selector.split(".");
  const isDrawing = tag === "svg" || parent.namespaceURI === SVG;
  return isDrawing ? document.createElementNS(SVG, tag) : document.createElement(tag);
}

function update(node, key, child) {
  if (!(child instanceof Description)) {
    if (node.data !== String(child)) node.data = child;
    rendered.set(node, { key });
    return;
  }
  const classes = [...child.selector.split(".").slice(1), child.attributes.class].filter(Boolean);
  const attributes = {
    ...child.attributes,
    key: null,
    holds: null,
    class: classes.join(" ") || null,
  };
  const before = rendered.get(node)?.attributes ?? {};
  // Children come first, because a <select> takes only the value of an option that it has.
  const { holds } = child.attributes;
  if (!holds) render(node, child.children);
  else if (node.firstChild !== holds) node.replaceChildren(holds);
  for (const name of Object.keys({ ...before, ...attributes })) {
    if (name === "value") setValue(node, attributes.value);
    else if (attributes[name] !== before[name]) set(node, name, attributes[name], before[name]);
  }
  rendered.set(node, { key, attributes });
}

/** What is being typed is newer than any rendering. */
function setValue(field, value) {
  if (field.tagName === "OPTION") field.setAttribute("value", value);
  else if (field !== document.activeElement && field.value !== value) field.value = value ?? "";
}

function set(element, name, value, before) {
  if (name === "style") {
    // The content security policy forbids the attribute, but not this.
    for (const property of Object.keys({ ...before, ...value })) {
      element.style.setProperty(property, value?.[property] ?? null);
    }
  } else if (name.startsWith("on")) {
    // A handler that happened to return `false` would cancel its event.
    element[name] = value ? (event) => void value(event) : null;
  } else if (name.startsWith("aria-") && value != null) {
    element.setAttribute(name, value);
  } else if (value == null || value === false) {
    element.removeAttribute(name);
  } else {
    element.setAttribute(name, value === true ? "" : value);
  }
}
