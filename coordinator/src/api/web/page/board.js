// @ts-check
// Every item in flight, with those that need a person first.

import { get } from "./api.js";
import { badge, h, note, prose } from "./dom.js";
import { ago, dollars, plural, source, waiting } from "./format.js";

/** @type {import("./api.js").View<import("./api.js").Board>} */
export const board = {
  load: () => get("board"),
  draw(columns) {
    /** @param {string} id @param {string} title @param {string} whenEmpty */
    const column = (id, title, whenEmpty) => {
      const { count, cards } = columns[id];
      return h(
        "section",
        { id, class: "column", "data-tone": id },
        h("h2", {}, title, h("span", { class: "count" }, count.toLocaleString("en"))),
        cards.length ? h("div", { class: "cards" }, cards.map(card)) : h("p", { class: "empty" }, whenEmpty),
        count > cards.length && note(`The newest ${cards.length}. \`gantry items ls\` has the rest.`),
      );
    };
    return [
      h("h1", { class: "unseen" }, "Board"),
      h(
        "div",
        { class: "attention" },
        column("stopped", "Needs a decision", "Nothing waits for a decision"),
        column("review", "Ready for review", "Nothing waits for a review"),
      ),
      h(
        "div",
        { class: "flow" },
        column("ready", "Queued", "Nothing is queued"),
        column("running", "Running", "Nothing is running"),
        column("proposed", "Proposed", "Nothing is proposed"),
        column("finished", "Finished", "Nothing has finished"),
      ),
    ];
  },
};

/** @param {import("./api.js").Card} item */
function card(item) {
  const cost = item.cost_usd === null ? "cost unknown" : dollars(item.cost_usd);
  const facts = [
    item.purpose,
    item.lane,
    item.turns > 0 && plural(item.turns, "turn"),
    item.tokens > 0 && cost,
  ];
  const columnSaysState = ["ready", "running", "proposed", "in_review"].includes(item.state);
  return h(
    "a",
    { id: item.id, class: "card", href: `#/items/${item.id}` },
    h("p", { class: "meta" }, h("span", {}, source(item)), h("time", {}, ago(item.updated_at))),
    h("h3", {}, item.title),
    item.reason && h("p", { class: "reason" }, prose(item.reason)),
    item.waiting_for && h("p", { class: "waiting" }, prose(waiting(item))),
    h(
      "p",
      { class: "meta" },
      h("span", {}, facts.filter(Boolean).join(" · ")),
      item.holds > 0 && badge("held"),
      !columnSaysState && badge(item.state),
    ),
  );
}
