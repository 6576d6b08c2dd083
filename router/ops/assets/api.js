// Calls to the server, with the API key once it has asked for one. The key lasts as long as the tab.

import { $, setText } from "./dom.js";

const POLL_MS = 1000;
const TIMEOUT_MS = 8000; // /admin/state waits up to 5 s for a frozen pipeline
const NO_ANSWER = "The server does not answer.";

// A call that failed. Its status is 0 if the server did not answer.
export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export async function call(path, options = {}) {
  const key = sessionStorage.getItem("key");
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;

  let reply;
  try {
    reply = await fetch(path, { signal: AbortSignal.timeout(TIMEOUT_MS), ...options, headers });
  } catch {
    throw new ApiError(0, NO_ANSWER);
  }
  if (reply.ok) return reply;

  const body = await reply.json().catch(() => null);
  let message = body?.error?.message ?? `The server answered ${reply.status}.`;
  if (reply.status === 401) {
    message = describeRefusal(key, message);
    if (key === sessionStorage.getItem("key")) askForKey(message);
  }
  throw new ApiError(reply.status, message);
}

export async function get(path) {
  const reply = await call(path);
  return reply.json().catch(() => {
    throw new ApiError(0, NO_ANSWER);
  });
}

// Runs `refresh` every second while the tab is in view. Returns a function that runs it now.
export function poll(refresh) {
  const refreshNow = () => refresh().catch(logUnexpected);

  async function loop() {
    await refreshNow();
    let askedForKey = !$("key-form").hidden;
    while (true) {
      await new Promise((resolve) => setTimeout(resolve, POLL_MS));
      // If another loop was refused meanwhile, this one goes once more, so that it shows nothing stale as live.
      const askingForKey = !$("key-form").hidden;
      if (!document.hidden && !(askingForKey && askedForKey)) await refreshNow();
      askedForKey = askingForKey;
    }
  }

  loop();
  document.addEventListener("visibilitychange", () => {
    if (!document.hidden) refreshNow();
  });
  return refreshNow;
}

// The header already reports a server that is away or refuses. Any other error is a bug in this page.
function logUnexpected(error) {
  if (!(error instanceof ApiError)) console.error(error);
}

// The server's own message is for programs: it says which header to send.
function describeRefusal(refusedKey, serversMessage) {
  const needed = `This page needs the server's ${serversMessage.includes("admin") ? "admin" : "API"} key.`;
  return refusedKey ? `That key was refused. ${needed}` : needed;
}

function askForKey(label) {
  if (!$("key-form").hidden) return;
  setText($("key-label"), label);
  $("key-form").hidden = false;
  $("key").focus();
}

$("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", $("key").value.trim());
  $("key").value = "";
  $("key-form").hidden = true;
});
