// @ts-check
// One item: where it stands, what happened, and what it changed.

import { get } from "./api.js";
import { badge, h, link, note, panel, prose } from "./dom.js";
import { ago, compact, dollars, duration, source, waiting } from "./format.js";

/** @typedef {import("./api.js").Item} Item */
/** @typedef {import("./api.js").Entry} Entry */
/** @typedef {import("./api.js").Diff | string} DiffOrError */

const MOST_DIFF_LINES = 5000;

/** How the timeline colours the entries that carry no verdict of their own. @type {Record<string, string>} */
const TONES = {
  turn_start: "running",
  converged: "pass",
  approved: "pass",
  published: "proposed",
  feedback_sent: "held",
  postponed: "held",
  held: "held",
  budget_exceeded: "fail",
  job_lost: "fail",
  signature: "fail",
  stuck_detected: "fail",
  tamper_detected: "fail",
};

/** @param {string} id @returns {import("./api.js").View<Item & { diff: DiffOrError }>} */
export function item(id) {
  let log = { from: 0, entries: /** @type {Entry[]} */ ([]) };
  let change = { tree: "", diff: /** @type {DiffOrError} */ ("") };
  return {
    async load() {
      const skip = log.from + log.entries.length;
      const fresh = /** @type {Item} */ (await get(`items/${id}?skip=${skip}`));
      const { from, entries, details } = fresh;
      log = from === skip ? { ...log, entries: [...log.entries, ...entries] } : { from, entries };
      if (details.tree !== change.tree) {
        change = await get(`items/${id}/diff`).then(
          (diff) => ({ tree: details.tree, diff }),
          (error) => ({ tree: "", diff: error.message }),
        );
      }
      return { ...fresh, ...log, diff: change.diff };
    },
    draw: ({ card, details, from, entries, diff }) => [
      h(
        "div",
        { class: "heading" },
        h("p", { class: "note" }, `${source(card)} · ${card.purpose ?? card.lane} · ${ago(card.updated_at)}`),
        h("h1", {}, card.title),
      ),
      h(
        "div",
        { class: "panel standing", "data-tone": card.state },
        badge(card.state, { id: "state" }),
        card.reason && h("p", { class: "text" }, prose(card.reason)),
        card.waiting_for && h("p", { class: "waiting" }, prose(waiting(card))),
      ),
      h(
        "div",
        { class: "split" },
        h(
          "div",
          { class: "stack" },
          panel(
            "timeline",
            "Timeline",
            from > 0 && note(`[cut: ${from} earlier entries] \`gantry items log ${id}\` has them all.`),
            h(
              "ol",
              {},
              entries.map((entry, n) => event(entry, from + n, entries[n - 1])),
            ),
          ),
          panel("diff", "Change", patch(id, diff)),
        ),
        h("aside", { class: "stack" }, summary(card, details)),
      ),
    ],
  };
}

/** @param {import("./api.js").Card} card @param {import("./api.js").Details} details */
function summary(card, details) {
  /** @param {string} hash */
  const commit = (hash) => hash && h("code", { title: hash }, hash.slice(0, 12));
  const url = details.pull_request;
  const facts = Object.entries({
    "Pull request": url && link(url, `#${url.split("/").at(-1)}`),
    Outcome: details.outcome?.replaceAll("_", " "),
    Turns: String(card.turns),
    Cost: dollars(card.cost_usd),
    Tokens: compact(card.tokens),
    Model: details.model,
    Branch: details.branch && h("code", {}, details.branch),
    Commit: commit(details.commit),
    Base: commit(details.base_commit),
    Policy: commit(details.policy_commit),
    Harness: commit(details.harness_commit),
    "Submitted by": details.submitted_by,
    Item: h("code", {}, card.id),
  }).flatMap(([name, value]) => (value ? [h("dt", {}, name), h("dd", {}, value)] : []));
  const holds = h(
    "ul",
    { class: "verdicts" },
    details.held.map((why) => h("li", {}, badge("held"), why)),
  );
  const checks = verdicts(details.checks, (check) => [
    check.status,
    check.name + (check.as_is ? "" : ", with the base's tests and settings"),
  ]);
  return [
    details.held.length > 0 && panel("holds", "Holds", holds),
    details.checks.length > 0 && panel("checks", "Checks", checks),
    panel("facts", "Record", h("dl", {}, facts)),
    details.body && panel("ticket", "Ticket", h("p", { class: "text" }, details.body)),
  ];
}

/**
 * A list of words with what each is about. A string in it marks a cut.
 * @template {object} T @param {(T | string)[]} list @param {(each: T) => string[]} describe
 */
function verdicts(list, describe) {
  const rows = list.map((each) => {
    const [word, subject] = typeof each === "string" ? ["", each] : describe(each);
    return h("li", {}, word && badge(word), h("span", {}, prose(subject)));
  });
  return h("ul", { class: "verdicts" }, rows);
}

/** @param {Entry} entry @param {number} place @param {Entry | undefined} previous */
function event({ time, type, message, data }, place, previous) {
  /** @param {string} name @param {string | undefined} text */
  const folded = (name, text) => text && h("details", {}, h("summary", {}, name), h("pre", {}, text));
  /** @type {{ path: string, decision: string, findings?: { detail: string }[] }[] | undefined} */
  const paths = data.paths;
  /** @type {{ criterion: string, pass: boolean, reason: string }[] | undefined} */
  const findings = data.findings;
  const reviewed = findings && (findings.some((it) => it.pass === false) ? "fail" : "pass");
  const ci = type === "ci" ? (data.trigger ? "fail" : "pass") : undefined;
  const tone = data.decision ?? data.status ?? data.state ?? reviewed ?? ci ?? TONES[type] ?? false;
  const job = [data.wall_ms && duration(data.wall_ms / 1000), data.model, data.worker].filter(Boolean);
  const when = new Date(time);
  const isNewDay = when.toDateString() !== new Date(previous?.time ?? Date.now()).toDateString();
  const day = isNewDay && `\n${when.toLocaleDateString([], { month: "short", day: "numeric" })}`;
  return h(
    "li",
    { id: `entry-${place}`, "data-tone": tone, "data-type": type },
    h("time", { title: when.toLocaleString() }, when.toLocaleTimeString([], { hourCycle: "h23" }), day),
    h(
      "div",
      {},
      h("p", { class: "text" }, message),
      "wall_ms" in data && h("p", { class: "note", title: data.image }, job.join(" · ")),
      folded("Prompt", data.prompt),
      folded("Feedback", data.feedback),
      folded("Guidance", data.guidance),
      paths &&
        verdicts(paths, (it) => [it.decision, [it.path, it.findings?.[0].detail].filter(Boolean).join(": ")]),
      findings && verdicts(findings, (it) => [it.pass ? "pass" : "fail", `${it.criterion} — ${it.reason}`]),
    ),
  );
}

/** @param {string} id @param {DiffOrError} diff */
function patch(id, diff) {
  if (typeof diff === "string") return [note(`The change cannot be read: ${diff}`)];
  if (!diff.text) return [note("Nothing has changed.")];
  const lines = diff.text.replace(/\n$/, "").split(/\r?\n/);
  const files = lines
    .slice(0, MOST_DIFF_LINES)
    .join("\n")
    .split(/(?<=^|\n)diff --git /)
    .slice(1);
  const isCut = diff.cut || lines.length > MOST_DIFF_LINES;
  return [...files.map(file), isCut && note(`[cut] \`gantry items diff ${id}\` has the whole change.`)];
}

/** @param {string} text One file's patch, after `diff --git `. */
function file(text) {
  const [names, ...lines] = text.replace(/\n$/, "").split("\n");
  const binary = lines.indexOf("GIT binary patch");
  if (binary >= 0) lines.splice(binary, Infinity, "binary content");
  const firstHunk = lines.findIndex((line) => line.startsWith("@@"));
  const rows = lines.map((line, n) => {
    const inHunk = firstHunk >= 0 && n >= firstHunk;
    if (!inHunk && /^(index|---|\+\+\+) /.test(line)) return null;
    const kind = inHunk ? { "+": "added", "-": "removed", " ": "same" }[line[0]] : undefined;
    return h("span", { class: kind ?? "about" }, line);
  });
  // Renames are not looked for, so both names are the same.
  const name = names.slice((names.length + 1) / 2).replace(/^("?)b\//, "$1");
  return h("details", { open: "" }, h("summary", {}, h("code", {}, name)), h("pre", {}, rows));
}
