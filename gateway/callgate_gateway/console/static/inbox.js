// Keeps the inbox current. It replaces only the parts marked data-live, which hold nothing that one types.
const SECONDS = 5;
const source = document.currentScript.dataset.source;
const latest = new Map();

function replace(part, fresh) {
  if (latest.get(part.id) === fresh.innerHTML) return;
  latest.set(part.id, fresh.innerHTML);
  const ticked = new Set([...part.querySelectorAll(":checked")].map((box) => box.id));
  const focused = part.contains(document.activeElement) && document.activeElement.id;
  const scrolled = part.scrollTop;
  part.replaceChildren(...fresh.childNodes);
  for (const box of part.querySelectorAll("[type=checkbox]")) box.checked = ticked.has(box.id);
  part.scrollTop = scrolled;
  if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
}

async function refresh() {
  const answer = await fetch(source, { redirect: "error", signal: AbortSignal.timeout(30_000) });
  if (!answer.ok) throw new Error(answer.statusText);
  const page = new DOMParser().parseFromString(await answer.text(), "text/html");
  for (const part of document.querySelectorAll("[data-live]")) {
    const fresh = page.getElementById(part.id);
    if (fresh) replace(part, fresh);
  }
  const badge = '.side a[href$="/approvals"]';
  document.querySelector(badge).replaceChildren(...page.querySelector(badge).childNodes);
}

async function poll() {
  // A page that could not be refreshed says so, or it would pass for an inbox with nothing new.
  if (!document.hidden) document.getElementById("stale").hidden = await refresh().then(() => true, () => false);
  setTimeout(poll, SECONDS * 1000);
}

setTimeout(poll, SECONDS * 1000);
