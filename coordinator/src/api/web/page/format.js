// @ts-check
// Numbers and times, as people read them.

/** @param {number} amount */
export const compact = (amount) => amount.toLocaleString("en", { notation: "compact" });

/** @param {number} count @param {string} noun */
export const plural = (count, noun) => `${compact(count)} ${noun}${count === 1 ? "" : "s"}`;

/** @param {?number} cost */
export const dollars = (cost) =>
  cost === null ? "unknown" : `$${cost.toFixed(cost > 0 && cost < 0.01 ? 4 : 2)}`;

/** @param {number} seconds */
export function duration(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 60) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  if (seconds < 3600) return `${Math.round(seconds / 60)} min`;
  if (seconds < 172_800) return `${Math.round(seconds / 3600)} h`;
  return `${Math.round(seconds / 86_400)} days`;
}

/** @param {number} time */
export function ago(time) {
  const seconds = (Date.now() - time) / 1000;
  return seconds < 60 ? "just now" : `${duration(seconds)} ago`;
}

/** What an item waits for, with any deadline in local time. @param {import("./api.js").Card} card */
export function waiting(card) {
  /** @param {string} time */
  const local = (time) => new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  return `Waits for ${card.waiting_for.replace(/\d{4}-\d\d-\d\dT[\d:.]+Z/g, local)}`;
}

/** @param {import("./api.js").Card} card */
export const source = (card) => card.repository + (card.ticket ? `#${card.ticket}` : "");
