// The chat box: one conversation, streamed from /v1/chat/completions.

import { call } from "./api.js";
import { $, element } from "./dom.js";

const DATA_PREFIX = "data: ";
const NEAR_END_PX = 40;

let conversation = [];
let running = null; // the AbortController of the answer that is streaming

function addMessage(className, text) {
  const paragraph = $("messages").appendChild(element("p", className, text));
  scrollToEnd();
  return paragraph;
}

function scrollToEnd() {
  $("messages").scrollTop = $("messages").scrollHeight;
}

// Follows the text only for a reader who has not scrolled up.
function appendText(paragraph, text) {
  const { scrollHeight, scrollTop, clientHeight } = $("messages");
  const following = scrollHeight - scrollTop - clientHeight < NEAR_END_PX;
  paragraph.append(text);
  if (following) scrollToEnd();
}

async function* serverSentEvents(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection to the server was lost.");
    const frames = (unfinished + value).split("\n\n");
    unfinished = frames.pop();
    for (const frame of frames) {
      if (!frame.startsWith(DATA_PREFIX)) continue;
      const data = frame.slice(DATA_PREFIX.length);
      if (data === "[DONE]") return;
      yield JSON.parse(data);
    }
  }
}

// Send and Stop are two buttons, so that the second click of a double click lands on a disabled one.
function setRunning(controller) {
  const buttonHadFocus = [$("send"), $("stop")].includes(document.activeElement);
  running = controller;
  $("send").disabled = running !== null;
  $("stop").disabled = running === null;
  $("messages").ariaBusy = String(running !== null);
  if (buttonHadFocus) $("message").focus();
}

// Streams the answer into `paragraph`, and returns its finish reason.
async function streamAnswer(messages, paragraph, signal) {
  const body = JSON.stringify({ messages, stream: true });
  const reply = await call("v1/chat/completions", { method: "POST", body, signal });
  // Unlike a link, this does not scroll to the timeline: the reader wants to stay with the answer.
  history.replaceState(null, "", `#${reply.headers.get("X-Request-Id")}`);
  dispatchEvent(new Event("chat-request"));
  let finishReason = null;
  for await (const event of serverSentEvents(reply)) {
    if (event.error) throw new Error(event.error.message);
    appendText(paragraph, event.choices[0]?.delta.content ?? "");
    finishReason ??= event.choices[0]?.finish_reason;
  }
  return finishReason;
}

async function send(content) {
  const turns = conversation; // "New chat" replaces `conversation`, maybe while the answer streams
  const question = { role: "user", content };
  const asked = addMessage("user", content);
  const answer = addMessage("assistant", "");
  setRunning(new AbortController());
  const { signal } = running;

  let finishReason = null;
  let failure = null;
  try {
    finishReason = await streamAnswer([...turns, question], answer, signal);
  } catch (error) {
    if (!signal.aborted) failure = error;
  }
  setRunning(null);
  if (turns !== conversation) return;

  if (answer.textContent) {
    turns.push(question, { role: "assistant", content: answer.textContent });
    if (failure) addMessage("note error", `Cut off. ${failure.message}`);
    else if (signal.aborted) addMessage("note", "Stopped.");
    else if (finishReason === "length") addMessage("note", "Cut off at the token limit.");
    return;
  }

  // A prompt with no answer is left out of the conversation. It stays in the log, or goes back to the box, or both.
  answer.remove();
  const boxIsEmpty = !$("message").value;
  if (failure) {
    addMessage("note error", failure.message);
    if (boxIsEmpty) asked.remove();
  } else {
    addMessage("note", signal.aborted ? "Stopped before any answer." : "The model wrote nothing.");
  }
  if (boxIsEmpty) $("message").value = content;
}

$("chat-form").addEventListener("submit", (event) => {
  event.preventDefault();
  const content = $("message").value;
  if (running || !content.trim()) return;
  $("message").value = "";
  send(content);
});
$("send").addEventListener("click", (event) => {
  // A quick refusal puts the prompt back in the box, where a double click would send it again.
  if (event.detail > 1) event.preventDefault();
});
$("stop").addEventListener("click", () => running?.abort());
$("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!event.repeat) $("chat-form").requestSubmit();
});
$("clear").addEventListener("click", () => {
  conversation = [];
  running?.abort();
  $("messages").replaceChildren();
  $("message").focus();
});
