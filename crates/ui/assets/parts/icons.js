// Line drawings on a grid of 16 by 16.

import { h } from "../core/dom.js";

const PATHS = {
  overview: "M2.5 2.5h4.5v6H2.5zM9.5 2.5h4v3.5h-4zM9.5 8.5h4v5h-4zM2.5 11h4.5v2.5H2.5z",
  queues: "M2.5 3h11M4.5 3v10h2.5M4.5 8h2.5M9.5 8h4M9.5 13h2.5",
  waiting: "M8 2a6 6 0 1 0 0 12A6 6 0 0 0 8 2zM8 5v3l2 1.5",
  jobs: "M2.5 5h11v8.5h-11zM5.5 5V2.5h5V5M2.5 9h11",
  rollouts: "M13.5 7a5.6 5.6 0 0 0-10-2.3M2.5 9a5.6 5.6 0 0 0 10 2.3M3 2v3h3M13 14v-3h-3",
  allocations: "M8 2l5.5 3v6L8 14l-5.5-3V5zM2.5 5L8 8l5.5-3M8 8v6",
  events: "M1.5 8h3l2-5 3 10 2-5h3",
  variables: "M3.5 7h9v6.5h-9zM5.5 7V5a2.5 2.5 0 0 1 5 0v2",
  nodes: "M2.5 2.5h4v4h-4zM9.5 2.5h4v4h-4zM2.5 9.5h4v4h-4zM9.5 9.5h4v4h-4z",
  servers: "M2.5 2.5h11v4.5h-11zM2.5 9h11v4.5h-11zM5 4.75h.01M5 11.25h.01",
  kubernetes: "M8 1.8l5 2.4 1.2 5.3-3.4 4.3H5.2L1.8 9.5 3 4.2zM8 6.2a2 2 0 1 0 0 4 2 2 0 0 0 0-4z",
  hpc: "M4 4h8v8H4zM6.5 1.5V4M9.5 1.5V4M6.5 12v2.5M9.5 12v2.5M1.5 6.5H4M1.5 9.5H4M12 6.5h2.5M12 9.5h2.5",
  services: "M8 13.5S2 10 2 5.8A3.1 3.1 0 0 1 8 4.7a3.1 3.1 0 0 1 6 1.1c0 4.2-6 7.7-6 7.7z",
  volumes: "M3 4c0-2.4 10-2.4 10 0S3 6.4 3 4v8c0 2.4 10 2.4 10 0V4M3 8c0 2.4 10 2.4 10 0",
  history: "M2.6 9a5.5 5.5 0 1 0 .7-3.9M2.5 2.5v3h3M8 5.3V8l2 1.3",
  usage: "M2.5 13.5h11M4.5 11V8M8 11V3M11.5 11V6",
  "what-if": "M2 8h3.5L9 4h4.5M5.5 8L9 12h4.5M11.8 2l2 2-2 2M11.8 10l2 2-2 2",
  terminal: "M2 3h12v10H2zM4.7 6l2 2-2 2M8.5 10h2.8",
  folder: "M2 3.5h4.2l1.5 1.7H14v7.3H2z",
  file: "M3.5 2h5.8l3.2 3.2V14h-9zM9 2v3.5h3.5",
  search: "M7 2.5a4.5 4.5 0 1 0 0 9 4.5 4.5 0 0 0 0-9zM10.5 10.5l3 3",
  theme: "M8 2a6 6 0 1 0 0 12A6 6 0 0 0 8 2zM8 2v12M8 5.5l4.5-1M8 8.5l6-1.3M8 11.5l5.5-1.2",
  keyboard: "M1.5 4h13v8h-13zM4.5 6.7h.01M8 6.7h.01M11.5 6.7h.01M5 9.5h6",
  leave: "M6.5 2.5h-4v11h4M10.5 5l3 3-3 3M13.5 8h-7",
  plus: "M8 3v10M3 8h10",
  check: "M3 8.5l3.2 3.2L13 4.5",
  warning: "M8 2l6.5 11.5h-13zM8 6.5v3M8 11.5h.01",
  chevron: "M6 4l4 4-4 4",
};

export function icon(name) {
  return h(
    "svg.icon",
    { viewBox: "0 0 16 16", "aria-hidden": true },
    h("path", { d: PATHS[name] }),
  );
}
