// The settings of the chat. They are kept in the browser, so they outlast a reload.

import { $ } from "./dom.js";

const STORED = "jumar-settings";
/** Each control, and the property that holds its state. */
const CONTROLS = { system: "value", temperature: "value", "max-tokens": "value", think: "checked" };

/** The page's name for each part of a request that the server may speak of. */
const NAMES = [
  [/\bmessages\[\d+\]\.content\[(\d+)\]\.image_url[\w.]*/g, (_, place) => `Image ${Number(place) + 1}`],
  [/^(?:messages|prompt)[\w.[\]]*(?=:)/, () => "The conversation"],
  [/\btemperature\b/g, () => label("temperature")],
  [/\bmax_(?:completion_)?tokens\b/g, () => label("max-tokens")],
  [/\bchat_template_kwargs[\w.]*/g, () => label("think")],
];

export const label = (id) => `“${$(id).labels[0].textContent.trim()}”`;

export const inPageWords = (message) => NAMES.reduce((text, [field, name]) => text.replace(field, name), message);

/** A setting that is left empty is not sent, so the server's default holds. */
function number(id, form, example) {
  const text = $(id).value.normalize("NFKC").trim();
  if (text === "") return undefined;
  if (!form.test(text)) throw new Error(`In Settings, ${label(id)} must be a number such as ${example}.`);
  return Number(text.replace(",", "."));
}

/** The fields of a request for `messages`. */
export function apply(messages) {
  const system = $("system").value.trim();
  return {
    messages: system ? [{ role: "system", content: system }, ...messages] : messages,
    temperature: number("temperature", /^(?:\d+[.,]?|\d*[.,]\d+)$/, "0.7"),
    max_tokens: number("max-tokens", /^0*[1-9]\d*$/, "500"),
    chat_template_kwargs: $("think").checked ? undefined : { enable_thinking: false },
  };
}

try {
  const stored = JSON.parse(localStorage.getItem(STORED)) ?? {};
  for (const [id, property] of Object.entries(CONTROLS)) $(id)[property] = stored[id] ?? $(id)[property];
  $("settings").oninput = () => {
    const state = Object.entries(CONTROLS).map(([id, property]) => [id, $(id)[property]]);
    localStorage.setItem(STORED, JSON.stringify(Object.fromEntries(state)));
  };
} catch {
  // Storage is switched off, so the settings last until a reload.
}
