// One page, for as long as it is open.
//
// A page is a function of its visit that returns:
//   title    for the browser's tab
//   load()   optional: fetches what it shows. It is called again whenever the cluster changes
//   view()   describes the page, given what `load` last returned

import { ApiError } from "./api.js";
import { session } from "./session.js";

/** A job's tabs are one page. */
function identity({ parameters }) {
  return JSON.stringify({ ...parameters, tab: null, generation: session.generation });
}

export class Visit {
  /** `undefined` until the page has loaded. */
  data = undefined;
  error = null;
  #departure = new AbortController();
  #identity;
  #draw;
  #begun = 0;
  #shown = 0;

  constructor(route, draw) {
    this.route = route;
    this.#identity = identity(route);
    this.#draw = draw;
    this.page = route.open(this);
    if (!this.page.load) this.data = null;
  }

  get parameters() {
    return this.route.parameters;
  }

  get title() {
    return this.page.title;
  }

  /** Aborts when the page is left. */
  get signal() {
    return this.#departure.signal;
  }

  /** Takes the route on if it leads to this same page. */
  isAt(route) {
    const isSame = route.open === this.route.open && identity(route) === this.#identity;
    if (isSame) this.route = route;
    return isSame;
  }

  leave() {
    this.#departure.abort();
  }

  redraw = () => {
    if (!this.signal.aborted) this.#draw();
  };

  refresh = async () => {
    const turn = ++this.#begun;
    let { data } = this;
    let error = null;
    try {
      data = (await this.page.load?.()) ?? null;
    } catch (failure) {
      error = failure;
      if (!(failure instanceof ApiError)) console.error(failure);
      // What was shown stays through an outage, but not once it is gone or forbidden.
      if ([400, 403, 404].includes(failure.status)) data = undefined;
    }
    if (turn < this.#shown) return;
    [this.#shown, this.data, this.error] = [turn, data, error];
    this.redraw();
  };
}

/** For `load`: says what is missing instead of asking and being refused. */
export function need(isHeld, right) {
  if (!session.rights) throw session.trouble;
  if (!isHeld) throw new ApiError(403, `This page needs ${right}.`);
}

export function needToReadJobs() {
  need(session.may("read-job"), "read-job in some namespace");
}
