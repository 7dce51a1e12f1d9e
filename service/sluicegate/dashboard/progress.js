// A task's progress bar. Only a task that a worker holds has one.

export function showProgress(bar, { state, progress }) {
  bar.hidden = !(progress && (state === "Running" || state === "Cancelling"));
  bar.value = progress?.fraction ?? 0;
}
