// One request: its verdict, its phases, and a lane for each stage and transfer that its chunks passed.

import { $, count, duration, element, percent, plural, setText } from "./dom.js";

const MOST_TICKS = 7;
const WAITS = {
  prefill: "waiting for prefill",
  decode_memory: "waiting for decode's memory",
  link: "waiting for a link",
  prefix: "waiting for a prefix that is being computed or loaded",
  down: "waiting for a pipeline that is down",
  queue: "waiting for its turn",
  retry: "waiting for its turn to retry",
};
const ORIGINS = {
  pool: "its own pool",
  pipeline: "another pipeline",
  waited: "a request that it waited for",
  host: "host memory",
  folder: "the folder",
};
const OUTCOMES = {
  running: { label: "running", tone: "neutral" },
  unknown: { label: "last seen running", tone: "neutral" },
  stop: { label: "finished", tone: "good" },
  length: { label: "reached its token limit", tone: "good" },
  aborted: { label: "aborted by the client", tone: "neutral" },
  error: { label: "failed", tone: "" },
};

let shown = null;

export function showNotice(text) {
  shown = null;
  setText($("verdict"), text);
  for (const id of ["request-id", "origin"]) setText($(id), "");
  for (const id of ["outcome", "detail", "prompt-choice"]) $(id).hidden = true;
}

export function showTimeline(request) {
  if (JSON.stringify(request) === JSON.stringify(shown)) return;
  shown = request;
  setText($("verdict"), request.verdict);
  setText($("request-id"), request.id);
  const clientsId = request.client_request_id && `X-Request-Id ${request.client_request_id}`;
  setText($("origin"), [`router ${request.router}`, clientsId].filter(Boolean).join(" · "));

  const { label, tone } = OUTCOMES[request.outcome ?? "running"];
  setText($("outcome"), label);
  $("outcome").className = `badge ${tone}`;
  $("outcome").hidden = false;

  $("detail").hidden = false;
  $("prompt-choice").hidden = request.prompts === 1;
  $("prompt-index").max = request.prompts - 1;
  if (document.activeElement !== $("prompt-index")) $("prompt-index").value = request.index;
  const cut = request.timeline_truncated ? " (later ones were not kept)" : "";
  setText($("events-title"), `${plural(request.timeline.length, "event")}${cut}`);
  drawLanes();
  drawEvents();
}

export function describeOrigins(request) {
  const found = Object.entries(request.cached_from).filter(([, tokens]) => tokens);
  return found.map(([origin, tokens]) => `${count(tokens)} from ${ORIGINS[origin]}`).join(", ");
}

function tokenRange(mark) {
  if (mark.start === undefined) return `the resume point at token ${count(mark.end)}`;
  return `tokens ${count(mark.start)}–${count(mark.end - 1)}`;
}

function describe(mark) {
  switch (mark.event) {
    case "waiting": return WAITS[mark.cause];
    case "granted": return `granted, from token ${count(mark.start)}`;
    case "admitted": return `admitted, with ${plural(mark.cached, "token")} cached`;
    case "reused": return `${plural(mark.tokens, "cached token")} from ${ORIGINS[mark.origin]}`;
    case "fetching": return "asked to send the prefix that it has";
    case "moved": return "left for a pipeline that is reading the same prefix";
    case "reading": return "began to read the prompt";
    case "computed": return `chunk ${mark.chunk}: stage ${mark.stage} computed ${tokenRange(mark)}`;
    case "transfer": return `chunk ${mark.chunk}: transfer of ${tokenRange(mark)}`;
    case "resumable":
    case "committed": return `chunk ${mark.chunk}: committed ${tokenRange(mark)}`;
    case "fetched": return `chunk ${mark.chunk}: committed ${tokenRange(mark)}, fetched from decode`;
    case "closed":
      if (mark.cause === "outgrown") return "passed LongRoPE's original context";
      return mark.cause === "preempted" ? "preempted" : `an attempt failed (${mark.cause})`;
    case "lost": return mark.crashed ? "the pipeline crashed" : "the pipeline was retired";
    case "ended": return OUTCOMES[mark.outcome].label;
    default: return mark.event;
  }
}

// Named tracks of bars, on one axis from 0 to `width` seconds.
class Lanes {
  constructor(width) {
    this.width = width;
    this.tracks = new Map();
  }

  // Returns the bar, or null if it lies beyond the axis.
  addBar({ lane, className, time, until = time, label = "", title }) {
    if (time > this.width) return null;
    const from = Math.max(time, 0);
    const to = Math.min(until, this.width);
    const bar = element("div", `bar ${className}`, element("span", "", label));
    bar.style.left = `min(${percent(from, this.width)}, 100% - 5px)`;
    bar.style.width = percent(Math.max(to - from, 0), this.width);
    bar.title = until > time ? `${title}: ${duration(until - time)}` : `${title}, at ${duration(time)}`;

    if (!this.tracks.has(lane)) this.tracks.set(lane, element("div", "track"));
    return this.tracks.get(lane).appendChild(bar);
  }

  // The cells of a two-column grid: a name and a track for each lane, and then the axis.
  cells() {
    const rows = [...this.tracks].flatMap(([name, track]) => [element("span", "muted", name), track]);
    return [...rows, element("span", ""), axis(this.width)];
  }
}

function drawLanes() {
  const { course, timeline, seconds, first_token_seconds: firstToken } = shown;
  const zoomed = $("zoom").checked && firstToken;
  const lanes = new Lanes((zoomed ? firstToken : seconds) || 1);
  const marksOf = (...events) => timeline.filter((mark) => events.includes(mark.event));

  function addChunk(mark, { lane, className, label = mark.chunk }) {
    const bar = lanes.addBar({ lane, className, time: mark.time, until: mark.until, label, title: describe(mark) });
    if (bar) bar.dataset.chunk = mark.chunk;
  }

  for (const { phase, cause, time, until } of visibleSpans(course, lanes.width)) {
    const label = WAITS[cause] ?? phase;
    lanes.addBar({ lane: "request", className: phase, time, until, label, title: label });
  }
  for (const mark of marksOf("computed")) {
    const className = mark.chunk % 2 ? "chunk prefill" : "chunk prefill even";
    addChunk(mark, { lane: `${mark.pipeline} stage ${mark.stage}`, className });
  }
  for (const mark of marksOf("transfer")) {
    addChunk(mark, { lane: `transfer to ${mark.pipeline}`, className: "chunk transfer" });
  }
  for (const mark of marksOf("committed", "fetched", "resumable")) {
    addChunk(mark, { lane: `${mark.pipeline} commits`, className: "commit", label: "" });
  }
  for (const mark of marksOf("lost", "closed")) {
    const className = mark.cause === "preempted" ? "preemption" : "retry";
    const title = `${mark.pipeline}: ${describe(mark)}`;
    lanes.addBar({ lane: "attempts closed", className, time: mark.time, title });
  }
  $("lanes").replaceChildren(...lanes.cells());
  drawLegend();
}

function drawLegend() {
  const phases = Object.entries(shown.phases).filter(([, seconds]) => seconds > 0);
  const items = phases.map(([phase, seconds]) => element("li", phase, `${phase} ${duration(seconds)}`));
  const commits = $("lanes").querySelectorAll(".commit").length;
  const cut = shown.timeline_truncated ? ", and more that were not kept" : "";
  items.push(element("li", "commit", `${plural(commits, "commit")}${cut}`));
  if (shown.cached_tokens) items.push(element("li", "", `cached: ${describeOrigins(shown)}`));
  $("legend").replaceChildren(...items);
}

// A span too thin to see joins the one before it, so that the pauses between steps do not shred a phase.
function visibleSpans(course, width) {
  const spans = [];
  for (const span of course.filter(({ time }) => time < width)) {
    const last = spans.at(-1);
    const tooThin = span.until - span.time < width / 1000;
    const sameAsLast = last?.phase === span.phase && last?.cause === span.cause;
    if (sameAsLast || (last && tooThin)) {
      last.until = span.until;
    } else {
      spans.push({ ...span });
    }
  }
  return spans;
}

function axis(width) {
  const power = 10 ** Math.floor(Math.log10(width / MOST_TICKS));
  const step = power * [1, 2, 5, 10].find((factor) => width / (power * factor) <= MOST_TICKS);
  const [unit, perSecond] = width >= 1 ? ["s", 1] : ["ms", 1000];
  const line = element("div", "axis");
  for (let tick = 0; tick * step < 0.9 * width; tick++) {
    const seconds = tick * step;
    const rounded = Number((seconds * perSecond).toPrecision(3));
    const label = line.appendChild(element("span", "", `${rounded} ${unit}`));
    label.style.left = percent(seconds, width);
  }
  return line;
}

function eventRow(mark) {
  const took = "until" in mark ? duration(mark.until - mark.time) : "";
  return element(
    "tr",
    "",
    element("td", "number", duration(mark.time)),
    element("td", "number", took),
    element("td", "", mark.pipeline ?? ""),
    element("td", "", describe(mark)),
  );
}

function drawEvents() {
  const marks = $("events").open ? shown.timeline : [];
  $("event-rows").replaceChildren(...marks.map(eventRow));
}

$("zoom").addEventListener("change", () => {
  if (shown) drawLanes();
});
$("events").addEventListener("toggle", () => {
  if (shown) drawEvents();
});
$("lanes").addEventListener("pointerover", ({ target }) => {
  const chunk = target.closest("[data-chunk]")?.dataset.chunk;
  for (const bar of $("lanes").querySelectorAll("[data-chunk]")) {
    bar.classList.toggle("lit", bar.dataset.chunk === chunk);
  }
});
