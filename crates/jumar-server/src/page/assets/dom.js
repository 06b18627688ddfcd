export const $ = (id) => document.getElementById(id);

/** An element. Strings among its children become text, never HTML. */
export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** Leaves equal text alone, so that a selection survives and a screen reader stays quiet. */
export function show(id, text) {
  if ($(id).textContent !== text) $(id).textContent = text;
}

/** The same for children: only those that differ are replaced. */
export function patch(parent, children) {
  children.forEach((child, index) => {
    const old = parent.children[index];
    if (!old) parent.append(child);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  while (parent.children.length > children.length) parent.lastElementChild.remove();
}

export const count = (number) => Math.round(number).toLocaleString("en");

export const rate = (number) => (number > 0 && number < 10 ? number.toFixed(1) : count(number));

/** As `jumar plan` prints it. */
export function bytes(amount) {
  if (amount < 2 ** 20) return `${Math.ceil(amount / 2 ** 10)} KiB`;
  if (amount < 2 ** 32) return `${(amount / 2 ** 20).toFixed(1)} MiB`;
  return `${(amount / 2 ** 30).toFixed(2)} GiB`;
}
