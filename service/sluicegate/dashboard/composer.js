// The form that submits a task.

import * as api from "./api.js";
import { fill, onPress, setEnabled, syncOptions } from "./dom.js";
import { inputHint } from "./hints.js";
import { withInput } from "./json.js";
import { introduceTask } from "./panel.js";
import { refresh } from "./polling.js";
import { currentView } from "./view.js";

const opener = document.getElementById("compose");
const dialog = document.getElementById("composer");
const form = dialog.querySelector("form");
const { kind, format, input, id, note, send, close } = form.elements;
let kinds = [];

/** Without an overview, nothing can be submitted. */
export function offerKinds(overview) {
  kinds = overview?.kinds.filter(({ declared }) => declared) ?? [];
  setEnabled(opener, kinds.length > 0);
}

function newId() {
  const bytes = crypto.getRandomValues(new Uint8Array(8)); // randomUUID needs HTTPS
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

function openComposer() {
  const isFirstTime = kind.options.length === 0;
  syncOptions(
    kind,
    kinds.map(({ name }) => [name, name]),
  );
  if (isFirstTime) {
    const filtered = kinds.find(({ name }) => name === currentView().kind);
    kind.value = (filtered ?? kinds.find((each) => each.default) ?? kinds[0]).name;
    showHint();
  }
  // An id stays until it has been accepted, so sending again after a lost answer is safe.
  id.value ||= newId();
  dialog.showModal();
}

async function showHint() {
  const chosen = kind.value;
  const { purpose, shape, isText } = await inputHint(chosen);
  if (chosen !== kind.value) return;
  fill(form, { purpose, shape });
  format.value = isText ? "text" : "json";
}

function requestBody() {
  const fields = { id: id.value, kind: kind.value, note: note.value.trim() || undefined };
  const typed = input.value.trim();
  if (!typed) return JSON.stringify(fields);
  if (format.value === "text") return JSON.stringify({ ...fields, text: typed });
  try {
    return withInput(fields, typed);
  } catch (error) {
    const message = `The input is not JSON: ${error.message}. For plain words, choose Text.`;
    throw new api.Problem(message, "invalid-request", "input");
  }
}

async function submit() {
  setEnabled(send, false);
  fill(form, { problem: "" });
  try {
    const task = await api.submitText(requestBody());
    id.value = "";
    dialog.close();
    introduceTask(task.id, task.accepted ? "" : "This task was already there; none was added.");
    refresh();
  } catch (problem) {
    const advice = " The task may have been stored. Submitting the same id again is safe.";
    fill(form, { problem: problem.message + (problem.isUncertain ? advice : "") });
    const field = problem.type === "task-conflict" ? "id" : problem.field?.match(/^\w+/)?.[0];
    ({ id, kind, note, input, text: input })[field]?.focus();
  }
  setEnabled(send, true);
}

onPress(opener, openComposer);
onPress(close, () => dialog.close());
kind.addEventListener("change", showHint);

form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (send.ariaDisabled !== "true") submit();
});
