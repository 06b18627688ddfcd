// Keeps the page in touch with the server.

import * as api from "./api.js";
import * as chat from "./chat.js";
import { $, show } from "./dom.js";
import * as gauges from "./gauges.js";

const POLL_MILLISECONDS = 1000;

const next = (target, type) => new Promise((resolve) => target.addEventListener(type, resolve, { once: true }));

function setHealth(state, words, detail = "") {
  Object.assign($("health"), { title: detail }).dataset.state = state;
  show("health", words);
}

async function askForKey() {
  setHealth("down", "Locked");
  show("key-problem", api.hasKey() ? "The server did not accept that key." : "");
  const dialog = $("key-dialog");
  // Nothing works without the key, so Esc does not dismiss this.
  dialog.onclose = () => dialog.showModal();
  if (!dialog.open) dialog.showModal();
  $("key").select();
  await next($("key-form"), "submit");
  api.setKey($("key").value);
}

function unlock() {
  $("key-dialog").onclose = null;
  $("key-dialog").close();
  $("key").value = "";
}

async function watch() {
  for (;;) {
    try {
      const status = await api.status();
      unlock();
      document.title = `${status.model} · jumar`;
      show("model", status.model);
      if (status.fault) setHealth("down", "Not healthy", status.fault);
      else setHealth("up", "Ready");
      chat.adapt(status);
      gauges.update(status);
    } catch (error) {
      if (error instanceof api.Unauthorized) {
        await askForKey();
        continue;
      }
      setHealth("down", "Unreachable", error.message);
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
    if (document.hidden) await next(document, "visibilitychange");
  }
}

/** A narrow screen has room for the chat or the server, not both. */
function showServer(shown) {
  $("show-server").ariaPressed = String(document.body.classList.toggle("watching", shown));
}

$("show-server").onclick = () => showServer(!document.body.classList.contains("watching"));
$("new-chat").addEventListener("click", () => showServer(false));
$("key-form").onsubmit = (event) => event.preventDefault();
show("base-url", new URL("v1", location.href).href);
watch();
