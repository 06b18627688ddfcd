// Keeps the page in touch with the server.

import * as api from "./api.js";
import * as chat from "./chat.js";
import { $, show } from "./dom.js";
import * as gauges from "./gauges.js";

const POLL_MILLISECONDS = 1000;
/** Each poll without the key is a refusal in the server's log, so these are fewer. */
const LOCKED_POLL_MILLISECONDS = 5000;

/** Ends the wait for the next poll. */
let wake = () => {};
/** A key has been typed, and the server has not yet said what it makes of it. */
let isKeyNew = false;

/** `trouble` is shown across the page, and in the key dialog, which would cover that. */
function setHealth(words, trouble = "") {
  $("health").dataset.state = words === "Ready" ? "up" : "down";
  show("health", words);
  show("trouble", trouble);
  show("key-trouble", trouble);
}

function lock() {
  setHealth("Locked");
  const dialog = $("key-dialog");
  // Nothing works without the key, so Esc does not dismiss this.
  dialog.onclose = () => dialog.showModal();
  if (!dialog.open) dialog.showModal();
  if (!api.currentKey()) return;
  show("key-problem", isKeyNew ? "The server did not accept that key." : "The server's key has changed.");
  $("key").select();
  api.setKey("");
}

function unlock() {
  isKeyNew = false;
  $("key-dialog").onclose = null;
  $("key-dialog").close();
  $("key").value = "";
  show("key-problem", "");
}

function display(status) {
  unlock();
  document.title = `${status.model} · jumar`;
  show("model", status.model);
  if (status.fault) setHealth("Not healthy", `The server is not healthy: ${status.fault}`);
  else setHealth("Ready");
  chat.adapt(status);
  gauges.update(status);
}

/** Returns the milliseconds until the next one. */
async function poll() {
  const key = api.currentKey();
  try {
    display(await api.status());
  } catch (error) {
    gauges.clear();
    // The answer was to a key that has since been replaced.
    if (key !== api.currentKey()) return 0;
    if (error instanceof api.Unauthorized) {
      lock();
      return LOCKED_POLL_MILLISECONDS;
    }
    show("key-problem", "");
    setHealth(error instanceof api.Unreachable ? "Unreachable" : "Not healthy", error.message);
  }
  return POLL_MILLISECONDS;
}

async function watch() {
  for (;;) {
    const pause = await poll();
    await new Promise((resolve) => {
      wake = resolve;
      if (!document.hidden) setTimeout(resolve, pause);
    });
  }
}

/** A narrow screen has room for the chat or the server, not both. */
function showServer(shown) {
  $("show-server").ariaPressed = String(document.body.classList.toggle("watching", shown));
}

$("show-server").onclick = () => showServer(!document.body.classList.contains("watching"));
$("new-chat").addEventListener("click", () => showServer(false));
$("key-form").onsubmit = (event) => {
  event.preventDefault();
  api.setKey($("key").value);
  isKeyNew = true;
  show("key-problem", "");
  wake();
};
document.addEventListener("visibilitychange", () => wake());
show("base-url", new URL("v1", location.href).href);
watch();
