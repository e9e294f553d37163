export const byId = (id) => document.getElementById(id);

// The only way that the page makes elements: strings become text nodes, so nothing is ever parsed as HTML.
export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export const figure = (value) =>
  value.toLocaleString("en", value < 10 ? { maximumSignificantDigits: 2 } : { maximumFractionDigits: value < 100 ? 1 : 0 });

// Paths are relative, so that the page works under --api-prefix and behind a proxy.
export async function request(path, body, signal) {
  const key = sessionStorage.getItem("key");
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    body: JSON.stringify(body),
    headers: key ? { Authorization: `Bearer ${key}` } : {},
    signal,
  });
  byId("key-form").hidden = response.status !== 401;
  if (!response.ok) {
    const reply = await response.json().catch(() => ({}));
    throw Object.assign(new Error(reply.error?.message ?? `HTTP ${response.status}`), { status: response.status });
  }
  return response;
}

byId("key-form").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value.trim());
  byId("key").value = "";
};
