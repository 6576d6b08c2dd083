// The list of requests, and which one the timeline shows.
// That is the one in the address (#id or #id/index), or else the first in the list.
// Without an index, it is the slowest prompt of a batch.

import { get } from "./api.js";
import { $, count, duration, element, setText, stackedBar } from "./dom.js";
import { describeOrigins, showNotice, showTimeline } from "./timeline.js";

const rows = new Map(); // by request id
let selected = null; // the details that the timeline shows
let mustReveal = Boolean(location.hash); // the timeline was asked for, and may be off screen
let refreshes = 0; // a reply is dropped if a later refresh has begun

export async function refreshRequests() {
  const refresh = ++refreshes;
  try {
    const { requests } = await get(`admin/requests?order=${$("order").value}`);
    const { request, notice } = await findSelected(requests);
    if (refresh !== refreshes) return;
    selected = request;
    showRows(requests);
    if (request) showTimeline(request);
    else showNotice(notice);
    if (mustReveal) revealTimeline();
  } catch (error) {
    if (refresh === refreshes) showRunningAsUnknown();
    throw error;
  }
}

// Only once the cards above it are there, since they push it down.
function revealTimeline() {
  if ($("cluster").hidden) return;
  mustReveal = false;
  $("timeline").scrollIntoView({ block: "nearest" });
}

function unescaped(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text; // typed by hand, with a bare %
  }
}

// Returns the details of the selected request, or a notice that says why there are none.
async function findSelected(requests) {
  const [linkedId, linkedIndex] = location.hash.slice(1).split("/");
  const wanted = linkedId ? { id: unescaped(linkedId), index: linkedIndex || undefined } : requests[0];
  if (!wanted) return { notice: "Send a message, or any request, to see where its time goes." };
  // The browser would take these for steps in the path, and fetch something else.
  if ([".", ".."].includes(wanted.id)) return { notice: "That is not a request's id." };
  try {
    const query = new URLSearchParams(wanted.index === undefined ? {} : { index: wanted.index });
    const request = await get(`admin/requests/${encodeURIComponent(wanted.id)}?${query}`);
    return request.outcome === "refused" ? { notice: request.verdict } : { request };
  } catch (error) {
    if (![400, 404, 409].includes(error.status)) throw error;
    return { notice: error.message };
  }
}

// Without an answer from the server, nobody knows whether a request still runs.
function showRunningAsUnknown() {
  for (const cell of $("request-rows").querySelectorAll(".running")) setText(cell, "unknown");
  if (selected && !selected.outcome) showTimeline({ ...selected, outcome: "unknown" });
}

// Rows are kept and never moved without need, so that the keyboard's focus survives a refresh.
function showRows(requests) {
  const listed = new Set(requests.map((request) => request.id));
  for (const [id, row] of rows) {
    if (!listed.has(id)) {
      row.remove();
      rows.delete(id);
    }
  }
  const body = $("request-rows");
  const focused = body.contains(document.activeElement) && document.activeElement;
  requests.forEach((request, place) => {
    if (!rows.has(request.id)) rows.set(request.id, newRow(request));
    const row = rows.get(request.id);
    fillRow(row, request);
    if (body.children[place] !== row) body.insertBefore(row, body.children[place] ?? null);
  });
  if (focused) focused.focus({ preventScroll: true });
}

const shortId = (id) => id.split("-").at(-1).slice(0, 8);

function newRow({ id, prompts }) {
  const link = element("a", "", shortId(id));
  if (prompts > 1) link.append(` ×${prompts}`);
  return element("tr", "", element("td", "", link));
}

function fillRow(row, request) {
  const link = row.querySelector("a");
  link.href = request.prompts > 1 ? `#${request.id}/${request.index}` : `#${request.id}`;
  link.title = `${request.id}, at ${new Date(request.arrived * 1000).toLocaleTimeString()}, on router ${request.router}`;
  link.ariaCurrent = String(request.id === selected?.id);

  const prompt = element("td", "number wide", count(request.prompt_tokens));
  if (request.cached_tokens) {
    prompt.prepend(element("span", "muted", `(${count(request.cached_tokens)} cached) `));
    prompt.title = describeOrigins(request);
  }
  const outcome = request.outcome ?? "running";
  while (row.cells.length > 1) row.deleteCell(-1);
  row.append(
    prompt,
    element("td", "number wide", count(request.completion_tokens)),
    element("td", "number", duration(request.first_token_seconds)),
    element("td", "number", duration(request.seconds)),
    element("td", "wide", stackedBar(request.phases, duration)),
    element("td", outcome, outcome),
  );
}

$("find").addEventListener("submit", (event) => {
  event.preventDefault();
  // An id that was copied from the list may have the size of its batch after it.
  const id = $("find-id").value.trim().replace(/\s+×\d+$/, "");
  location.hash = encodeURIComponent(id);
  mustReveal = true;
});
addEventListener("hashchange", () => {
  mustReveal = true;
});
$("prompt-index").addEventListener("change", ({ target }) => {
  if (target.reportValidity()) location.hash = `${selected.id}/${target.value}`;
});
$("request-rows").addEventListener("click", ({ target }) => {
  if (target.closest("a")) revealTimeline();
});
