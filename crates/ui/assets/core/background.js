// @ts-check
// Questions that a page does not wait for, because a node may be slow to answer them, or never do.

/** A browser opens six connections to a host, and the page needs some of them. */
const MAX_AT_ONCE = 2;

/**
 * @template T
 * @typedef {{ value?: T, error?: Api.Error }} Answer It has neither until the first one has come.
 */

/** @template T */
export class Background {
  /** @type {Map<string, Answer<T> & { due: number }>} */
  #answers = new Map();
  /** @type {string[]} */
  #wanted = [];
  #asking = 0;
  #visit;
  #ask;
  #lifetime;

  /**
   * @param {Visit} visit It is drawn again after each answer.
   * @param {(key: string) => Promise<T>} ask
   * @param {(key: string) => number} lifetime For how many milliseconds an answer is good.
   */
  constructor(visit, ask, lifetime) {
    this.#visit = visit;
    this.#ask = ask;
    this.#lifetime = lifetime;
  }

  /**
   * For a page's `load`: asks for those of `keys` that have no good answer, and forgets all others.
   * @param {string[]} keys
   */
  want(keys) {
    for (const key of this.#answers.keys()) if (!keys.includes(key)) this.#answers.delete(key);
    for (const key of keys) if (!this.#answers.has(key)) this.#answers.set(key, { due: 0 });
    /** @param {string} key */
    const due = (key) => this.#answers.get(key)?.due ?? 0;
    const now = performance.now();
    this.#wanted = [...new Set(keys)].filter((key) => due(key) <= now);
    this.#wanted.sort((a, b) => due(a) - due(b));
    while (this.#asking < MAX_AT_ONCE && this.#wanted.length > 0 && !this.#visit.signal.aborted) {
      this.#work();
    }
  }

  /**
   * @param {string} key
   * @returns {Answer<T>}
   */
  get(key) {
    return this.#answers.get(key) ?? {};
  }

  async #work() {
    this.#asking += 1;
    for (let key = this.#wanted.shift(); key !== undefined; key = this.#wanted.shift()) {
      const answer = this.#answers.get(key);
      if (!answer || this.#visit.signal.aborted) continue;
      answer.due = Infinity;
      try {
        [answer.value, answer.error] = [await this.#ask(key), undefined];
        answer.due = performance.now() + this.#lifetime(key);
      } catch (error) {
        [answer.value, answer.error] = [undefined, /** @type {Api.Error} */ (error)];
        answer.due = performance.now();
      }
      this.#visit.redraw();
    }
    this.#asking -= 1;
  }
}
