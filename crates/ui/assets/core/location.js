// The address holds all that chooses what a page shows, so that any view can be linked to.

import { path, queryString } from "./api.js";

let announce = () => {};

export function onNavigation(listener) {
  announce = listener;
  addEventListener("popstate", listener);
  addEventListener("click", (event) => {
    const target = event.target.closest("a")?.getAttribute("href");
    const isPlain = !(event.ctrlKey || event.metaKey || event.shiftKey || event.altKey);
    if (!target?.startsWith("/ui/") || !isPlain || event.defaultPrevented) return;
    event.preventDefault();
    navigate(target);
  });
}

export function navigate(target, { replace = false } = {}) {
  const isHere = target === location.pathname + location.search;
  history[replace || isHere ? "replaceState" : "pushState"](null, "", target);
  announce();
}

/** The parameters of the address. */
export function query() {
  return Object.fromEntries(new URLSearchParams(location.search));
}

/** The address with other parameters. Any change leads back to the first page of a list. */
export function withQuery(changes) {
  return location.pathname + queryString({ ...query(), page: null, from: null, ...changes });
}

export const to = {
  page: (name, parameters = {}) => `/ui/${name}${queryString(parameters)}`,
  job: (id, namespace, tab) => path`/ui/jobs/${id}@${namespace}` + (tab ? `/${tab}` : ""),
  allocation: (id, tab) => path`/ui/allocations/${id}` + (tab ? `/${tab}` : ""),
  service: (name, namespace) => path`/ui/services/${name}@${namespace}`,
  node: (id) => path`/ui/nodes/${id}`,
  queue: (name, partition) =>
    path`/ui/queues/${name}` + queryString(partition === "default" ? {} : { partition }),
  evaluation: (id) => to.page("evaluations", { currentEval: id }),
  application: (id, pool) => path`/ui/kubernetes/${id}` + queryString({ pool }),
};
