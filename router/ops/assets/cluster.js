// What the cluster as a whole has: its versions of the model, and its routers.

import { $, count, element } from "./dom.js";

export const shortVersion = (id) => id.slice(0, 8);

export function showCluster({ versions, routers, pipelines }) {
  $("versions").replaceChildren(...versions.map((version) => versionRow(version, pipelines)));
  $("routers").replaceChildren(...routers.map(routerRow));
  $("cluster").hidden = false;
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

function routerRow({ id, address, requests }) {
  let load = element("span", "badge", "no answer");
  if (requests) load = element("span", "muted", `${count(requests.queued)} queued · ${count(requests.running)} running`);
  return element("li", "row", element("span", "", `router ${id}`), element("code", "", address), load);
}
