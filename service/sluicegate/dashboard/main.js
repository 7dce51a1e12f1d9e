// Joins the parts: loads what the view needs, and hands each part its share.

import * as api from "./api.js";
import { offerKinds } from "./composer.js";
import { onPress, setText } from "./dom.js";
import { moment } from "./format.js";
import { loadPage, showList } from "./list.js";
import { loadTask, openTask, showTask } from "./panel.js";
import { isPaused, refresh, startPolling, togglePause } from "./polling.js";
import { showRosters } from "./rosters.js";
import { showSignIn } from "./sign-in.js";
import { showSummary } from "./summary.js";
import { currentView } from "./view.js";

const main = document.querySelector("main");
const connection = document.getElementById("connection");
const trouble = document.getElementById("trouble");
const pause = document.getElementById("pause");
let lastHeard = null;

async function load() {
  const view = currentView();
  const requests = [api.overview(), loadPage(view), loadTask()];
  const [overview, page, task] = await Promise.all(
    requests.map((request) => request.catch((problem) => problem)),
  );
  return { view, overview, page, task };
}

function show({ view, overview, page, task }) {
  // A bad filter or an unknown task is its own part's to report. Anything else is an outage.
  const outage = [overview, page, task].find(
    (answer) => answer?.isUncertain || ["unavailable", "access-denied"].includes(answer?.type),
  );
  const problem = overview instanceof Error ? overview : outage;
  const isLocked = problem?.type === "access-denied";
  if (!problem) {
    lastHeard = overview.now;
    showSummary(overview, view);
    showList(page, overview, view);
    showTask(task, overview.now);
    showRosters(overview);
  }
  main.hidden = isLocked || !lastHeard;
  offerKinds(problem ? null : overview);
  showSignIn(isLocked);
  if (isLocked) showConnection("Locked");
  else if (problem) showConnection("Offline", problem.message);
  else showConnection(isPaused() ? "Paused" : "Live");
  return !isLocked;
}

function showConnection(status, cause) {
  const age = lastHeard && `What you see is from ${moment(lastHeard)}.`;
  const words = cause ? [cause, age, !isPaused() && "Trying again…"] : [];
  document.body.dataset.connection = status;
  setText(connection, status);
  setText(trouble, words.filter(Boolean).join(" "));
}

onPress(pause, () => {
  togglePause();
  setText(pause, isPaused() ? "Resume" : "Pause");
});

addEventListener("hashchange", () => {
  openTask(currentView().task);
  refresh();
});

openTask(currentView().task);
startPolling({ load, show });
