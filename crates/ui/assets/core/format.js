// Numbers, amounts and times, for people.

const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
const TIME_UNITS = [
  ["d", 86_400],
  ["h", 3600],
  ["m", 60],
  ["s", 1],
];
const NUMBERS = [0, 1, 2].map(
  (maximumFractionDigits) => new Intl.NumberFormat("en", { maximumFractionDigits }),
);

/** What queues count, with the size of one unit in the API's amounts. */
export const RESOURCES = {
  vcore: { label: "CPU", unit: "core", size: 1000 },
  memory: { label: "Memory" },
  gpu: { label: "GPU", unit: "GPU", size: 1000 },
};

export function number(value) {
  return NUMBERS[value >= 100 ? 0 : value >= 1 ? 1 : 2].format(value);
}

export function count(value, noun) {
  return `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
}

export function sum(values) {
  return values.reduce((total, value) => total + value, 0);
}

export function ratio(part, whole) {
  return whole > 0 ? (part ?? 0) / whole : 0;
}

export function percent(fraction) {
  return fraction > 0 && fraction < 0.01 ? "<1%" : `${Math.round(fraction * 100)}%`;
}

/** The unit that suits an amount of a resource, and its size. */
export function unitOf(resource, value) {
  if (resource !== "memory") return RESOURCES[resource];
  const power = Math.max(Math.floor(Math.log2(value) / 10), 0);
  return { unit: BYTE_UNITS[power], size: 1024 ** power };
}

/** `3 cores`, `1.5 GiB`. */
export function amount(resource, value = 0) {
  const { unit, size } = unitOf(resource, value);
  return resource === "memory" ? `${number(value / size)} ${unit}` : count(value / size, unit);
}

/** For columns whose heading names the resource: `3`, `1.5 GiB`. */
export function figure(resource, value = 0) {
  if (resource === "memory" && value > 0) return amount(resource, value);
  return number(value / unitOf(resource, value).size);
}

/** `8 GPUs · 32 cores · 64 GiB`. */
export function amounts(quota) {
  const present = ["gpu", "vcore", "memory"].filter((resource) => quota[resource] > 0);
  return present.map((resource) => amount(resource, quota[resource])).join(" · ");
}

/** The API gives nanoseconds, or text. */
export function toDate(time) {
  return new Date(typeof time === "number" ? time / 1e6 : time);
}

/** `45s`, `3h 20m`. */
export function duration(milliseconds) {
  const seconds = Math.max(Math.round(milliseconds / 1000), 0);
  const position = TIME_UNITS.findIndex(([, size]) => seconds >= size || size === 1);
  const [[unit, size], smaller] = TIME_UNITS.slice(position);
  const rest = size > 60 ? Math.floor((seconds % size) / smaller[1]) : 0;
  return `${Math.floor(seconds / size)}${unit}${rest > 0 ? ` ${rest}${smaller[0]}` : ""}`;
}

/** `5m ago`, `in 2h`. */
export function relative(time) {
  const ahead = toDate(time) - Date.now();
  if (Math.abs(ahead) < 2000) return "now";
  return ahead > 0 ? `in ${duration(ahead)}` : `${duration(-ahead)} ago`;
}

export function clock(time, { seconds = false } = {}) {
  const timeStyle = seconds ? "medium" : "short";
  return toDate(time).toLocaleTimeString([], { timeStyle, hourCycle: "h23" });
}

export function shortId(id) {
  return id.slice(0, 8);
}

/** Unless it starts with a name such as `root.ml`. */
export function capitalized(text) {
  return text.replace(/^[a-z](?!\S*\.\w)/, (letter) => letter.toUpperCase());
}
