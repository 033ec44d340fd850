export const $ = (id) => document.getElementById(id);

/** Strings among the children become text nodes, so nothing here can turn a user's text into markup. */
export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

/** Like `replaceChildren`, but a child that stays where it is keeps the focus. */
export function arrange(parent, nodes) {
  const wanted = new Set(nodes);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/** A screen reader repeats a message each time that it is written. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
export const joined = (...parts) => parts.filter(Boolean).join(" · ");
export const sentence = (text) => text.replace(/^./, (first) => first.toUpperCase()).replace(/[^.?]$/, "$&.");

/** A click that the page may handle itself, unlike one that asks for a new tab. */
export const isPlainClick = (event) => !(event.ctrlKey || event.metaKey || event.shiftKey || event.altKey);
