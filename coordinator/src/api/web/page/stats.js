// @ts-check
// Yield, cost and failures.

import { get } from "./api.js";
import { h, note, panel, svg } from "./dom.js";
import { compact, dollars, duration } from "./format.js";

/** @typedef {import("./api.js").Figures} Figures */
/** @typedef {import("./api.js").Row} Row */

/** @param {?number} value @param {(value: number) => string} show */
const orDash = (value, show) => (value === null ? "–" : show(value));

/** @type {Record<string, (figures: Figures) => string>} */
const HEADLINES = {
  "Merged a day": (it) => it.merged_per_day.toFixed(2),
  "Cost per merge": (it) => (it.cost_usd === null ? "unknown" : orDash(it.cost_per_merged_usd, dollars)),
  Yield: (it) => orDash(it.yield, (share) => `${Math.round(share * 100)}%`),
  "Turns per item": (it) => orDash(it.turns_per_item, (turns) => turns.toFixed(1)),
  "Time to proposal": (it) => orDash(it.seconds_to_proposal, duration),
};

/** @type {typeof HEADLINES} */
const COLUMNS = {
  Items: (it) => compact(it.items),
  Proposed: (it) => compact(it.proposed),
  Merged: (it) => compact(it.merged),
  Cost: (it) => dollars(it.cost_usd),
  ...HEADLINES,
};

/** @param {URLSearchParams} query @returns {import("./api.js").View<import("./api.js").Stats>} */
export function stats(query) {
  const asked = { days: "30", by: "lane", ...Object.fromEntries(query) };
  /** @param {"days" | "by"} name @param {string[]} values @param {(value: string) => string} label */
  const choice = (name, values, label) => {
    const options = values.map((value) => {
      const href = `#/stats?${new URLSearchParams({ ...asked, [name]: value })}`;
      return h("a", { href, "aria-current": asked[name] === value && "true" }, label(value));
    });
    return h("nav", { class: "choice", "aria-label": name }, options);
  };
  return {
    load: () => get(`stats?${new URLSearchParams(asked)}`),
    draw: ({ total, groups, days, failures }) => [
      h(
        "div",
        { class: "heading row" },
        h("h1", {}, "Statistics"),
        choice("by", ["lane", "model", "harness"], (by) => `By ${by}`),
        choice("days", ["7", "30", "90", "365"], (days) => `${days} days`),
      ),
      h(
        "dl",
        { class: "tiles" },
        Object.entries(HEADLINES).map(([name, show]) =>
          h("div", { class: "panel" }, h("dt", {}, name), h("dd", {}, show(total))),
        ),
      ),
      h(
        "div",
        { class: "charts" },
        panel(
          "merged",
          `Merged pull requests: ${compact(total.merged)}`,
          chart(days, (it) => it.merged, compact),
        ),
        panel(
          "cost",
          `Cost: ${dollars(total.cost_usd)}`,
          chart(days, (it) => it.cost_usd, dollars),
        ),
      ),
      panel("groups", `By ${asked.by}`, groups.length ? table(asked.by, groups) : note("Nothing has run.")),
      panel("failures", "Top failures", failures.length ? ranking(failures) : note("Nothing has failed.")),
    ],
  };
}

/**
 * A bar for each day. An unknown value is an outline of full height, so that it never reads as zero.
 * @param {Row[]} days @param {(day: Row) => ?number} measure @param {(value: number) => string} show
 */
function chart(days, measure, show) {
  const most = Math.max(...days.map((day) => measure(day) ?? 0)) || 1;
  const step = 10 ** Math.floor(Math.log10(most));
  // An even number of steps, so that the middle line has a round number too.
  const top = Math.ceil(most / step / 2) * step * 2;
  const width = 100 / days.length;
  const bars = days.map((day, n) => {
    const value = measure(day);
    const height = ((value ?? top) / top) * 100;
    const box = {
      x: `${(n + 0.15) * width}%`,
      y: `${100 - height}%`,
      width: `${0.7 * width}%`,
      height: `${height}%`,
    };
    const label = svg("title", {}, `${day.name}: ${value === null ? "unknown" : show(value)}`);
    return svg("rect", { ...box, rx: 2, class: value === null && "unknown" }, label);
  });
  const lines = ["0%", "50%", "100%"].map((y) => svg("line", { x1: 0, x2: "100%", y1: y, y2: y }));
  /** @param {string} kind @param {string[]} labels */
  const axis = (kind, labels) =>
    h(
      "div",
      { class: kind },
      labels.map((label) => h("span", {}, label)),
    );
  return h(
    "figure",
    {},
    axis("scale", [top, top / 2, 0].map(show)),
    svg("svg", { role: "group", "aria-label": "A bar for each day" }, lines, bars),
    axis("dates", [days[0].name, "today (UTC)"]),
  );
}

/** @param {string} by @param {Row[]} groups */
function table(by, groups) {
  const head = [by[0].toUpperCase() + by.slice(1), ...Object.keys(COLUMNS)];
  const rows = groups.map((group) => {
    const cells = Object.values(COLUMNS).map((show) => h("td", {}, show(group)));
    return h("tr", {}, h("th", { scope: "row" }, group.name), cells);
  });
  const header = h(
    "thead",
    {},
    h(
      "tr",
      {},
      head.map((name) => h("th", { scope: "col" }, name)),
    ),
  );
  return h("div", { class: "scrolls", tabindex: 0 }, h("table", {}, header, h("tbody", {}, rows)));
}

/** @param {import("./api.js").Stats["failures"]} failures */
function ranking(failures) {
  const rows = failures.map(({ signature, count }) => {
    const bar = h("progress", { value: count, max: failures[0].count, "aria-hidden": "true" });
    return h("li", {}, h("code", {}, signature), bar, h("span", {}, compact(count)));
  });
  return h("ol", { class: "ranking" }, rows);
}
