// Signing in with a token.

import { signIn } from "../api.js";
import { fill, h } from "../parts/dom.js";
import { field, form, notice, prose, submit } from "../parts/ui.js";

export default function (problem, enter) {
  const token = h("input", { name: "token", type: "password", required: true, autocomplete: "off" });
  const send = async (proof) => (await signIn(proof), enter());
  const panel = h(
    "div.card.padded.stack",
    h("h1.brand", h("img", { src: "console/icon.svg", alt: "" }), "toolbus"),
    problem && notice(prose(problem), "warn"),
    form("form.stack", send, field("Token", token), submit("Sign in")),
    h("p.quiet", prose("No token? Where the node runs, `toolbus console` prints a link that signs you in as its owner.")),
  );
  document.title = "Sign in · toolbus";
  fill(document.body, h("main.signin", panel));
  token.focus();
}
