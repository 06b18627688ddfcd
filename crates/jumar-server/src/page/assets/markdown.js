// An answer's Markdown, parsed by markdown-it and built as elements. Tags, links and images stay as
// text: an answer can neither run anything nor make the browser fetch anything.

import { element } from "./dom.js";
import MarkdownIt from "./vendor/markdown-it.js";

/** Marks that Markdown would swallow, though a model means them to be read. */
const LITERAL = new RegExp(
  [
    // Multiplication, as in 2*(3+4). Chinese and Japanese set **bold** between letters, so a power
    // needs Latin operands.
    /(?<=[\p{L}\p{N})\]%!])\*(?=[\p{L}\p{N}\p{Sc}([√]|[-+.]\d)/u,
    /(?<=[\w)\]])\*\*(?=[\w([]|[-+.]\d)/u,
    // Names such as __init__.
    /_+/u,
    // The backslashes of formulas and paths.
    /\\(?![*_`|])/u,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "uy",
);

const parser = new MarkdownIt({ html: false }).disable(["autolink", "entity", "image", "link", "reference"]);
parser.inline.ruler.before("escape", "literal", (state, silent) => {
  LITERAL.lastIndex = state.pos;
  const [marks] = LITERAL.exec(state.src) ?? [];
  if (!marks) return false;
  if (!silent) state.pending += marks;
  state.pos += marks.length;
  return true;
});

/** The element that a token opens. The page's own headings outrank those of an answer. */
function opened(token) {
  const { type, tag, info } = token;
  if (type === "heading_open") return element("h3", {});
  if (type === "ordered_list_open") return element(tag, { start: token.attrGet("start") ?? 1 });
  // An item keeps the number that the model gave it.
  return element(tag, type === "list_item_open" && info ? { value: Number(info) } : {});
}

function leaf({ type, content }) {
  switch (type) {
    case "fence":
    case "code_block":
      return element("pre", { tabIndex: 0 }, element("code", {}, content.replace(/\n$/, "")));
    case "code_inline":
      return element("code", {}, content);
    case "hr":
      return element("hr", {});
    case "softbreak":
    case "hardbreak":
      return "\n";
    default:
      return content;
  }
}

/** The blocks of `text`. */
export function markdown(text) {
  const open = [element("div", {})];
  for (const token of parser.parse(text, {}).flatMap((block) => block.children ?? block)) {
    if (token.nesting > 0) open.push(open.at(-1).appendChild(opened(token)));
    else if (token.nesting < 0) open.pop();
    else open.at(-1).append(leaf(token));
  }
  return [...open[0].children];
}
