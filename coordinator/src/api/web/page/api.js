// @ts-check
// The coordinator's data, and the token that opens it.

/**
 * @typedef {{ id: string, state: string, purpose: ?string, title: string, reason: string,
 *   waiting_for: string, repository: string, ticket: ?number, lane: string, turns: number, holds: number,
 *   tokens: number, cost_usd: ?number, updated_at: number }} Card
 * @typedef {Record<string, { count: number, cards: Card[] }>} Board
 * @typedef {{ body: string, tree: string, outcome: ?string, held: string[], model: string, branch: string,
 *   commit: string, pull_request: string, base_commit: string, policy_commit: string, harness_commit: string,
 *   submitted_by: string, checks: ({ name: string, status: string, as_is: boolean } | string)[] }} Details
 * @typedef {{ time: number, type: string, turn: number, message: string, data: Record<string, any> }} Entry
 * @typedef {{ card: Card, details: Details, from: number, entries: Entry[] }} Item
 * @typedef {{ text: string, cut: boolean }} Diff
 * @typedef {{ name: string, slots: number, busy: number, paused: string, offers: string[] }} Worker
 * @typedef {{ items: number, proposed: number, merged: number, declined: number, turns: number,
 *   tokens: number, cost_usd: ?number, cost_per_merged_usd: ?number, merged_per_day: number, yield: ?number,
 *   turns_per_item: ?number, seconds_to_proposal: ?number }} Figures
 * @typedef {Figures & { name: string }} Row
 * @typedef {{ total: Figures, groups: Row[], days: Row[],
 *   failures: { signature: string, count: number }[] }} Stats
 */

/**
 * A page. It is loaded again and again, and drawn when what was loaded has changed.
 * @template T
 * @typedef {{ load: () => Promise<T>, draw: (data: T) => Element[] }} View
 */

export class Refusal extends Error {
  /** @param {number} status @param {string} message */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const hasToken = () => Boolean(sessionStorage.getItem("token"));

/** Keeps what a header can carry. @param {string} token */
export const keepToken = (token) => sessionStorage.setItem("token", token.replace(/[^ -~]/g, "").trim());

/** @param {string} path @returns {Promise<any>} */
export async function get(path) {
  const response = await fetch(`api/${path}`, {
    headers: { authorization: `Bearer ${sessionStorage.getItem("token")}` },
    signal: AbortSignal.timeout(30_000),
  });
  if (!response.ok) throw new Refusal(response.status, await response.text());
  return response.json();
}
