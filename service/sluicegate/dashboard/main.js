// The frame around the pages. A page has a `title`, a `load(visit, get, viewer)` for its data, and
// a `draw(visit)` that describes it, also while that data is on its way. Its `loadLater`, if it has
// one, gives what is not worth waiting for. While its `isHeld(visit)` is true, its data stays.

import { link } from "./address.js";
import { keepingAim } from "./aim.js";
import { token } from "./api.js";
import { concerns } from "./concerns.js";
import { openComposer } from "./composer.js";
import { drawDialog } from "./dialog.js";
import { h, patch } from "./dom.js";
import { compact, moment, span } from "./format.js";
import { failures } from "./pages/failures.js";
import { groups, kinds, quotas } from "./pages/limits.js";
import { nodes } from "./pages/nodes.js";
import { overview } from "./pages/overview.js";
import { schedules } from "./pages/schedules.js";
import { task } from "./pages/task.js";
import { tasks } from "./pages/tasks.js";
import { button, empty, field, heading, icon, input, now } from "./parts.js";
import {
  can,
  change,
  getShared,
  isStale,
  signIn,
  signOut,
  start,
  state,
  toggleFrozen,
} from "./state.js";

const SECTIONS = { overview, tasks, failures, kinds, groups, quotas, schedules, nodes };
const PAGES = new Map(Object.entries({ ...SECTIONS, task }));
const UNKNOWN = { title: "No such page", load: () => ({}), draw: () => heading("No such page") };

const FORBIDDEN = {
  title: "Not allowed",
  load: () => ({}),
  draw: () => [heading("Not allowed"), empty("You have access only to the pages of tasks.")],
};

const root = document.getElementById("app");
let drawn, opener;

const seesAll = ({ can, scoped }) => can.includes("steer") && !scoped;

function pageOf(visit, viewer = state.service?.viewer) {
  if (!viewer || seesAll(viewer)) return PAGES.get(visit.page) ?? UNKNOWN;
  if (visit.page === "overview") visit.page = "tasks";
  return ["tasks", "task"].includes(visit.page) ? PAGES.get(visit.page) : FORBIDDEN;
}

/** A viewer who gets no overview has the store's time from this. */
const loadViewer = (get) =>
  get("overview/viewer", {}, { keep: state.service?.overview ? 10_000 : 0 });

async function loadService(viewer, get) {
  if (!seesAll(viewer)) return { viewer, now: viewer.now, kinds: viewer.kinds };
  const [overview, { limits }, { quotas }, status] = await Promise.all([
    get("overview"),
    get("limits", {}, { keep: 5000 }),
    get("quotas", {}, { isCostly: true }),
    getShared(get, "status"),
  ]);
  return { viewer, now: overview.now, kinds: overview.kinds, overview, limits, quotas, status };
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
      : isStale()
        ? ["Slow", "warn"]
        : service
          ? ["Live", "good"]
          : ["Connecting"];
  const found = concerns();
  const hasSection = (page) =>
    service?.overview
      ? page !== "quotas" || service.quotas.length > 0
      : service && page === "tasks";
  const sections = Object.keys(SECTIONS).filter(hasSection);
  const canSubmit = service && can("submit") && service.viewer.kinds.length > 0;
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
      canSubmit &&
        button(labelled("plus", "New task"), !outage && openComposer, { look: "primary compose" }),
      h(
        "nav.sections",
        { "aria-label": "Sections" },
        sections.map((page) => sectionAnchor(page, found)),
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
      { key: `${visit.page} ${visit.id}`, "data-stale": isStale() },
      (outage || isStale()) && ageBanner(),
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
  const number = page === "failures" ? service.overview.counts.Failed : own.length;
  const tone = page === "failures" ? "bad" : own[0]?.tone;
  return h(
    "a",
    { href: link(page), "aria-current": isCurrent && "page" },
    icon(page),
    h("span", SECTIONS[page].title),
    number > 0 && h("b", { "data-tone": tone }, compact(number)),
  );
}

function ageBanner() {
  const { outage, service, isFrozen } = state;
  const cause =
    outage?.message ?? (isFrozen ? "The view is frozen." : "The service is slow to answer.");
  const mayPass = outage && !isFrozen && outage.type !== "access-denied";
  return h(
    "p.callout.outage",
    { role: "alert", "data-tone": outage ? "bad" : "warn" },
    h(
      "span",
      cause,
      service && [
        ` What you see is from ${moment(service.now)}`,
        h("span", { "aria-hidden": "true" }, `, ${span(service.now, now())} ago`), // It ticks.
        ".",
      ],
      mayPass && " Trying again…",
    ),
  );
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
    if (!given) change(state.signIn, { problem: "Enter the token." });
    else if (/^[ -~]+$/.test(given)) signIn(given);
    else change(state.signIn, { problem: "A token has only printable ASCII characters." });
  };
  const { problem, isBusy } = state.signIn;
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
    h("button.primary", { "aria-disabled": isBusy && "true" }, isBusy ? "Signing in…" : "Sign in"),
  );
}

addEventListener("keydown", ({ key }) => {
  if (key === "Escape" && !state.dialog) root.querySelector("a.back")?.click();
});

history.scrollRestoration = "manual";
start({ draw, loadViewer, loadService, pageOf });
