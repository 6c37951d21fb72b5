// @ts-check
// Picks the view for the address, and keeps it up to date.

import { Refusal, hasToken, keepToken } from "./api.js";
import { board } from "./board.js";
import { h, note, update } from "./dom.js";
import { item } from "./item.js";
import { stats } from "./stats.js";
import { workers } from "./workers.js";

const main = /** @type {HTMLElement} */ (document.querySelector("main"));
const connection = /** @type {HTMLElement} */ (document.getElementById("connection"));

/** Grows with each change of address, which ends the loop of the view before. */
let visit = 0;

/** @returns {{ tab: string, view: import("./api.js").View<any>, every: number }} */
function route() {
  const [path, query] = location.hash.split("?");
  const id = path.match(/^#\/items\/([\w-]+)$/)?.[1];
  if (path === "#/stats") return { tab: path, view: stats(new URLSearchParams(query)), every: 10_000 };
  if (path === "#/workers") return { tab: path, view: workers, every: 2000 };
  return { tab: "#/", view: id ? item(id) : board, every: 1000 };
}

/** @param {string} word */
function setConnection(word) {
  if (connection.textContent !== word) connection.textContent = connection.dataset.tone = word;
}

function askForToken() {
  const input = /** @type {HTMLInputElement} */ (h("input", { type: "password", required: "" }));
  const form = h(
    "form",
    { class: "panel" },
    h("h1", {}, "Open the board"),
    note("Follow the link that `gantry up` prints, or give a token. It stays in this tab."),
    hasToken() && h("p", { role: "alert", "data-tone": "error" }, "That token was not accepted."),
    h("label", {}, "Token", input),
    h("button", {}, "Open"),
  );
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    keepToken(input.value);
    show();
  });
  setConnection("");
  main.replaceChildren(form);
  input.focus();
}

/** @param {Element[]} content */
function draw(content) {
  const focused = document.activeElement;
  update(main, content);
  // A card that has moved takes the focus along, and a new page takes it from a link that has gone.
  if (focused && !focused.isConnected) {
    (document.getElementById(focused.id) ?? main).focus({ preventScroll: true });
  }
  document.title = `${main.querySelector("h1")?.textContent} · Gantry`;
}

async function show() {
  const mine = ++visit;
  if (location.hash.startsWith("#token=")) {
    keepToken(location.hash.slice("#token=".length));
    history.replaceState(null, "", "#/");
  }
  if (!hasToken()) return askForToken();
  const { tab, view, every } = route();
  for (const anchor of document.querySelectorAll("header a")) {
    anchor.ariaCurrent = anchor.getAttribute("href") === tab ? "page" : null;
  }
  let drawn = "";
  while (mine === visit) {
    try {
      const data = await view.load();
      if (mine !== visit) return;
      // Ages change with the minute, even when nothing else does.
      const version = JSON.stringify([data, new Date().getMinutes()]);
      if (version !== drawn) draw(view.draw(data));
      if (!drawn) scrollTo(0, 0);
      drawn = version;
      setConnection("live");
    } catch (error) {
      if (mine !== visit) return;
      if (error instanceof Refusal && error.status === 401) return askForToken();
      const isFinal = error instanceof Refusal && error.status < 500 && error.status !== 429;
      if (isFinal || !drawn)
        draw([h("h1", {}, "Nothing to show"), note(/** @type {Error} */ (error).message)]);
      setConnection(isFinal ? "" : "reconnecting");
      if (isFinal) return;
    }
    await new Promise((wake) => setTimeout(wake, every));
    // A hidden tab gets no frames, so it asks for nothing.
    await new Promise(requestAnimationFrame);
  }
}

addEventListener("hashchange", show);
show();
