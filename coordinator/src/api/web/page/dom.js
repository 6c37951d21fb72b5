// @ts-check
// Building the page. Every string becomes a text node or an attribute's value, never markup.

/** @typedef {Node | string | false | null | undefined} Child */
/** @typedef {Record<string, string | number | false>} Attributes */

/** Control, direction and invisible characters, but for those that lay out lines or join letters. */
const HIDDEN = /(?![\n\t\u200c\u200d])[\p{Cc}\p{Cf}]/gu;

/** @param {string} text */
export const printable = (text) => text.replaceAll("\r\n", "\n").replace(HIDDEN, "\ufffd");

/** @param {Element} element @param {Attributes} attributes @param {(Child | Child[])[]} children */
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false) element.setAttribute(name, printable(String(value)));
  }
  for (const child of children.flat()) {
    if (child) element.append(typeof child === "string" ? printable(child) : child);
  }
  return element;
}

/** @type {(tag: string, attributes: Attributes, ...children: (Child | Child[])[]) => Element} */
export const h = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);

/** @type {typeof h} */
export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** A link for an http(s) URL, and text for anything else. @param {string} url @param {string} label */
export const link = (url, label) =>
  /^https?:\/\//i.test(url) ? h("a", { href: url, rel: "noreferrer", target: "_blank" }, label) : url;

/** Sets `quoted commands` as code. @param {string} text */
export const prose = (text) =>
  text.split(/`([^`\n]+)`/).map((part, n) => (n % 2 ? h("code", {}, part) : part));

/** @param {string} text */
export const note = (text) => h("p", { class: "note" }, prose(text));

/** A word that the style sheet colours by its meaning. @param {string} word @param {Attributes} [more] */
export const badge = (word, more) =>
  h("span", { class: "badge", "data-tone": word, ...more }, word.replaceAll("_", " "));

/** @param {string} id @param {string} title @param {(Child | Child[])[]} children */
export const panel = (id, title, ...children) =>
  h("section", { id, class: "panel" }, h("h2", {}, title), ...children);

/**
 * Changes only what differs, so that focus, selection, scrolling and opened details outlast an update.
 * @param {Node} parent @param {Node[]} wanted
 */
export function update(parent, wanted) {
  const present = [...parent.childNodes];
  present.slice(wanted.length).forEach((node) => node.remove());
  wanted.forEach((fresh, place) => {
    const old = present[place];
    if (!old) return void parent.appendChild(fresh);
    if (old.isEqualNode(fresh)) return;
    const alike = old instanceof Element && fresh instanceof Element && old.tagName === fresh.tagName;
    if (!alike || old.id !== fresh.id) return old.replaceWith(fresh);
    for (const name of old.getAttributeNames()) {
      if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
    }
    for (const { name, value } of fresh.attributes) {
      if (name !== "open") old.setAttribute(name, value);
    }
    update(old, [...fresh.childNodes]);
  });
}
