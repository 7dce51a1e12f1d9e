// Pages describe what they show with `h`, and `patch` changes only what differs on the screen, so
// focus, scrolling and typed text survive an update. A string only ever becomes a text node.

import { mayBePressed } from "./aim.js";

const SVG = "http://www.w3.org/2000/svg";
const SVG_TAGS = new Set(["svg", "path"]);
const LIVE_PROPERTIES = new Set(["value", "checked", "indeterminate"]);
const MOST_GONE = 50;

const described = new WeakMap();
let isPatching = false;

/** Describes an element: `h("a.quiet", { href }, "text")`. Null, false and "" are left out. */
export function h(selector, ...rest) {
  const hasProps = rest[0]?.constructor === Object && !rest[0].selector;
  const props = hasProps ? rest.shift() : {};
  return { selector, props, children: rest };
}

/**
 * Gives `parent` these children. One is matched by its `key`, or else by its selector.
 *
 * While a row of a list with `data-steady` may be pressed, its rows keep their places. A new row
 * goes last, and one that has gone stays, marked with `data-gone`.
 */
export function patch(parent, children) {
  // Removing a focused element fires `blur` and `change`, which no handler should take for the user's.
  isPatching = true;
  try {
    patchChildren(parent, children);
  } finally {
    isPatching = false;
  }
}

function patchChildren(parent, children) {
  const wanted = identified(children);
  const isHeld = parent.hasAttribute("data-steady") && mayBePressed(parent);
  const existing = new Map();
  let gone = 0;
  for (const node of [...parent.childNodes]) {
    const identity = described.get(node)?.identity;
    if (wanted.has(identity)) existing.set(identity, node);
    else if (!isHeld || ++gone > MOST_GONE) node.remove();
    node.toggleAttribute?.("data-gone", !wanted.has(identity));
  }
  let place = parent.firstChild;
  for (const [identity, child] of wanted) {
    const node = existing.get(identity) ?? create(child);
    if (child.selector) update(node, child);
    else if (node.data !== String(child)) node.data = child;
    described.set(node, { identity, props: child.props });
    if (isHeld) node.parentNode ?? parent.append(node);
    else if (node === place) place = place.nextSibling;
    else parent.insertBefore(node, place);
  }
}

function identified(children) {
  const seen = new Map();
  const shown = children.flat(Infinity).filter((child) => child || child === 0);
  return new Map(
    shown.map((child) => {
      const name = `${child.selector} ${child.props?.key}`;
      seen.set(name, (seen.get(name) ?? 0) + 1);
      return [`${seen.get(name)} ${name}`, child];
    }),
  );
}

function create({ selector }) {
  if (!selector) return new Text();
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS(SVG, tag)
    : document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  return element;
}

function update(element, { props, children }) {
  const before = described.get(element)?.props ?? {};
  patchChildren(element, children); // A select needs its options before its value.
  for (const name of Object.keys({ ...before, ...props })) {
    const value = props[name];
    if (name === "key" || (value === before[name] && name !== "checked")) continue;
    if (name === "value" && element.validity?.badInput && !value) continue; // It is being typed.
    if (name.startsWith("on")) element[name] = (event) => void (isPatching || value?.(event));
    else if (LIVE_PROPERTIES.has(name)) element[name] = value ?? null;
    else if (name.startsWith("--")) element.style.setProperty(name, value ?? "");
    else if (value == null || value === false) element.removeAttribute(name);
    else element.setAttribute(name, value);
  }
}
