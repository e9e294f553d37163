import { byId, element, figure, request } from "./common.js";

const POLL_MS = 500;
const CHART_POINTS = 60;
const RATE_POINTS = 4; // a rate is taken over this many polls
// Timing the kernels pauses the engine for a few steps, so it is done at most this often and for this share of the time.
const MEASURE_MS = 15000;
const MEASURE_SHARE = 0.01;

const samples = [];
const rates = { generated: Array(CHART_POINTS).fill(0), prompt: Array(CHART_POINTS).fill(0) };
const measured = { due: 0, steps: -1 };

const percent = (share) => `${Math.round(100 * share)}%`;
const duration = (microseconds) => (microseconds < 1000 ? `${figure(microseconds)} µs` : `${figure(microseconds / 1000)} ms`);
const setText = (id, text) => (byId(id).textContent = text);

function setState(text, className) {
  if (byId("state").textContent !== text) Object.assign(byId("state"), { textContent: text, className });
}

function showRates(stats) {
  samples.push({ at: performance.now(), generated: stats.generated_tokens, prompt: stats.prompt_tokens });
  samples.splice(0, samples.length - RATE_POINTS - 1);
  const [first, last] = [samples[0], samples.at(-1)];
  for (const [name, values] of Object.entries(rates)) {
    values.shift();
    values.push(Math.max(0, (1000 * (last[name] - first[name])) / (last.at - first.at) || 0)); // a new engine counts from 0
    const top = Math.max(...values, 1);
    const line = values.map((value, index) => `${(100 * index) / (CHART_POINTS - 1)},${29 - (27 * value) / top}`).join(" ");
    const [area, outline] = byId(`${name}-chart`).children;
    area.setAttribute("d", `M0,30 L${line} 100,30Z`);
    outline.setAttribute("d", `M${line}`);
    setText(`${name}-rate`, figure(values.at(-1)));
  }
}

function showSlots(info, stats) {
  const cells = Array.from({ length: info.slots }, (_, index) => {
    const slot = stats.slots.find((busy) => busy.slot === index);
    const doing = slot ? `prompt of ${slot.prompt_tokens}, ${slot.generated_tokens} generated` : "idle";
    return element("i", { className: slot?.state ?? "", title: `Slot ${index}: ${doing}` });
  });
  byId("slots").replaceChildren(...cells);
  setText("slots-busy", stats.slots.length);
  setText("slots-total", `of ${info.slots} busy${stats.waiting ? `, ${stats.waiting} waiting` : ""}`);
}

function showPool(info, stats) {
  setText("kv-share", percent(stats.pages_in_use / stats.pages));
  setText("kv-total", `of ${figure(info.pool_tokens)} tokens`);
  byId("kv-used").style.width = `${(100 * stats.pages_in_use) / stats.pages}%`;
  byId("kv-cached").style.width = `${(100 * stats.pages_cached) / stats.pages}%`;
}

// A kernel is held against whichever limit it comes nearer to: memory or arithmetic.
function nearestLimit(kernel, limits) {
  const perSecond = 1e6 / kernel.microseconds;
  const [memory, arithmetic] = [(kernel.bytes * perSecond) / limits.bandwidth, (kernel.flops * perSecond) / limits.flops]
    .map((share) => (Number.isFinite(share) ? share : 0));
  if (arithmetic > memory) return [arithmetic, `${figure((kernel.flops * perSecond) / 1e9)} GFLOP/s`];
  return [memory, kernel.bytes && kernel.microseconds ? `${figure((kernel.bytes * perSecond) / 1e9)} GB/s` : ""];
}

function meter(share, className, text, detail) {
  const fill = element("i", { className });
  fill.style.width = percent(Math.min(share, 1));
  const caption = element("p", {}, element("b", {}, text), element("span", {}, detail));
  return element("td", {}, caption, element("div", { className: "bar" }, fill));
}

function kernelRow(kernel, total, limits) {
  const [share, rate] = nearestLimit(kernel, limits);
  const name = element("p", {}, element("b", {}, kernel.label), " ", element("code", {}, kernel.kernel));
  const rules = element("p", { className: "rules" }, ...kernel.rules.map((rule) => element("span", {}, rule)));
  return element(
    "tr",
    {},
    element("td", {}, name, rules),
    meter(kernel.microseconds / total, "prefill", duration(kernel.microseconds), `${kernel.calls}×`),
    meter(share, "decode", share ? percent(share) : "–", rate),
  );
}

async function measure() {
  const started = performance.now();
  byId("measure").disabled = true;
  try {
    const times = await (await request("kernels/times")).json();
    const total = times.kernels.reduce((sum, kernel) => sum + kernel.microseconds, 0);
    const slowestFirst = times.kernels.sort((a, b) => b.microseconds - a.microseconds);
    const limit = times.bandwidth ? ` The device's measured limit is ${figure(times.bandwidth / 1e9)} GB/s.` : "";
    byId("kernel-rows").replaceChildren(...slowestFirst.map((kernel) => kernelRow(kernel, total, times)));
    setText("kernel-summary", `A step of ${times.width} token${times.width > 1 ? "s" : ""} takes ${duration(total)}.${limit}`);
  } catch (error) {
    setText("kernel-summary", error.message);
  }
  measured.due = started + Math.max(MEASURE_MS, (performance.now() - started) / MEASURE_SHARE);
  byId("measure").disabled = false;
}

async function poll() {
  try {
    const { info, stats, loading } = await (await request("status")).json();
    if (!info) return setState(loading, "waiting");
    setState("ready", "ready");
    setText("model", info.model_name);
    setText("device", `on ${info.device_name}`);
    showRates(stats);
    showSlots(info, stats);
    showPool(info, stats);
    if (stats.steps !== measured.steps && performance.now() > measured.due && !byId("measure").disabled) {
      measured.steps = stats.steps;
      measure();
    }
  } catch (error) {
    setState(error.status === 401 ? "needs a key" : error.status ? error.message : "offline", "failed");
  }
}

byId("measure").onclick = measure;
for (;;) {
  if (!document.hidden) await poll();
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}
