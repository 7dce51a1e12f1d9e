// Updates the page in place, touching only what changed, so that focus and selection survive.

export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Writes each value, as text, into the element under `root` whose `data-slot` names it. */
export function fill(root, values) {
  for (const [slot, value] of Object.entries(values)) {
    setText(root.querySelector(`[data-slot="${slot}"]`), String(value ?? ""));
  }
}

export function fromTemplate(id) {
  return document.getElementById(id).content.firstElementChild.cloneNode(true);
}

/** Not `disabled`, which would drop the focus of a button that has just been pressed. */
export function setEnabled(button, enabled) {
  button.ariaDisabled = String(!enabled);
}

export function onPress(button, action) {
  button.addEventListener("click", () => button.ariaDisabled === "true" || action());
}

export function isInUse(element) {
  const selection = getSelection();
  return (
    element.contains(document.activeElement) ||
    (!selection.isCollapsed && selection.containsNode(element, true))
  );
}

/**
 * Gives `parent` one child for each item. A child is never moved, which would take its focus,
 * so items must keep their relative order.
 */
export function syncChildren(
  parent,
  items,
  { key, create, update, remove = (old) => old.remove() },
) {
  const unclaimed = new Map([...parent.children].map((child) => [child.dataset.key, child]));
  let previous = null;
  for (const item of items) {
    const name = String(key(item));
    let child = unclaimed.get(name);
    if (!unclaimed.delete(name)) {
      child = create();
      child.dataset.key = name;
      parent.insertBefore(child, previous ? previous.nextSibling : parent.firstChild);
    }
    update(child, item);
    previous = child;
  }
  unclaimed.forEach((child) => remove(child));
}

/** `options` are pairs of a value and its label. */
export function syncOptions(select, options) {
  syncChildren(select, options, {
    key: ([value]) => value,
    create: () => new Option(),
    update(option, [value, label]) {
      if (option.getAttribute("value") !== value) option.value = value;
      setText(option, label);
    },
  });
}
