// What the user is about to press. An update must not put something else in its place.

const REACTION_MS = 500;
const AIMING_MS = 15_000; // After this, a pointer that has not moved was only left there.

let pointer = null;
let swappedAt = -Infinity;

addEventListener("pointermove", ({ target, clientX: x, clientY: y, pointerType, timeStamp }) => {
  pointer = pointerType === "touch" ? null : { target, x, y, movedAt: timeStamp };
  swappedAt = -Infinity;
});
document.documentElement.addEventListener("pointerleave", () => (pointer = null));

const focused = () => document.querySelector("main :focus-visible");

/** Whether the pointer or the keyboard's focus is in this element. */
export const isAimedAt = (element) =>
  element.contains(pointer?.target ?? null) || element.contains(focused());

/** A finger gives no warning, so on a touch screen any button may be about to be pressed. */
export const mayBePressed = (list) =>
  isAimedAt(list) || (matchMedia("(hover: none)").matches && list.querySelector("button") !== null);

/** Runs `update`, and scrolls by as much as that has moved the row or button that is aimed at. */
export function keepingAim(update) {
  const isAiming = pointer && performance.now() - pointer.movedAt < AIMING_MS;
  const pointed = isAiming && pointer.target.closest("main :is(button, tr, li)");
  const anchor = pointed || focused()?.closest("button, tr, li");
  const top = anchor?.getBoundingClientRect().top;
  const [button, label] = buttonPointedAt();
  update();
  const shift = anchor?.isConnected ? anchor.getBoundingClientRect().top - top : 0;
  if (Math.abs(shift) >= 1) {
    // A page that fits the window needs room to scroll.
    anchor.closest("main").style.minHeight = `${scrollY + shift + innerHeight}px`;
    scrollBy(0, shift);
  }
  const [newButton, newLabel] = buttonPointedAt();
  if (newButton && (newButton !== button || newLabel !== label)) swappedAt = performance.now();
}

function buttonPointedAt() {
  const button = pointer && document.elementFromPoint(pointer.x, pointer.y)?.closest("main button");
  return [button, button?.textContent];
}

// Pause may have become Resume by the second click of a double click, by a held key's repeat, or
// through someone else's action a moment ago.
function dropUnmeant(event) {
  const isSudden = event.detail === 1 && performance.now() - swappedAt < REACTION_MS;
  const isRepeat = event.detail > 1 || (event.repeat && event.key === "Enter");
  if (!(isSudden || isRepeat) || !event.target.closest("button")) return;
  event.preventDefault();
  event.stopPropagation();
}
for (const type of ["click", "keydown"]) addEventListener(type, dropUnmeant, { capture: true });
