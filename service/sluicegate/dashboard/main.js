// The frame around the pages. A page has a `title`, a `load(visit, get)` that gives its data, and
// a `draw(visit)` that describes it, also while that data is on its way. Its `loadLater`, if it has
// one, gives what is not worth waiting for. While its `isHeld(visit)` is true, its data stays.

import { link } from "./address.js";
import { keepingAim } from "./aim.js";
import { token } from "./api.js";
import { concerns } from "./concerns.js";
import { declaredKinds, openComposer } from "./composer.js";
import { drawDialog } from "./dialog.js";
import { h, patch } from "./dom.js";
import { compact, moment } from "./format.js";
import { failures } from "./pages/failures.js";
import { groups, kinds } from "./pages/limits.js";
import { nodes } from "./pages/nodes.js";
import { overview } from "./pages/overview.js";
import { schedules } from "./pages/schedules.js";
import { task } from "./pages/task.js";
import { tasks } from "./pages/tasks.js";
import { button, empty, field, heading, icon, input } from "./parts.js";
import { change, getShared, signIn, signOut, start, state, toggleFrozen } from "./state.js";

const SECTIONS = { overview, tasks, failures, kinds, groups, schedules, nodes };
const PAGES = new Map(Object.entries({ ...SECTIONS, task }));
const UNKNOWN = { title: "No such page", load: () => ({}), draw: () => heading("No such page") };

const root = document.getElementById("app");
const pageOf = (visit) => PAGES.get(visit.page) ?? UNKNOWN;
let drawn, opener;

async function loadService(get) {
  const [overview, { limits }, status] = await Promise.all([
    get("overview"),
    get("limits", {}, { keep: 5000 }),
    getShared(get, "status"),
  ]);
  return { overview, limits, status };
}

function draw() {
  const { visit, service, dialog, signIn } = state;
  const focused = document.activeElement;
  const parts = signIn ? [signInForm()] : [frame(), dialog && drawDialog(dialog), notice()];
  keepingAim(() => patch(root, parts));
  document.title = signIn ? "Sluicegate" : `${visit.id ?? pageOf(visit).title} · Sluicegate`;

  const modal = root.querySelector("dialog");
  if (modal && !modal.open) {
    opener = focused;
    modal.showModal();
  }
  // Another page, or another page of a list, opens at its top.
  const place = [Boolean(service), visit.page, visit.id, visit.query.cursors].join();
  const hasMoved = drawn !== place;
  if (hasMoved) scrollTo(0, 0);
  if (signIn) root.querySelector("input").focus();
  else if (hasMoved || !focused.isConnected) {
    const target = !hasMoved && opener?.isConnected ? opener : root.querySelector("h1");
    target?.focus({ preventScroll: true });
    opener = null;
  }
  drawn = place;
  const wanted = !visit.hasFocused && root.querySelector("[data-focus]");
  if (wanted) {
    visit.hasFocused = true;
    wanted.focus();
  }
}

function frame() {
  const { visit, service, outage, isFrozen } = state;
  const [status, tone] = isFrozen
    ? ["Frozen", "warn"]
    : outage
      ? [outage.type === "access-denied" ? "Denied" : "Offline", "bad"]
      : service
        ? ["Live", "good"]
        : ["Connecting"];
  const found = concerns();
  const canSubmit = service && !outage && declaredKinds().length > 0;
  const labelled = (name, label) => [icon(name), h("span", label)];
  const freeze = isFrozen ? "Unfreeze view" : "Freeze view";
  return h(
    "div.frame",
    h(
      "header.masthead",
      h(
        "a.brand",
        { href: link("overview") },
        h("img", { src: "dashboard/icon.svg", alt: "" }),
        h("span", "Sluicegate"),
      ),
      button(labelled("plus", "New task"), canSubmit && openComposer, { look: "primary compose" }),
      h(
        "nav.sections",
        { "aria-label": "Sections" },
        Object.keys(SECTIONS).map((page) => sectionAnchor(page, found)),
      ),
      h("span.status", { "data-tone": tone, role: "status" }, status),
      button(labelled(isFrozen ? "next" : "pause", freeze), toggleFrozen, {
        look: "plain tool",
        title: freeze,
      }),
      token.get() &&
        button(labelled("leave", "Sign out"), () => signOut(), {
          look: "plain tool",
          title: "Sign out",
        }),
    ),
    h(
      "main",
      { key: `${visit.page} ${visit.id}` },
      outage && h("p.callout.outage", { role: "alert", "data-tone": "bad" }, outageWords()),
      service && pageOf(visit).draw(visit),
      visit.problem && h("p.callout", { role: "alert", "data-tone": "bad" }, visit.problem.message),
      !visit.data && !visit.problem && !outage && empty("Loading…"),
    ),
  );
}

function sectionAnchor(page, found) {
  const { visit, service } = state;
  const isCurrent = page === (visit.page === "task" ? "tasks" : visit.page);
  const own = found.filter((each) => each.page === page);
  const number = page === "failures" ? service?.overview.counts.Failed : own.length;
  const tone = page === "failures" ? "bad" : own[0]?.tone;
  return h(
    "a",
    { href: link(page), "aria-current": isCurrent && "page" },
    icon(page),
    h("span", SECTIONS[page].title),
    number > 0 && h("b", { "data-tone": tone }, compact(number)),
  );
}

function outageWords() {
  const { outage, service, visit, isFrozen } = state;
  const age = visit.data && `What you see is from ${moment(service.overview.now)}.`;
  const mayPass = !isFrozen && outage.type !== "access-denied";
  return [outage.message, age, mayPass && "Trying again…"].filter(Boolean).join(" ");
}

function notice() {
  const { text, isProblem } = state.notice ?? {};
  const dismiss = button(icon("close"), () => change(state, { notice: null }), {
    look: "plain",
    "aria-label": "Dismiss",
  });
  const shown =
    text && h("p.notice", { "data-tone": isProblem ? "bad" : "good" }, h("span", text), dismiss);
  return h("div.notices", { "aria-live": "polite" }, shown);
}

function signInForm() {
  const onsubmit = (event) => {
    event.preventDefault();
    const given = event.target.elements.token.value.trim();
    event.target.reset();
    if (/^[ -~]+$/.test(given)) signIn(given);
    else change(state.signIn, { problem: "A token has only printable ASCII characters." });
  };
  const { problem } = state.signIn;
  return h(
    "form.card.sign-in",
    { onsubmit },
    h("h1.brand", h("img", { src: "dashboard/icon.svg", alt: "" }), "Sluicegate"),
    field(
      "Token",
      input("token", { type: "password" }),
      "This tab keeps it until you sign out or close it.",
    ),
    problem && h("p.problem", { role: "alert" }, problem),
    h("button.primary", "Sign in"),
  );
}

addEventListener("keydown", ({ key }) => {
  if (key === "Escape" && !state.dialog) root.querySelector("a.back")?.click();
});

history.scrollRestoration = "manual";
start({ draw, loadService, pageOf });
