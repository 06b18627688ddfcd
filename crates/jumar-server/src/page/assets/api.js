// Calls to the server, in either of its dialects.

const KEY = "jumar-api-key";
/** A server that takes longer than this to give its status is taken to be away. */
const STATUS_MILLISECONDS = 5000;
/** What a proxy answers for a server that it cannot reach. */
const GATEWAY_FAULTS = [502, 503, 504];

export class Unauthorized extends Error {}

export class Unreachable extends Error {
  message = "Cannot reach the server. The page will carry on when it is back.";
}

/** The server's own error. `code` is the name by which programs know it, if it has one. */
export class Refused extends Error {
  /** OpenAI's error is an object, and MindIE's a string. */
  constructor(error) {
    super(error.message ?? error);
    this.code = error.code;
  }
}

function unreachable() {
  throw new Unreachable();
}

let key = "";
try {
  key = sessionStorage.getItem(KEY) ?? "";
} catch {
  // Storage is switched off, so the key lasts until a reload.
}

export const currentKey = () => key;

export function setKey(text) {
  // A header holds bytes, and the server compares them with its key's UTF-8.
  key = String.fromCharCode(...new TextEncoder().encode(text.trim()));
  try {
    sessionStorage.setItem(KEY, key);
  } catch {
    // As above.
  }
}

async function call(path, options) {
  const headers = { "content-type": "application/json" };
  if (key) headers.authorization = `Bearer ${key}`;
  const reply = await fetch(path, { headers, cache: "no-store", ...options }).catch(unreachable);
  if (reply.ok) return reply;
  if (reply.status === 401) throw new Unauthorized();
  const { error } = await reply.json().catch(() => ({}));
  if (!error && GATEWAY_FAULTS.includes(reply.status)) unreachable();
  throw new Refused(error ?? `The server answered ${reply.status}.`);
}

export async function status() {
  const reply = await call("page/status", { signal: AbortSignal.timeout(STATUS_MILLISECONDS) });
  return reply.json().catch(unreachable);
}

/** The chunks of a streamed chat. */
export async function* chat(body, signal) {
  const reply = await call("v1/chat/completions", { method: "POST", body, signal });
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(unreachable);
    if (done) unreachable();
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Refused(chunk.error);
      yield chunk;
    }
  }
}
