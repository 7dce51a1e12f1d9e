// Requests to the service, and the token that they carry.

const ROOT = new URL("..", import.meta.url);
const TOKEN_KEY = `sluicegate token for ${ROOT.pathname}`;
const READ_PATIENCE_MS = 15_000;
const WRITE_PATIENCE_MS = 60_000;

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

  get isOutage() {
    return this.isUncertain || this.type === "unavailable";
  }
}

export const token = {
  get: () => sessionStorage.getItem(TOKEN_KEY),
  set: (value) => sessionStorage.setItem(TOKEN_KEY, value),
  forget: () => sessionStorage.removeItem(TOKEN_KEY),
};

const TYPE_WORDS = {
  int: "a whole number",
  float: "a number",
  str: "text",
  bool: "true or false",
  array: "a list",
  object: "an object",
  null: "null",
};

/** A refused value is described with Python's names for types, as in "Expected `int | null`". */
function inPlainWords(detail) {
  return String(detail).replace(/(?<=Expected |, got )`([\w |]+)`/g, (_, types) =>
    types
      .split(" | ")
      .map((type) => TYPE_WORDS[type] ?? type)
      .join(" or "),
  );
}

function noAnswer() {
  throw new Problem("The service did not answer.");
}

/** The response, once its headers show that it is a success from the service itself. */
export async function open(path, options) {
  const headers = token.get() ? { authorization: `Bearer ${token.get()}` } : {};
  const request = { ...options, headers, cache: "no-store" };
  const response = await fetch(new URL(path, ROOT), request).catch(noAnswer);
  const mediaType = response.headers.get("content-type") ?? "";
  if (response.ok && /^(application\/json|text\/event-stream)/.test(mediaType)) return response;
  if (mediaType.startsWith("application/problem+json")) {
    const { title, detail, type, field } = await response.json().catch(noAnswer);
    // A 403 is denied too, but signing in would not help with it.
    const wantsToken = response.headers.get("www-authenticate") === "Bearer";
    const missing = wantsToken ? "needs-token" : "needs-sign-in";
    const name = response.status === 401 ? missing : type?.split(":").at(-1);
    throw new Problem(`${title}: ${inPlainWords(detail)}.`, name, field);
  }
  throw new Problem(`Something in front of the service answered HTTP ${response.status}.`);
}

/** The answer as JSON text, since parsing rounds large numbers and reorders keys. */
export async function read(path, ...signals) {
  const signal = AbortSignal.any([...signals, AbortSignal.timeout(READ_PATIENCE_MS)]);
  return (await open(path, { signal })).text().catch(noAnswer);
}

/** `body` is a value, or JSON text to send as it is. `exact` gives the answer as text. */
export async function write(path, body, { method = "POST", exact = false } = {}) {
  const text = typeof body === "string" ? body : JSON.stringify(body);
  const signal = AbortSignal.timeout(WRITE_PATIENCE_MS);
  const response = await open(path, { method, body: text, signal });
  return (exact ? response.text() : response.json()).catch(noAnswer);
}

export function taskPath(id) {
  // No task has such an id, and even when escaped it would name another route.
  if (/\/|^\.\.?$/.test(id)) throw new Problem("There is no such task.", "task-not-found");
  return `tasks/${encodeURIComponent(id)}`;
}

/** An id made here lets a request be sent again. `crypto.randomUUID` would need HTTPS. */
export function newId() {
  const bytes = crypto.getRandomValues(new Uint8Array(8));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}
