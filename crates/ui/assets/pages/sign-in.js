// Signing in with a token. It stands in for every page while nothing may be seen without one.

import { storedToken } from "../core/api.js";
import { h } from "../core/dom.js";
import { capitalized } from "../core/format.js";
import { navigate, to } from "../core/location.js";
import { session } from "../core/session.js";
import { notice } from "../parts/layout.js";

export function signInPage(visit) {
  let refusal = storedToken() && session.rights?.Refusal;

  async function onsubmit(event) {
    event.preventDefault();
    const { token, lasting } = event.target.elements;
    const wanted = session.isShutOut ? location.pathname + location.search : to.page("");
    try {
      await session.signIn(token.value.trim(), lasting.checked);
      navigate(/sign-in|settings\/tokens/.test(wanted) ? to.page("") : wanted);
    } catch (error) {
      refusal = error.message;
      visit.redraw();
    }
  }

  function form() {
    const forget = { type: "button", onclick: () => session.signOut() };
    const field = { name: "token", type: "password", autocomplete: "off", required: true };
    return [
      h("p", "Paste the secret of an access token. It stays in this browser."),
      h("label.field", "Token", h("input", field)),
      h("label.check", h("input", { name: "lasting", type: "checkbox" }), "Keep me signed in"),
      refusal && notice("bad", `${capitalized(refusal.replace(/^Permission denied: |\.$/g, ""))}.`),
      h("button.button.primary", "Sign in"),
      storedToken() && session.isShutOut && h("button.button", forget, "Forget the old token"),
      h("p.note", "An administrator makes one with ", h("code", "muster acl token create"), "."),
    ];
  }

  return {
    title: "Sign in",
    view: () =>
      h(
        "form.card.sign-in",
        { onsubmit },
        h("img", { src: "/ui/assets/icon.svg", alt: "" }),
        h("h1", "Sign in to muster"),
        session.rights?.ACL === false
          ? h("p", "This cluster has no access control, so no token is needed.")
          : form(),
      ),
  };
}
