// Calls to the server, in either of its dialects.

const KEY = "jumar-api-key";
/** A server that takes longer than this to give its status is taken to be away. */
const STATUS_MILLISECONDS = 10_000;

export class Unauthorized extends Error {}

let key = "";
try {
  key = sessionStorage.getItem(KEY) ?? "";
} catch {
  // Storage is switched off, so the key lasts until a reload.
}

export const hasKey = () => key !== "";

export function setKey(text) {
  // A header holds bytes, and the server compares them with its key's UTF-8.
  key = String.fromCharCode(...new TextEncoder().encode(text.trim()));
  try {
    sessionStorage.setItem(KEY, key);
  } catch {
    // As above.
  }
}

/** OpenAI's error is an object, and MindIE's a string. */
const messageOf = (body) => body.error?.message ?? body.error;

async function call(path, options) {
  const headers = { "content-type": "application/json" };
  if (key) headers.authorization = `Bearer ${key}`;
  const reply = await fetch(path, { headers, cache: "no-store", ...options });
  if (reply.ok) return reply;
  const body = await reply.json().catch(() => ({}));
  const message = messageOf(body) ?? `The server answered ${reply.status}.`;
  throw reply.status === 401 ? new Unauthorized(message) : new Error(message);
}

export async function status() {
  const reply = await call("page/status", { signal: AbortSignal.timeout(STATUS_MILLISECONDS) });
  return reply.json();
}

/** The chunks of a streamed chat. */
export async function* chat(body, signal) {
  const reply = await call("v1/chat/completions", { method: "POST", body, signal });
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the answer ended.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(messageOf(chunk));
      yield chunk;
    }
  }
}
