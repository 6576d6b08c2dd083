import { poll } from "./api.js";
import "./chat.js";
import { $ } from "./dom.js";
import { refreshPipelines } from "./pipelines.js";
import { refreshRequests } from "./requests.js";

// Two loops, because a frozen pipeline delays /admin/state for seconds.
poll(refreshPipelines);
const showRequests = poll(refreshRequests);
addEventListener("hashchange", showRequests);
addEventListener("chat-request", showRequests);
$("order").addEventListener("change", showRequests);
