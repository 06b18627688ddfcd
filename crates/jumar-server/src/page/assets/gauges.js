// The live view of the server.

import { $, bytes, count, element, patch, rate, show } from "./dom.js";

/** The width of the chart, whose view box counts in seconds. */
const WINDOW = 60;
/** A step can read many prompt tokens at once, so their rate is taken over a few polls. */
const PROMPT_WINDOW = 3.5;
const FIGURES = ["running", "waiting", "swapped", "preemptions"];
const COLOURS = 10;

/** The totals at each poll of the last minute. */
let samples = [];

export function update(status) {
  throughput(status);
  for (const name of FIGURES) show(name, count(status[name]));
  show("slots", `${count(status.slots)} can run at once`);
  cache(status);
  plan(status);
  show("about", `jumar ${status.version} · context of ${count(status.context_tokens)} tokens`);
}

/** The server has not answered, so what it was doing before says nothing. */
export function clear() {
  samples = [];
  for (const name of [...FIGURES, "generation-rate", "prompt-rate"]) show(name, "–");
  for (const name of ["totals", "cache-use", "cache-hits"]) show(name, "");
  for (const name of ["chart-line", "chart-area"]) $(name).setAttribute("points", "");
  $("cache-bar").hidden = true;
}

function throughput({ generated_tokens: generated, computed_prompt_tokens: prompt }) {
  const now = { time: performance.now() / 1000, generated, prompt };
  // Totals fall only when the server has been restarted.
  samples = samples.filter((old) => now.time - old.time <= WINDOW && old.generated <= generated && old.prompt <= prompt);
  samples.push(now);
  const between = (from, to, total) => (to[total] - from[total]) / (to.time - from.time) || 0;

  const points = samples.slice(1).map((to, index) => ({
    x: WINDOW - (now.time - to.time),
    rate: between(samples[index], to, "generated"),
  }));
  const peak = Math.max(0, ...points.map((point) => point.rate));
  const line = points.map((point) => `${point.x},${98 - (92 * point.rate) / (peak || 1)}`).join(" ");
  $("chart-line").setAttribute("points", line);
  $("chart-area").setAttribute("points", line && `${points[0].x},100 ${line} ${WINDOW},100`);

  const lately = samples.find((old) => now.time - old.time <= PROMPT_WINDOW);
  show("generation-rate", rate(points.at(-1)?.rate ?? 0));
  show("prompt-rate", rate(between(lately, now, "prompt")));
  show("totals", `Peak ${rate(peak)} · ${count(generated)} generated and ${count(prompt)} read in all`);
}

function cache(status) {
  const { used_cache_tokens: used, cache_tokens: all } = status;
  show("cache-use", `${count(used)} of ${count(all)} tokens`);
  $("cache-bar").style.width = `${(100 * used) / all}%`;
  $("cache-bar").hidden = used === 0;
  const hits = (100 * status.cached_tokens) / (status.prompt_tokens || 1);
  show("cache-hits", `${count(hits)}% of prompt tokens came from the prefix cache`);
}

function plan({ plan: parts, memory_limit_bytes: limit }) {
  const total = parts.reduce((sum, part) => sum + part.bytes, 0);
  show("plan-total", `${bytes(total)}, within ${bytes(limit)}`);
  const coloured = (tag, index, properties, ...children) => {
    const made = element(tag, properties, ...children);
    made.style.setProperty("--colour", `var(--part-${index % COLOURS})`);
    return made;
  };
  const slices = parts.map((part, index) => {
    const slice = coloured("span", index, { title: part.name });
    slice.style.flexGrow = (100 * part.bytes) / total;
    return slice;
  });
  const rows = parts.map((part, index) =>
    coloured(
      "div",
      index,
      { title: part.purpose },
      element("dt", {}, part.name.replaceAll("_", " ").replace(/^kv/, "KV")),
      element("dd", {}, bytes(part.bytes)),
    ),
  );
  patch($("plan-bar"), slices);
  patch($("plan"), rows);
}
