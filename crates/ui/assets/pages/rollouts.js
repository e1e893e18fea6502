import { getPage } from "../core/api.js";
import { query } from "../core/location.js";
import { needToReadJobs } from "../core/visit.js";
import { chosenNamespace, namespaceSelect } from "../parts/controls.js";
import { card, empty, heading } from "../parts/layout.js";
import { rolloutCard, rolloutTable, UNDER_WAY } from "../parts/rollout.js";
import { PER_PAGE, tokenPager } from "../parts/table.js";

const MAX_CARDS = 10;

export function rolloutsPage(visit) {
  async function load() {
    needToReadJobs();
    const newest = { namespace: chosenNamespace(), reverse: true };
    const [current, all] = await Promise.all([
      getPage("deployments", { ...newest, filter: UNDER_WAY, per_page: MAX_CARDS }),
      getPage("deployments", { ...newest, per_page: PER_PAGE, next_token: query().from }),
    ]);
    return { current, all };
  }

  function view({ current, all }) {
    return [
      heading("Rollouts", { actions: namespaceSelect() }),
      current.rows.map((it) => rolloutCard(visit, it, `${it.JobID}, version ${it.JobVersion}`)),
      card(
        { title: "All rollouts" },
        all.rows.length > 0
          ? rolloutTable(all.rows)
          : empty("rollouts", "No rollouts", "Each new version of a service makes one."),
        tokenPager(all.next),
      ),
    ];
  }

  return { title: "Rollouts", load, view };
}
