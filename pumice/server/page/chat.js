import { byId, element, figure, request } from "./common.js";
import { markdown } from "./markdown.js";

const log = byId("messages");
let history = [];
let running = null; // the AbortController of the reply that is streaming

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const lines = (pending + piece.value).split("\n");
    pending = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice("data: ".length));
  }
}

// Draws a reply at most once a frame, however fast its tokens come.
class Reply {
  content = "";
  reasoning = "";
  #frame = 0;
  #thoughts = element("details", { hidden: true }, element("summary", {}, "Reasoning"), element("p"));
  #text = element("div", { className: "text" });
  note = element("p", { className: "note" });
  node = element("article", { className: "assistant" }, this.#thoughts, this.#text, this.note);

  add(delta = {}) {
    this.content += delta.content ?? "";
    this.reasoning += delta.reasoning_content ?? "";
    this.#frame ||= requestAnimationFrame(() => this.draw());
  }

  draw() {
    const following = log.scrollHeight - log.scrollTop - log.clientHeight < 80;
    this.#frame = 0;
    this.#thoughts.hidden = !this.reasoning;
    this.#thoughts.lastChild.textContent = this.reasoning.trim();
    // Finished blocks stay in place, so that they can be selected while the rest streams.
    const blocks = markdown(this.content);
    const same = blocks.findIndex((block, index) => !block.isEqualNode(this.#text.children[index] ?? null));
    const kept = same < 0 ? blocks.length : same;
    while (this.#text.children.length > kept) this.#text.lastChild.remove();
    this.#text.append(...blocks.slice(kept));
    if (following) log.scrollTop = log.scrollHeight;
  }
}

function summary({ predicted_n, predicted_per_second, prompt_n, cache_n, prompt_ms }) {
  const prompt = `prompt of ${prompt_n + cache_n} (${cache_n} cached) in ${figure(prompt_ms)} ms`;
  return `${predicted_n} tokens at ${figure(predicted_per_second ?? 0)} tokens/s · ${prompt}`;
}

async function ask(text) {
  const [turns, question, reply] = [history, { role: "user", content: text }, new Reply()];
  const system = byId("system").value ? [{ role: "system", content: byId("system").value }] : [];
  const option = (id) => (byId(id).value === "" ? undefined : Number(byId(id).value));
  const body = {
    messages: [...system, ...turns, question],
    stream: true,
    temperature: option("temperature"),
    max_tokens: option("max-tokens"),
  };
  log.append(element("article", { className: "user" }, text), reply.node);
  log.scrollTop = log.scrollHeight;
  try {
    for await (const event of events(await request("v1/chat/completions", body, running.signal))) {
      if (event.error) throw new Error(event.error.message);
      reply.add(event.choices[0]?.delta);
      if (event.timings) reply.note.textContent = summary(event.timings);
    }
  } catch (error) {
    const stopped = error.name === "AbortError";
    reply.note.textContent = stopped ? "Stopped" : error.message;
    reply.note.classList.toggle("error", !stopped);
    if (!stopped && !reply.content) byId("prompt").value ||= text; // ready to be sent again
  }
  reply.draw();
  if (reply.content) turns.push(question, { role: "assistant", content: reply.content });
}

function setRunning(controller) {
  running = controller;
  byId("send").textContent = running ? "Stop" : "Send";
  log.ariaBusy = String(Boolean(running));
}

byId("composer").onsubmit = async (event) => {
  event.preventDefault();
  const text = byId("prompt").value;
  if (running) return running.abort();
  if (!text.trim()) return;
  byId("prompt").value = "";
  setRunning(new AbortController());
  await ask(text);
  setRunning(null);
};

byId("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) byId("composer").requestSubmit();
};

byId("clear").onclick = () => {
  running?.abort();
  history = [];
  log.replaceChildren();
  byId("prompt").focus();
};

byId("show-options").onclick = ({ target }) => {
  byId("options").hidden = !byId("options").hidden;
  target.ariaExpanded = String(!byId("options").hidden);
};
