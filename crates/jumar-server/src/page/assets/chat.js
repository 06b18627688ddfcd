// The conversation. It lives in this tab alone, and is sent whole with each message.

import * as api from "./api.js";
import * as composer from "./composer.js";
import { $, bytes, count, element, patch, rate, show } from "./dom.js";
import { markdown } from "./markdown.js";
import * as settings from "./settings.js";

/** A reader within this many pixels of the end is kept there as the answer grows. */
const NEAR_END = 48;
/** With fewer tokens or less time than this, a rate would tell only how the events were bunched. */
const RATE_TOKENS = 8;
const RATE_SECONDS = 0.25;
const COPIED_MILLISECONDS = 1500;

let history = [];
let server = null;
/** The controller of the answer in progress. */
let running = null;

export function adapt(status) {
  server = status;
  composer.adapt(status);
}

/** One answer, as it arrives. */
class Answer {
  text = "";
  thoughts = "";
  #sent = performance.now();
  #first = null;
  #last = null;
  #thoughtUntil = null;
  #usage = null;
  #finish = null;
  #frame = 0;

  #summary = element("summary", {}, "Thinking");
  #thoughts = element("div", { className: "prose" });
  #fold = element("details", { hidden: true }, this.#summary, this.#thoughts);
  #text = element("div", { className: "prose text" });
  node = element("article", { className: "assistant writing", ariaLabel: "Answer" }, this.#fold, this.#text);

  add({ choices: [choice], usage }) {
    this.#usage = usage ?? this.#usage;
    if (!choice) return;
    const { content, reasoning_content: thought } = choice.delta;
    this.thoughts += thought ?? "";
    if (content) this.text = server.full_text ? content : this.text + content;
    this.#finish = choice.finish_reason;
    this.#last = performance.now();
    this.#first ??= this.#last;
    if (this.text.trim()) this.#thoughtUntil ??= this.#last;
    this.#frame ||= requestAnimationFrame(() => following(() => this.#draw()));
  }

  #draw() {
    this.#frame = 0;
    this.#fold.hidden = !this.thoughts.trim();
    if (this.#thoughtUntil) this.#summary.textContent = `Thought for ${span(this.#thoughtUntil - this.#first)}`;
    patch(this.#thoughts, markdown(this.thoughts));
    patch(this.#text, markdown(this.text));
  }

  /** `remark` says why it ended early, if it did. */
  end(remark) {
    cancelAnimationFrame(this.#frame);
    this.#thoughtUntil ??= this.#last;
    const facts = [remark ?? (this.#finish === "length" && "Cut off at the token limit"), ...this.#figures()];
    following(() => {
      this.#draw();
      this.node.classList.remove("writing");
      const footer = element("footer", { className: "note" }, facts.filter(Boolean).join(" · "));
      this.node.append(element("div", { className: "afterword" }, footer, copyButton(this.text)));
    });
  }

  #figures() {
    if (!this.#usage) return [];
    const { completion_tokens: written, prompt_tokens: read, prompt_tokens_details: details } = this.#usage;
    const seconds = (this.#last - this.#first) / 1000;
    return [
      `${count(written)} ${written === 1 ? "token" : "tokens"}`,
      written >= RATE_TOKENS && seconds >= RATE_SECONDS && `${rate((written - 1) / seconds)} tokens/s`,
      `first after ${span(this.#first - this.#sent)}`,
      `prompt of ${count(read)}` + (details?.cached_tokens ? ` (${count(details.cached_tokens)} cached)` : ""),
    ];
  }
}

const span = (milliseconds) =>
  milliseconds < 1000 ? `${Math.round(milliseconds)} ms` : `${(milliseconds / 1000).toFixed(1)} s`;

/** The clipboard's API exists only under HTTPS and on localhost, so elsewhere it takes a command. */
async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text).then(() => true, () => false);
  const write = (event) => {
    event.preventDefault();
    event.clipboardData.setData("text/plain", text);
  };
  document.addEventListener("copy", write);
  const isCopied = document.execCommand("copy");
  document.removeEventListener("copy", write);
  return isCopied;
}

function copyButton(text) {
  const title = "Copy the answer as the model wrote it";
  const button = element("button", { type: "button", className: "note", title, hidden: !text }, "Copy");
  button.onclick = async () => {
    button.textContent = (await copy(text)) ? "Copied" : "Not copied";
    setTimeout(() => (button.textContent = "Copy"), COPIED_MILLISECONDS);
  };
  return button;
}

function following(change) {
  const view = $("scroller");
  const wasAtEnd = view.scrollHeight - view.scrollTop - view.clientHeight < NEAR_END;
  change();
  if (wasAtEnd) view.scrollTop = view.scrollHeight;
}

function userMessage({ text, images }) {
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  if (text) parts.push({ type: "text", text });
  return { role: "user", content: images.length > 0 ? parts : text };
}

function userNode({ text, images }) {
  const pictures = images.map(({ name, url }) => element("img", { src: url, alt: name }));
  const words = text ? [element("p", {}, text)] : [];
  return element("article", { className: "user", ariaLabel: "You" }, element("div", {}, ...pictures), ...words);
}

function request(messages) {
  const streamed = { stream: true, stream_options: { include_usage: true } };
  const body = new Blob([JSON.stringify({ model: server.model, ...settings.apply(messages), ...streamed })]);
  if (body.size <= server.max_body_bytes) return body;
  throw new Error(`This server takes ${bytes(server.max_body_bytes)} at most. Send less, or start a new chat.`);
}

/** Says what went wrong, and returns the remark for the answer that it ended. */
function report(error) {
  // These two are the state of the server, which is shown for as long as it lasts.
  if (error instanceof api.Unreachable) {
    show("trouble", error.message);
    return "The connection was lost";
  }
  if (error instanceof api.Unauthorized) return "Locked";
  if (error.code === "context_length_exceeded") {
    const limit = `This model has room for ${count(server.context_tokens)} tokens, and the chat needs more.`;
    show("problem", `${limit} Send less or start a new chat.`);
  } else {
    show("problem", error instanceof api.Refused ? settings.inPageWords(error.message) : error.message);
  }
  return "Failed";
}

function setRunning(controller) {
  running = controller;
  $("log").ariaBusy = controller && "true";
  show("send", controller ? "Stop" : "Send");
}

async function send(draft) {
  const [asked, question, answer] = [userMessage(draft), userNode(draft), new Answer()];
  const controller = new AbortController();
  setRunning(controller);
  show("problem", "");
  $("log").append(question, answer.node);
  $("scroller").scrollTop = $("scroller").scrollHeight;

  let remark = null;
  try {
    for await (const chunk of api.chat(request([...history, asked]), controller.signal)) answer.add(chunk);
  } catch (error) {
    remark = controller.signal.aborted ? "Stopped" : report(error);
  }
  // A new chat has begun meanwhile.
  if (running !== controller) return;
  setRunning(null);

  if (remark && !answer.text && !answer.thoughts) {
    // Kept in the history, a message that was refused would have every later one refused too.
    question.remove();
    answer.node.remove();
    composer.restore(draft);
  } else {
    history.push(asked, { role: "assistant", content: answer.text });
    answer.end(remark);
  }
}

// The button turns from Send to Stop and back, so the second of two clicks would undo the first.
$("send").onclick = (event) => {
  if (event.detail > 1) event.preventDefault();
};

$("composer").onsubmit = (event) => {
  event.preventDefault();
  if (running) return running.abort();
  if (!server) return show("trouble", new api.Unreachable().message);
  const draft = composer.take();
  if (draft) send(draft);
  $("draft").focus();
};

document.addEventListener("keydown", (event) => {
  const closesSomething = event.isComposing || $("settings").matches(":popover-open");
  if (event.key === "Escape" && !closesSomething) running?.abort();
});

$("new-chat").onclick = () => {
  running?.abort();
  setRunning(null);
  history = [];
  $("log").replaceChildren();
  show("problem", "");
  $("draft").focus();
};
