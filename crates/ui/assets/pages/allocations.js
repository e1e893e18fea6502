import { needToReadJobs } from "../core/visit.js";
import { allocationList, loadAllocations } from "../parts/allocation-table.js";
import { activeFilter, chosenNamespace, namespaceSelect } from "../parts/controls.js";
import { heading } from "../parts/layout.js";

export function allocationsPage() {
  return {
    title: "Allocations",
    load() {
      needToReadJobs();
      return loadAllocations({ namespace: chosenNamespace() });
    },
    view: (page) => [
      heading("Allocations"),
      allocationList(page, { controls: [activeFilter("queue"), namespaceSelect()] }),
    ],
  };
}
