// Who is signed in, and what they may do. The server decides; this only spares them refusals.

import { ApiError, request, storeToken } from "./api.js";

async function rightsOf(token) {
  return (await request("overview/rights", { token })).json();
}

export const session = {
  /** @type {Api.Rights | null} The answer of /v1/overview/rights; `null` until there has been one. */
  rights: null,
  /** Changes with the user, so that no page outlasts them. */
  generation: 0,
  /** Why the last renewal failed, if it did. */
  trouble: null,

  async renew() {
    try {
      const rights = await rightsOf();
      if (this.rights?.User !== rights.User) this.generation += 1;
      [this.rights, this.trouble] = [rights, null];
    } catch (error) {
      this.trouble = error;
    }
  },

  async signIn(token, lasting) {
    if (!/^[\x21-\x7e]+$/.test(token)) throw new ApiError(403, "That is not a token.");
    const { Refusal } = await rightsOf(token);
    if (Refusal) throw new ApiError(403, Refusal);
    storeToken(token, { lasting });
    await this.renew();
  },

  /** Loading the console anew leaves nothing of theirs in memory. */
  signOut() {
    storeToken(null);
    location.assign("/ui/");
  },

  /** With neither a token that holds nor a policy for the anonymous. */
  get isShutOut() {
    return Boolean(this.rights?.Refusal);
  },

  /** The namespaces in which a capability, such as `read-job`, is held. */
  namespaces(capability) {
    const all = Object.entries(this.rights?.Namespaces ?? {});
    return all.filter(([, held]) => held.includes(capability)).map(([name]) => name);
  },

  /** Without a namespace: in any. */
  may(capability, namespace) {
    const held = this.namespaces(capability);
    return namespace === undefined ? held.length > 0 : held.includes(namespace);
  },

  get readsNodes() {
    return Boolean(this.rights?.Node);
  },

  get writesNodes() {
    return this.rights?.Node === "write";
  },
};
