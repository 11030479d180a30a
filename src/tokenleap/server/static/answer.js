// This module draws one answer: its Markdown, coloured by drafter, and its figures.

import { element, markdown } from "./markdown.js";

const hues = new Map([["model", 145], ["lookup", 215], ["grammar", 40], ["prediction", 290], ["universal", 345]]);

export function button(label, action, className = "") {
  return element("button", [label], { type: "button", className, onclick: action });
}

export function copyButton(text, label) {
  const node = button(label, async () => {
    // Browsers offer the clipboard only to localhost and HTTPS. Elsewhere, copying a selection still works.
    if (navigator.clipboard) await navigator.clipboard.writeText(text);
    else {
      const area = document.body.appendChild(element("textarea", [text]));
      area.select();
      document.execCommand("copy");
      area.remove();
    }
    node.textContent = "Copied";
    setTimeout(() => (node.textContent = label), 1500);
  });
  return node;
}

function coloured(text, drafter) {
  if (!drafter) return text;
  if (!hues.has(drafter)) hues.set(drafter, (hues.size * 85 + 15) % 360); // A drafter may have any other name.
  const span = element("span", [text], { title: drafter });
  span.dataset.drafter = drafter;
  span.style.setProperty("--hue", hues.get(drafter));
  return span;
}

// `spans` hold all that the model wrote, of which `text` is the part that starts at `start`.
function fill(box, text, spans, start) {
  box.replaceChildren(...markdown(text));
  const walker = document.createTreeWalker(box, NodeFilter.SHOW_TEXT);
  const nodes = [];
  while (walker.nextNode()) nodes.push(walker.currentNode);
  let cursor = 0, index = 0, spanStart = -start;
  for (const node of start < 0 ? [] : nodes) {
    const from = node.data === "•" ? -1 : text.indexOf(node.data, cursor);
    if (from < 0) continue;
    cursor = from + node.length;
    const pieces = [];
    for (; index < spans.length; spanStart += spans[index++][0].length) {
      const [written, drafter] = spans[index];
      const piece = written.slice(Math.max(from - spanStart, 0), cursor - spanStart);
      if (piece) pieces.push(coloured(piece, drafter));
      if (spanStart + written.length >= cursor) break;
    }
    node.replaceWith(...pieces);
  }
  for (const code of box.querySelectorAll("pre")) {
    const frame = element("div", [copyButton(code.textContent, "Copy code")], { className: "code" });
    code.replaceWith(frame);
    frame.append(code);
  }
}

export const wholeText = (answer) => answer.spans.map(([text]) => text).join("");

export function newPanel() {
  return document.getElementById("answer").content.firstElementChild.cloneNode(true);
}

export function draw(panel, answer) {
  const part = (name) => panel.querySelector(name);
  const { reasoning, content, spans, tokens, seconds, passes } = answer;
  const whole = wholeText(answer);
  part("h2").textContent = answer.title;
  part(".thought").hidden = !reasoning;
  const showReasoning = () => part(".thought").open && fill(part(".reasoning"), reasoning, spans, whole.indexOf(reasoning));
  part(".thought").ontoggle = showReasoning;
  showReasoning();
  fill(part(".text"), content, spans, whole.lastIndexOf(content));
  const drafters = [...new Set(spans.map(([, drafter]) => drafter))].filter(Boolean);
  part(".legend").replaceChildren(...drafters.map((drafter) => coloured(drafter, drafter)));
  part(".figures").textContent = passes
    ? `${((tokens - 1) / seconds).toFixed(1)} tokens/s · ${((tokens - 1) / passes).toFixed(2)} tokens per pass · ` +
      `${tokens} tokens in ${seconds.toFixed(1)} s`
    : "";
  part(".note").textContent = answer.note;
  part(".note").classList.toggle("error", answer.failed);
}
