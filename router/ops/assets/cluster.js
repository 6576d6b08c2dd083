// What the cluster as a whole has: what is wanted of it, its versions of the model, and its routers.

import { $, count, element } from "./dom.js";

export const shortVersion = (id) => id.slice(0, 8);

export function showCluster({ wanted, waiting_for: waits, versions, routers, decisions, pipelines }) {
  const waitRows = waits.map((wait) => element("li", "waiting", `Waiting for ${wait}`));
  $("wanted").replaceChildren(element("li", "", describeWanted(wanted)), ...waitRows);
  $("versions").replaceChildren(...versions.map((version) => versionRow(version, pipelines)));
  $("routers").replaceChildren(...routers.map(routerRow));
  $("decisions").replaceChildren(...decisions.toReversed().map(decisionRow));
  $("autoscaling").hidden = !decisions.length;
  $("cluster").hidden = false;
}

function describeWanted(wanted) {
  if (!wanted) return "not known yet";
  const parts = [`${wanted.prefill} prefill and ${wanted.decode} decode, on version ${shortVersion(wanted.version)}`];
  if (wanted.retired.length) parts.push(`retiring ${wanted.retired.join(", ")}`);
  return parts.join(" · ");
}

function versionRow({ id, model, revision, serving }, pipelines) {
  const names = pipelines.filter(({ version }) => version === id).map((pipeline) => pipeline.id);
  const code = element("code", "", shortVersion(id));
  code.title = id;
  return element(
    "li",
    "row",
    code,
    element("span", "", revision ? `${model} at ${revision}` : model),
    element("span", `badge ${serving ? "good" : "neutral"}`, serving ? "serving" : "not serving"),
    element("span", "muted", `on ${names.join(", ") || "no pipeline"}`),
  );
}

function decisionRow({ time, prefill, decode, reason }) {
  return element(
    "li",
    "row",
    element("span", "muted", new Date(1000 * time).toLocaleTimeString()),
    element("span", "badge neutral", `${prefill} prefill · ${decode} decode`),
    element("span", "", reason),
  );
}

function routerRow({ id, address, requests }) {
  let load = element("span", "badge", "no answer");
  if (requests) load = element("span", "muted", `${count(requests.queued)} queued · ${count(requests.running)} running`);
  return element("li", "row", element("span", "", `router ${id}`), element("code", "", address), load);
}
