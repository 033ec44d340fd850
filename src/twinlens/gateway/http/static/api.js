// Calls to the server. An error's message is fit to show, and its `status` is 0 if no proper answer came.

const FULL = 429;
const BAD_INPUT = [400, 413];

export const credentials = { key: "" };

export async function request(path, options = {}) {
  const headers = credentials.key ? { Authorization: `Bearer ${credentials.key}` } : {};
  const response = await fetch(path, { ...options, headers }).catch(() => null);
  if (response?.ok) return response;
  if (response?.status === FULL) {
    await new Promise((resolve) => setTimeout(resolve, 1000));
    return request(path, options);
  }
  const message = (await response?.json().catch(() => null))?.error?.message;
  if (!message) throw unreachable();
  throw Object.assign(new Error(message), { status: response.status, isBadInput: BAD_INPUT.includes(response.status) });
}

export async function call(path, options) {
  return (await request(path, options)).json().catch(() => Promise.reject(unreachable()));
}

function unreachable() {
  return Object.assign(new Error("the server does not answer. Is it still running?"), { status: 0 });
}

/** Runs `action` now and then, while the tab is in view. */
export async function repeat(action, milliseconds) {
  for (let isFirst = true; ; isFirst = false) {
    if (isFirst || !document.hidden) await action();
    await new Promise((resolve) => setTimeout(resolve, milliseconds));
  }
}
