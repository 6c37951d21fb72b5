// @ts-check
// The machines that take jobs.

import { get } from "./api.js";
import { badge, h, note } from "./dom.js";
import { plural } from "./format.js";

/** @type {import("./api.js").View<import("./api.js").Worker[]>} */
export const workers = {
  load: () => get("workers"),
  draw: (all) => [
    h("div", { class: "heading" }, h("h1", {}, "Workers")),
    all.length
      ? h("div", { class: "cards" }, all.map(worker))
      : note("None is connected. Start `gantry worker`."),
  ],
};

/** @param {import("./api.js").Worker} worker */
function worker({ name, slots, busy, paused, offers }) {
  const use = `${busy} of ${plural(slots, "slot")} busy`;
  return h(
    "section",
    { class: "panel worker" },
    h("h2", {}, name, badge(paused ? "paused" : busy ? "running" : "idle")),
    h("progress", { value: busy, max: slots, "aria-label": use }),
    note(use),
    paused && h("p", {}, `Takes no jobs: ${paused}`),
    h(
      "p",
      { class: "offers" },
      offers.map((offer) => h("code", {}, offer)),
    ),
  );
}
