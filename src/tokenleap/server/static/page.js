// Text from the user or the model enters the page only as textContent.

const byId = (id) => document.getElementById(id);
const chat = byId("chat");
const hues = new Map([["model", 145], ["lookup", 215], ["grammar", 40], ["prediction", 290], ["universal", 345]]);
let messages = [];
let running = null; // the AbortController of the request in progress

function element(tag, className, text) {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function coloured(text, drafter) {
  const span = element("span", "", text);
  if (drafter) {
    if (!hues.has(drafter)) hues.set(drafter, (hues.size * 85 + 15) % 360); // for a drafter of any other name
    span.dataset.drafter = span.title = drafter;
    span.style.setProperty("--hue", hues.get(drafter));
  }
  return span;
}

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (byId("key").value) headers.Authorization = `Bearer ${byId("key").value}`;
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) byId("key-label").hidden = false;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const events = (rest + read.value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      if (event.startsWith(":")) continue; // a keep-alive
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection was lost.");
}

// Keeps the end in view, unless the reader has scrolled away. Measuring forces a layout, so it is done once per frame.
let frame = null;
function follow() {
  if (frame !== null) return;
  const atEnd = chat.scrollHeight - chat.scrollTop - chat.clientHeight < 120;
  frame = requestAnimationFrame(() => {
    frame = null;
    if (atEnd) chat.scrollTop = chat.scrollHeight;
  });
}

function setRunning(controller) {
  running = controller;
  byId("stop").hidden = !controller;
  byId("send").hidden = Boolean(controller);
  for (const button of document.querySelectorAll(".replay, #clear")) button.disabled = Boolean(controller);
}

// Times start at the first token. A replay finds its prompt cached, so including prefill would favour it.
async function answer(row, title, request) {
  const panel = byId("answer").content.firstElementChild.cloneNode(true);
  const part = (name) => panel.querySelector(name);
  part("h2").textContent = title;
  follow();
  row.append(panel);
  const result = { panel, text: "", content: "", tokens: 0, seconds: 0, complete: false };
  const drafters = new Set();
  let start, run, passes = 0; // `run` is the last span of text
  setRunning(new AbortController());
  try {
    const body = JSON.stringify({ ...request, stream: true, stream_options: { include_drafts: true } });
    const response = await call("v1/chat/completions", { method: "POST", body, signal: running.signal });
    for await (const { choices, drafts } of chunks(response)) {
      follow();
      for (const [text, drafter] of drafts.spans) {
        if (run && run.dataset.drafter === (drafter ?? undefined)) run.firstChild.appendData(text);
        else part(".text").append((run = coloured(text, drafter)));
        result.text += text;
        if (drafter && !drafters.has(drafter)) part(".legend").append(coloured(drafter, drafter));
        drafters.add(drafter);
      }
      result.content += choices[0].delta.content ?? "";
      result.tokens += drafts.tokens;
      if (start === undefined) {
        start = performance.now();
      } else if (drafts.tokens) {
        passes += 1;
        result.seconds = Math.max(performance.now() - start, 1) / 1000;
        const decoded = result.tokens - 1;
        part(".figures").textContent =
          `${(decoded / result.seconds).toFixed(1)} tokens/s · ${(decoded / passes).toFixed(2)} tokens per pass · ` +
          `${result.tokens} tokens in ${result.seconds.toFixed(1)} s`;
      }
    }
    result.complete = true;
  } catch (error) {
    const stopped = error.name === "AbortError";
    part(".note").textContent = stopped ? "Stopped." : error.message;
    part(".note").classList.toggle("error", !stopped);
  } finally {
    setRunning(null);
  }
  return result;
}

function offerReplay(row, request, first) {
  const button = element("button", "replay", "Replay without drafts");
  button.addEventListener("click", async () => {
    button.remove();
    const limit = first.complete ? {} : { max_tokens: first.tokens };
    const second = await answer(row, "Without drafts", { ...request, ...limit, draft: "none" });
    if (!second.complete) return;
    const ratio = first.seconds ? `, which took ${(second.seconds / first.seconds).toFixed(1)} times as long` : "";
    const same = first.complete ? second.text === first.text : second.text.startsWith(first.text);
    second.panel.querySelector(".note").textContent = same ? `The same text${ratio}.` : "The text differs.";
  });
  follow();
  first.panel.append(button);
}

async function ask(event) {
  event.preventDefault();
  const content = byId("message").value;
  if (running || !content.trim()) return;
  byId("message").value = "";
  const row = element("div", "answers", "");
  chat.append(element("p", "question", content), row);
  chat.scrollTop = chat.scrollHeight;
  const request = {
    messages: [...messages, { role: "user", content }],
    temperature: Number(byId("temperature").value),
    seed: Math.floor(Math.random() * 2 ** 31),
  };
  const result = await answer(row, "With drafts", request);
  if (!result.tokens) return;
  messages = [...request.messages, { role: "assistant", content: result.content }];
  offerReplay(row, request, result);
}

async function showModel() {
  try {
    byId("model").textContent = (await (await call("v1/models")).json()).data[0].id;
  } catch (error) {
    byId("model").textContent = byId("key-label").hidden ? error.message : "Enter the server's API key.";
  }
}

byId("ask").addEventListener("submit", ask);
byId("message").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) ask(event);
});
byId("stop").addEventListener("click", () => running?.abort());
byId("clear").addEventListener("click", () => {
  messages = [];
  chat.replaceChildren(chat.firstElementChild);
});
byId("key").addEventListener("change", showModel);
showModel();
