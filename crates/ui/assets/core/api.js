// Requests to the agent that served the console.

const TOKEN = "muster.token";
/** A connection that is cut without a word would otherwise stop all updates. */
const PATIENCE_MS = 60_000;

/** `status` is 0 if the agent gave no answer. */
export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export function storedToken() {
  return sessionStorage.getItem(TOKEN) ?? localStorage.getItem(TOKEN);
}

/** Keeps a token for this tab, or else for the browser. `null` forgets it. */
export function storeToken(token, { lasting = false } = {}) {
  sessionStorage.removeItem(TOKEN);
  localStorage.removeItem(TOKEN);
  if (token !== null) (lasting ? localStorage : sessionStorage).setItem(TOKEN, token);
}

/** A template tag that escapes what is put in, as in path`job/${id}/why`. */
export function path(pieces, ...values) {
  return String.raw(pieces, ...values.map(encodeURIComponent));
}

/** Leaves out what is empty, and repeats a name for each item of a list. */
export function queryString(query) {
  const pairs = Object.entries(query).flatMap(([name, value]) =>
    [value].flat().map((item) => [name, item]),
  );
  const text = new URLSearchParams(pairs.filter(([, value]) => value != null && value !== ""));
  return text.size > 0 ? `?${text}` : "";
}

export async function request(route, options = {}) {
  const { method, query = {}, body, token = storedToken() } = options;
  let response;
  try {
    response = await fetch(`/v1/${route}${queryString(query)}`, {
      method,
      headers: token ? { "X-Nomad-Token": token } : {},
      body: body && JSON.stringify(body),
      signal: options.signal ?? AbortSignal.timeout(PATIENCE_MS),
      cache: "no-store",
      redirect: "error",
    });
  } catch {
    throw new ApiError(0, "The agent does not answer.");
  }
  if (!response.ok) throw new ApiError(response.status, await response.text());
  return response;
}

export async function get(route, query) {
  return (await request(route, { query })).json();
}

/** For the lists that are paged by a token. */
export async function getPage(route, query) {
  const response = await request(route, { query });
  return { rows: await response.json(), next: response.headers.get("X-Nomad-NextToken") };
}

export async function put(route, body, query) {
  const text = await (await request(route, { method: "PUT", body, query })).text();
  return text ? JSON.parse(text) : null;
}

export async function remove(route, query) {
  await request(route, { method: "DELETE", query });
}

/** For `catch`: what does not exist is `null`. */
export function unlessMissing(error) {
  if (error.status === 404) return null;
  throw error;
}

/** Hands over a response's text in pieces, as it arrives. */
export async function readText(response, take) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    take(piece.value);
  }
}
