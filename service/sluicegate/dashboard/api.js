// Requests to the service, and the token that they carry.

const ROOT = new URL("..", import.meta.url);
const TOKEN_KEY = `sluicegate token for ${ROOT.pathname}`;
const PATIENCE_MS = 10_000;

/** A request that did not succeed. `type` is the service's name for why, if it gave one. */
export class Problem extends Error {
  constructor(message, type = "no-answer", field = null) {
    super(message);
    this.type = type;
    this.field = field;
  }

  /** Whether a write that ended so may have happened all the same. */
  get isUncertain() {
    return this.type === "no-answer" || this.type === "outcome-unknown";
  }
}

export const token = {
  get: () => sessionStorage.getItem(TOKEN_KEY),
  set: (value) => sessionStorage.setItem(TOKEN_KEY, value),
  forget: () => sessionStorage.removeItem(TOKEN_KEY),
};

async function request(method, path, body) {
  const headers = token.get() ? { authorization: `Bearer ${token.get()}` } : {};
  const options = { method, headers, body, signal: AbortSignal.timeout(PATIENCE_MS) };
  let response, text;
  try {
    response = await fetch(new URL(path, ROOT), { ...options, cache: "no-store" });
    text = await response.text();
  } catch {
    throw new Problem("The service cannot be reached.");
  }
  const mediaType = response.headers.get("content-type") ?? "";
  if (response.ok && mediaType.startsWith("application/json")) return text;
  if (mediaType.startsWith("application/problem+json")) {
    const { title, detail, type, field } = JSON.parse(text);
    throw new Problem(`${title}: ${detail}.`, type?.split(":").at(-1), field);
  }
  throw new Problem(`Something in front of the service answered HTTP ${response.status}.`);
}

const get = async (path) => JSON.parse(await request("GET", path));
const post = async (path, body) => JSON.parse(await request("POST", path, body));

function taskPath(id) {
  // No task has such an id, and even when escaped it would name another route.
  if (/\/|^\.\.?$/.test(id)) throw new Problem("There is no such task.", "task-not-found");
  return `tasks/${encodeURIComponent(id)}`;
}

export const overview = () => get("overview");
export const openapi = () => get("openapi.json");
export const page = (query) => get(`tasks?${new URLSearchParams({ ...query, payloads: false })}`);
export const attempts = async (id) => (await get(`${taskPath(id)}/attempts`)).attempts;
export const cancel = (id) => post(`${taskPath(id)}/cancel?wait=0`);
export const retry = (id) => post(`${taskPath(id)}/retry`);

// These two deal in JSON text, because a JavaScript number cannot hold every integer.
export const taskText = (id) => request("GET", taskPath(id));
export const submitText = (body) => post("tasks", body);
