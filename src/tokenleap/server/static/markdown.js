// This module turns the Markdown that models write into DOM nodes.
// Nothing is parsed as HTML, and an image is only a link to it.
// A mark is markup only where it can hardly be anything else, by the rules of the terminal's `markdown_parser.py`.

const FENCE = /^(\s*)(`{3,}(?=[^`]*$)|~{3,}(?=\s*\w*\s*$))\s*(.*)/s;
const HEADING = /^ {0,3}(#{1,6})[ \t]+(\S.*)/s;
const RULE = /^ {0,3}([-*_])(\s*\1){2,}\s*$/;
const QUOTE = /^ {0,3}>(\s|$)/;
const ITEM = /^( *)([-*+]|(\d{1,9})[.)])( +|$)/;
const UNDER_HEADER = /^(?=.*\|)(?=.*-)[\s|:-]+$/;

const CODE = /(?<!`)(?<ticks>`+)(?!`)(?<code>.{1,2000}?)(?<!`)\k<ticks>(?!`)/u.source;
const CELL = new RegExp(String.raw`(?<cell>(?:\\\||${CODE}|[^|])*)(?:\||$)`, "gu");
const LINK = /!?\[(?<label>[^[\]]{1,500})\]\((?<url>https?:\/\/(?:[^\s()]|\([^\s()]*\)){1,2000})\)/u.source;
const UNSPACED = /[\u2e80-\u9fff\uac00-\ud7af\uff00-\uffef]/u.source; // These scripts put no spaces around a bold word.
const WORD = /[\p{L}\p{N}_]/u.source;
const OPENS = String.raw`(?:(?<!\S)|(?<=[(\["'“‘—])(?=[*~]+(?:${WORD}|\x60))|(?<=${UNSPACED})(?=\*\*|~~))`;
const CLOSES = String.raw`(?=$|[\s—]|['’]s\b|-\p{L}|[.,;:!?)\]"'”’…]+(?![.,;:!?)\]"'”’…]|${WORD})|(?<=\*\*|~~)${UNSPACED})`;
// A span holds whole pieces of code, so that a star in code never closes it.
const INNER = /(?![\s.,;:/)\]]|(?<=\*)\*|(?<=~)~)(?<inner>(?:`[^`]*`|[^`]){1,2000}?)(?<![\s([{/^\\])/u.source;
const SPAN = String.raw`${OPENS}(?<mark>\*{1,3}|~~)${INNER}\k<mark>${CLOSES}`;
const INLINE = new RegExp([CODE, LINK, SPAN].join("|"), "gu");
const MAX_DEPTH = 12;

export function element(tag, children = [], properties = {}) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

// Text nodes are pieces of `text`, in order, so that the caller can find where they came from.
export function markdown(text) {
  return blocks(text.split(/\r?\n/), 0);
}

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [paragraph(lines)];
  const nodes = [];
  let at = 0;
  const take = (belongs) => {
    const start = at;
    while (at < lines.length && belongs(lines[at], at)) at += 1;
    return lines.slice(start, at);
  };
  const startsTable = (index) => lines[index].includes("|") && UNDER_HEADER.test(lines[index + 1] ?? "");
  const startsBlock = (line, index) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((kind) => kind.test(line)) || startsTable(index);

  while (at < lines.length) {
    const line = lines[at];
    let match;
    if (!line.trim()) {
      at += 1;
    } else if ((match = line.match(FENCE))) {
      at += 1;
      const closer = new RegExp(`^\\s{0,${match[1].length + 3}}${match[2]}+\\s*$`);
      const code = take((each) => !closer.test(each)).map((each) => outdented(each, match[1].length));
      if (match[3]) nodes.push(element("p", [match[3]], { className: "language" }));
      nodes.push(element("pre", [element("code", separated(code.map((each) => [each]), () => "\n"))]));
      at += 1;
    } else if ((match = line.match(HEADING))) {
      nodes.push(element(`h${Math.min(match[1].length + 2, 6)}`, inline(match[2])));
      at += 1;
    } else if (RULE.test(line)) {
      nodes.push(element("hr"));
      at += 1;
    } else if (QUOTE.test(line)) {
      const quoted = take((each) => QUOTE.test(each)).map((each) => each.replace(QUOTE, ""));
      nodes.push(element("blockquote", blocks(quoted, depth + 1)));
    } else if ((match = line.match(ITEM))) {
      const [marker, indent, written, number] = match;
      const tag = number ? "OL" : "UL";
      if (nodes.at(-1)?.tagName !== tag) nodes.push(element(tag));
      at += 1;
      const inside = take((each) => !each.trim() || each.search(/\S/) > indent.length + 1);
      const item = [line.slice(marker.length), ...inside.map((each) => outdented(each, marker.length))];
      // The browser would number the items by itself, and would show the signs of a diff as bullets.
      const shown = element("span", [written === "*" ? "•" : written], { className: "marker" });
      nodes.at(-1).append(element("li", [shown, element("div", blocks(item, depth + 1))]));
    } else if (startsTable(at)) {
      const [header, , ...rows] = take((each) => each.includes("|"));
      nodes.push(element("table", [row(header, "th"), ...rows.map((each) => row(each, "td"))]));
    } else {
      nodes.push(paragraph(take((each, index) => each.trim() && !startsBlock(each, index))));
    }
  }
  return nodes;
}

function outdented(line, spaces) {
  return line.slice(Math.min(spaces, line.search(/[^ ]|$/)));
}

function separated(groups, separator) {
  return groups.flatMap((group, index) => (index ? [separator(), ...group] : group));
}

function paragraph(lines) {
  return element("p", separated(lines.map((line) => inline(line)), () => "\n"));
}

function row(line, tag) {
  const cells = [...line.trim().replace(/^\|/, "").matchAll(CELL)].filter(([whole]) => whole);
  return element("tr", cells.map(({ groups }) => element(tag, inline(groups.cell.trim().replaceAll("\\|", "|")))));
}

function inline(text, depth = 0) {
  const nodes = [];
  let end = 0;
  for (const match of depth > MAX_DEPTH ? [] : text.matchAll(INLINE)) {
    const { code, label, url, mark, inner } = match.groups;
    nodes.push(text.slice(end, match.index));
    end = match.index + match[0].length;
    if (code) nodes.push(element("code", [code.replace(/^ (.*\S.*) $/, "$1")]));
    else if (url) nodes.push(element("a", inline(label, depth + 1), { href: url, title: url, target: "_blank", rel: "noreferrer" }));
    else {
      const tags = mark === "~~" ? ["del"] : [["em"], ["strong"], ["em", "strong"]][mark.length - 1];
      nodes.push(...tags.reduce((children, tag) => [element(tag, children)], inline(inner, depth + 1)));
    }
  }
  return [...nodes, text.slice(end)].filter(Boolean);
}
