// The Markdown that models write, built as elements. Tags, links and images stay as text: an answer
// can neither run anything nor make the browser fetch anything.

import { element } from "./dom.js";

const FENCE = /^(\s*)(`{3,})[^`]*$/;
const HEADING = /^#{1,6}\s+(.*)/;
const ITEM = /^(\s*)(?:[-*+]|(\d{1,9})[.)])\s+/;
const QUOTE = /^>\s?/;
const RULE = /^(?:-{3,}|\*{3,})\s*$/;
const ROW = /^\s*\|/;
const UNDER_HEAD = /^\s*\|[\s:|-]+$/;
const SPAN = /`([^`\n]+)`|\*\*(\S[^*\n]*)\*\*|\*([^\s*][^*\n]*)(?<!\s)\*(?!\w)/g;
/** Deeper lists and quotes are plain text, so that no answer can exhaust the stack. */
const DEEPEST = 8;

const indent = (line) => line.search(/\S|$/);

function inline(text) {
  const nodes = [];
  let end = 0;
  for (const { 0: whole, 1: code, 2: strong, 3: stressed, index } of text.matchAll(SPAN)) {
    const [tag, inner] = code ? ["code", [code]] : [strong ? "strong" : "em", inline(strong ?? stressed)];
    nodes.push(text.slice(end, index), element(tag, {}, ...inner));
    end = index + whole.length;
  }
  return [...nodes, text.slice(end)];
}

/** Removes the leading lines that pass `test`, and returns them. */
function take(lines, test) {
  const end = lines.findIndex((line) => !test(line));
  return lines.splice(0, end < 0 ? lines.length : end);
}

function code(lines) {
  const [, margin, fence] = lines.shift().match(FENCE);
  const body = take(lines, (line) => !line.trim().startsWith(fence));
  lines.shift();
  const text = body.map((line) => line.slice(Math.min(margin.length, indent(line)))).join("\n");
  return element("pre", { tabIndex: 0 }, element("code", {}, text));
}

function list(lines, depth) {
  const [, margin, start] = lines[0].match(ITEM);
  const made = start ? element("ol", { start }) : element("ul", {});
  let item;
  while ((item = lines[0]?.match(ITEM)) && item[1] === margin && !item[2] === !start) {
    const width = item[0].length;
    const first = lines.shift().slice(width);
    const more = take(lines, (line) => !line.trim() || indent(line) > margin.length);
    const inner = more.map((line) => line.slice(Math.min(width, indent(line))));
    made.append(element("li", {}, ...blocks([first, ...inner], depth + 1)));
  }
  return made;
}

function table(lines) {
  const [head, , ...body] = take(lines, (line) => ROW.test(line));
  const row = (line, tag) => {
    const cells = line.trim().replace(/^\||\|$/g, "").split("|");
    return element("tr", {}, ...cells.map((cell) => element(tag, {}, ...inline(cell.trim()))));
  };
  return element("table", {}, row(head, "th"), ...body.map((line) => row(line, "td")));
}

function paragraph(lines) {
  const plain = (line) => line.trim() && ![FENCE, HEADING, ITEM, QUOTE, ROW].some((start) => start.test(line));
  return element("p", {}, ...inline([lines.shift(), ...take(lines, plain)].join("\n").trimStart()));
}

/** Removes one block from the front of `lines`. */
function block(lines, depth) {
  const [line, next = ""] = lines;
  if (FENCE.test(line)) return code(lines);
  if (HEADING.test(line)) return element("h3", {}, ...inline(lines.shift().match(HEADING)[1]));
  if (RULE.test(line)) return lines.shift() && element("hr", {});
  if (ROW.test(line) && UNDER_HEAD.test(next)) return table(lines);
  if (depth < DEEPEST && ITEM.test(line)) return list(lines, depth);
  if (depth < DEEPEST && QUOTE.test(line)) {
    const quoted = take(lines, (line) => QUOTE.test(line)).map((line) => line.replace(QUOTE, ""));
    return element("blockquote", {}, ...blocks(quoted, depth + 1));
  }
  return paragraph(lines);
}

function blocks(lines, depth) {
  const made = [];
  while (lines.length > 0) {
    if (lines[0].trim()) made.push(block(lines, depth));
    else lines.shift();
  }
  return made;
}

export const markdown = (text) => blocks(text.split("\n"), 0);
