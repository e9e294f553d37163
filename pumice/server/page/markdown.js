// The Markdown that models write, as DOM nodes. HTML in it stays text, and images become links, so nothing is fetched.
import { element } from "./common.js";

const INLINE = new RegExp(
  [
    /\\(?<escaped>[\\`*_~|#[\]<>])/,
    /(?<ticks>`+)(?<code>[^`].*?)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]]*)\]\((?<url>https?:\/\/(?:[^\s()]|\([^\s()]*\))+)\)/,
    /\*\*(?<strong>\S(?:.*?\S)??\*?)\*\*/,
    /~~(?<del>\S.*?)~~/,
    /(?<!\w)(?<mark>[*_])(?<em>[^\s*_](?:.*?[^\s*_])??)\k<mark>(?!\w)/,
  ].map((part) => part.source).join("|"),
  "g",
);
const FENCE = /^(\s*)(`{3,}|~{3,})[^`]*$/;
const HEADING = /^(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[\s|:-]+$/;
const MAX_DEPTH = 16;

function inline(text) {
  const nodes = [];
  let done = 0;
  for (const match of text.matchAll(INLINE)) {
    const { escaped, code, label, url } = match.groups;
    const style = ["strong", "del", "em"].find((tag) => match.groups[tag]);
    nodes.push(text.slice(done, match.index));
    if (style) nodes.push(element(style, {}, ...inline(match.groups[style])));
    else if (url) nodes.push(element("a", { href: url, title: url, target: "_blank", rel: "noreferrer" }, label || url));
    else nodes.push(escaped ?? element("code", {}, code));
    done = match.index + match[0].length;
  }
  return [...nodes, text.slice(done)];
}

function takeWhile(lines, belongs) {
  const end = lines.findIndex((line, index) => !belongs(line, index));
  return lines.splice(0, end < 0 ? lines.length : end);
}

const indentOf = (line) => line.search(/[^ ]|$/);
const outdent = (line, width) => line.slice(Math.min(width, indentOf(line)));
const atTable = (lines, index = 0) => lines[index].includes("|") && TABLE_RULE.test(lines[index + 1] ?? "");

function codeBlock(lines) {
  const [, indent, fence] = lines.shift().match(FENCE);
  const body = takeWhile(lines, (line) => !line.trim().startsWith(fence));
  lines.shift();
  return element("pre", {}, element("code", {}, body.map((line) => outdent(line, indent.length)).join("\n")));
}

function list(lines, depth) {
  const [, , start] = lines[0].match(ITEM);
  const node = start ? element("ol", { start }) : element("ul");
  for (let item; (item = lines[0]?.match(ITEM)) && !item[2] === !start; ) {
    const first = lines.shift().slice(item[0].length);
    const rest = takeWhile(lines, (line) => !line.trim() || indentOf(line) > item[1].length + 1);
    node.append(element("li", {}, ...blocks([first, ...rest.map((line) => outdent(line, item[0].length))], depth)));
  }
  return node;
}

function table(lines) {
  const [head, , ...body] = takeWhile(lines, (line) => line.includes("|"));
  const cells = (line) => line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
  const row = (line, tag) => element("tr", {}, ...cells(line).map((cell) => element(tag, {}, ...inline(cell.trim()))));
  return element("table", {}, row(head, "th"), ...body.map((line) => row(line, "td")));
}

function block(lines, depth) {
  if (depth < MAX_DEPTH) {
    const heading = lines[0].match(HEADING);
    if (FENCE.test(lines[0])) return codeBlock(lines);
    if (heading) return lines.shift() && element(`h${Math.min(heading[1].length + 2, 6)}`, {}, ...inline(heading[2]));
    if (RULE.test(lines[0])) return lines.shift() && element("hr");
    if (ITEM.test(lines[0])) return list(lines, depth + 1);
    if (atTable(lines)) return table(lines);
    if (QUOTE.test(lines[0])) {
      const quoted = takeWhile(lines, (line) => QUOTE.test(line)).map((line) => line.replace(QUOTE, ""));
      return element("blockquote", {}, ...blocks(quoted, depth + 1));
    }
  }
  const continues = (line, index) =>
    !index || (line.trim() && !atTable(lines, index) && ![FENCE, HEADING, RULE, QUOTE, ITEM].some((start) => start.test(line)));
  return element("p", {}, ...inline(takeWhile(lines, continues).join("\n")));
}

function blocks(lines, depth) {
  const nodes = [];
  while (lines.length) {
    if (lines[0].trim()) nodes.push(block(lines, depth));
    else lines.shift();
  }
  return nodes;
}

export const markdown = (text) => blocks(text.split(/\r?\n/), 0);
