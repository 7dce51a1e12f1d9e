// Asks for the token.

import { token } from "./api.js";
import { fill } from "./dom.js";
import { refresh } from "./polling.js";

const form = document.getElementById("sign-in");
const field = form.elements.token;

export function showSignIn(isNeeded) {
  const wasShown = !form.hidden;
  form.hidden = !isNeeded;
  if (!isNeeded) return form.reset();
  if (token.get()) {
    token.forget();
    fill(form, { problem: "The service did not accept that token." });
    field.select();
  }
  if (!wasShown) field.focus();
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  const given = field.value.trim();
  const fitsInHeader = /^[ -~]+$/.test(given);
  fill(form, { problem: fitsInHeader ? "" : "A token has only printable ASCII characters." });
  if (!fitsInHeader) return;
  token.set(given);
  refresh();
});
