// The message being written: its text, and images that are picked, pasted or dropped.

import { $, bytes, element, show } from "./dom.js";

/** Each is `{name, url}`, with a data URL. */
let images = [];
let server = null;

export function adapt(status) {
  server = status;
  $("attach").hidden = status.max_images === 0;
  $("draft").placeholder = status.max_images ? "Write a message, or drop an image" : "Write a message";
}

/** Empties the composer, and returns what it held if that was anything. */
export function take() {
  const draft = { text: $("draft").value.trim(), images };
  if (!draft.text && images.length === 0) return null;
  images = [];
  $("draft").value = "";
  redraw();
  return draft;
}

/** Puts a message that was not answered back, before anything written since. */
export function restore(draft) {
  images = [...draft.images, ...images];
  $("draft").value = [draft.text, $("draft").value].filter(Boolean).join("\n");
  redraw();
}

function redraw() {
  const thumbnail = (image) => {
    const onclick = () => {
      images = images.filter((other) => other !== image);
      redraw();
      $("draft").focus();
    };
    const remove = element("button", { type: "button", ariaLabel: `Remove ${image.name}`, onclick }, "×");
    return element("li", {}, element("img", { src: image.url, alt: image.name }), remove);
  };
  $("attachments").replaceChildren(...images.map(thumbnail));
  fit();
}

function fit() {
  $("draft").style.height = "auto";
  $("draft").style.height = `${$("draft").scrollHeight}px`;
}

function objection(file) {
  if (!server?.max_images) return "This model does not read images.";
  if (!file.type.startsWith("image/")) return `${file.name} is not an image.`;
  if (images.length >= server.max_images) return `This server takes ${server.max_images} images at most.`;
  // Base64 takes four bytes for three.
  const most = (server.max_body_bytes * 3) / 4;
  return file.size > most ? `${file.name} is larger than the ${bytes(most)} that this server takes.` : "";
}

const dataUrl = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} could not be read.`));
    reader.readAsDataURL(file);
  });

async function attach(files) {
  show("problem", "");
  for (const file of [...files]) {
    try {
      if (objection(file)) throw new Error(objection(file));
      const url = await dataUrl(file);
      images.push({ name: file.name, url });
      redraw();
    } catch (error) {
      show("problem", error.message);
    }
  }
  $("draft").focus();
}

$("draft").oninput = fit;
$("draft").onkeydown = (event) => {
  // An input method's Enter only confirms its word. Safari tells that by the key code alone.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
  event.preventDefault();
  if (!$("log").ariaBusy) $("composer").requestSubmit();
};
$("draft").onpaste = (event) => {
  // A spreadsheet offers its cells as text and as a picture.
  const { files, types } = event.clipboardData;
  if (files.length === 0 || types.includes("text/plain")) return;
  event.preventDefault();
  attach(files);
};
$("attach").onclick = () => $("files").click();
$("files").onchange = async () => {
  await attach($("files").files);
  $("files").value = "";
};

for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    // Otherwise the browser would leave the page to show the file.
    event.preventDefault();
    $("composer").classList.toggle("receiving", type === "dragover");
    if (type === "drop") attach(event.dataTransfer.files);
  });
}
