// The header's counts, and a card for each pipeline.

import { get } from "./api.js";
import { shortVersion, showCluster } from "./cluster.js";
import { $, count, element, setText, stackedBar } from "./dom.js";

const MAX_BUSY_WINDOW_SECONDS = 10;
const ACCEPTANCE_SECONDS = 60;
const NOTHING = { time: 0, pipelines: [] };

let previous = NOTHING; // the last state, from which the busy shares are measured
let recent = []; // the states of the last minute, oldest first, over which drafts are counted
let lastAnswer = null;

export async function refreshPipelines() {
  try {
    const state = await get("admin/state");
    const time = performance.now() / 1000;
    // The model is asked for each time, since a restarted server may serve another.
    const [models, readiness] = await Promise.all([get("v1/models"), describeReadiness(state.pipelines)]);
    setText($("model"), models.data[0].id);
    showStatus(readiness);
    showState(state, time);
  } catch (error) {
    showOffline(error);
    throw error;
  }
}

function showState(state, time) {
  const { pipelines, requests, chunks, roles } = state;
  recent = recent.filter((each) => each.time >= time - ACCEPTANCE_SECONDS);
  const counts = [`${requests.queued} queued`, `${requests.running} running`, `${chunks.open} chunks open`];
  for (const [role, { backlog_requests: waiting }] of Object.entries(roles)) {
    if (waiting) counts.push(`${waiting} waiting for ${role}`);
  }
  setText($("counts"), counts.join(" · "));
  showCluster(state);
  const cards = pipelines.map((pipeline) => pipelineCard(pipeline, time, state.versions.length > 1));
  $("pipelines").replaceChildren(...cards);
  previous = { time, pipelines };
  recent.push(previous);
  lastAnswer = new Date();
  $("offline").hidden = true;
  document.body.classList.remove("offline");
}

// Pipelines and counts mean something only while they are live, so they go. Requests stay, as history.
function showOffline(error) {
  showStatus(error.status === 401 ? "locked" : "no answer");
  setText($("counts"), "");
  $("pipelines").replaceChildren();
  $("cluster").hidden = true;
  previous = NOTHING;
  recent = [];
  document.body.classList.add("offline");
  if (lastAnswer) {
    setText($("offline"), `${error.message} The requests below are as of ${lastAnswer.toLocaleTimeString()}.`);
    $("offline").hidden = false;
  }
}

async function describeReadiness(pipelines) {
  try {
    await get("ready");
  } catch {
    return "not ready";
  }
  const unready = pipelines.filter((pipeline) => pipeline.state !== "ready");
  if (unready.length) return `${unready.length} of ${pipelines.length} pipelines not ready`;
  return "ready";
}

function showStatus(text) {
  setText($("status"), text);
  $("status").classList.toggle("good", text === "ready");
}

function pipelineCard(pipeline, time, namesVersion) {
  const badge = element("span", "badge", pipeline.state);
  badge.classList.toggle("good", pipeline.state === "ready");
  const version = namesVersion && `version ${shortVersion(pipeline.version)}`;
  const facts = [version, `epoch ${pipeline.epoch}`, pipeline.kernels, acceptance(pipeline)].filter(Boolean);
  const heading = element(
    "div",
    "row",
    element("h2", "", pipeline.id),
    badge,
    element("span", "muted grow number", facts.join(" · ")),
  );

  const ranksByStage = Map.groupBy(pipeline.stages, (rank) => rank.layers[0]);
  const stages = [...ranksByStage.values()].map((ranks, stage) =>
    stageBox(ranks, busyShare(pipeline, stage, time)),
  );

  const { held, cached, free } = pipeline.blocks;
  const legend = element(
    "ul",
    "legend",
    element("li", "held", `${count(held)} held`),
    element("li", "cached", `${count(cached)} cached`),
    element("li", "free", `${count(free)} free blocks`),
  );
  const card = element(
    "article",
    "card",
    heading,
    element("div", `stages ${pipeline.role}`, ...stages),
    stackedBar({ held, cached, free }, count),
    legend,
  );
  if (pipeline.problem) heading.after(element("p", "problem error", pipeline.problem));
  return card;
}

// Counters last as long as the router, so their totals would hide how the present load drafts.
function acceptance(pipeline) {
  const before = recent.flatMap(({ pipelines }) => pipelines).find(({ id }) => id === pipeline.id);
  if (!before) return null;
  const growth = (name) => (pipeline.counters[name] ?? 0) - (before.counters[name] ?? 0);
  const drafted = growth("draft_tokens");
  if (drafted <= 0) return null;
  const share = Math.round((100 * growth("accepted_draft_tokens")) / drafted);
  return `${share}% of ${count(drafted)} drafted tokens accepted in the last minute`;
}

// The part of the time since the last refresh in which this stage ran steps: 0 to 1, or null if unknown.
function busyShare(pipeline, stage, time) {
  const before = previous.pipelines.find(({ id }) => id === pipeline.id);
  const elapsed = time - previous.time;
  if (!before || elapsed > MAX_BUSY_WINDOW_SECONDS) return null;
  const busySeconds = ({ counters }) => counters[`busy_seconds_${stage}`] ?? 0;
  const share = (busySeconds(pipeline) - busySeconds(before)) / elapsed;
  return Math.min(Math.max(share, 0), 1);
}

function stageBox(ranks, share) {
  const [first, end] = ranks[0].layers;
  let name = `layers ${first}–${end - 1}`;
  if (ranks.length > 1) name += ` × ${ranks.length}`;
  const busy = `${Math.round(100 * (share ?? 0))}%`;
  const label = share === null ? "" : `${busy} busy`;
  const box = element("div", "stage", element("span", "", name), element("span", "muted", label));
  box.title = ranks.map((rank) => `pid ${rank.pid} on ${rank.host}`).join("\n");
  box.style.setProperty("--busy", busy);
  return box;
}
