// Polls a fragment, and swaps each of its [data-part] elements into the page's element with that id.
// A [data-log] with an id stays in the page, so that it keeps its scroll position and its selection.
const POLL_MS = 2000;
const LOG = "[data-log]";
const REFRESH = "stockade:refresh";

/** Unlike a reload, it never sends a form again. */
export function loadAfresh() {
  location.replace(location.pathname + location.search);
}

export function refreshNow() {
  document.dispatchEvent(new Event(REFRESH));
}

/** A fragment with another `layout` no longer fits this page, which is then loaded afresh. */
export function keepFresh(url, layout) {
  const offline = document.getElementById("offline");
  const shown = new Map([...document.querySelectorAll("[data-part]")].map((part) => [part.id, part.innerHTML]));
  let timer;
  let latest = 0;

  async function poll() {
    clearTimeout(timer);
    if (document.hidden) return;
    const own = ++latest;
    try {
      const response = await fetch(url, { headers: { "X-Requested-With": "fetch" } });
      // Signed out, or no longer allowed: the whole page says which.
      const isGone = [401, 403, 404].includes(response.status);
      if (isGone && !document.querySelector("[aria-busy]")) return loadAfresh();
      if (!response.ok) throw new Error(response.statusText);
      const fragment = new DOMParser().parseFromString(await response.text(), "text/html");
      const fits = fragment.querySelector("[data-layout]")?.dataset.layout === layout;
      // Loading it while a form is being sent would drop the answer to that form.
      if (!fits && !document.querySelector("[aria-busy]")) return loadAfresh();
      if (fits && own === latest) for (const part of fragment.querySelectorAll("[data-part]")) swap(part);
      offline.hidden = true;
    } catch {
      offline.hidden = false;
    }
    if (own === latest) timer = setTimeout(poll, POLL_MS);
  }

  function swap(fresh) {
    const part = document.getElementById(fresh.id);
    for (const log of fresh.querySelectorAll(LOG)) updateLog(document.getElementById(log.id), log.textContent);
    if (!part || shown.get(fresh.id) === fresh.innerHTML || isInUse(part)) return;
    shown.set(fresh.id, fresh.innerHTML);
    const focused = part.contains(document.activeElement) && identity(document.activeElement);
    replaceAroundLogs(part, fresh);
    if (!focused || part.contains(document.activeElement)) return;
    const controls = [...part.querySelectorAll("a, button, summary")];
    controls.find((control) => identity(control) === focused)?.focus({ preventScroll: true });
  }

  document.addEventListener("visibilitychange", poll);
  document.addEventListener(REFRESH, poll);
  timer = setTimeout(poll, POLL_MS);
}

function replaceAroundLogs(element, fresh) {
  const logs = new Map([...element.querySelectorAll(LOG)].map((log) => [log.id, log]));
  const children = [...fresh.childNodes].map((child) => {
    const inside = child instanceof Element ? [child, ...child.querySelectorAll(LOG)] : [];
    const log = inside.map(({ id }) => logs.get(id)).find(Boolean);
    const kept = log && [...element.children].find((old) => old.contains(log));
    if (kept && kept !== log) replaceAroundLogs(kept, child);
    return kept ?? child;
  });
  for (const old of [...element.childNodes]) if (!children.includes(old)) old.remove();
  children.forEach((child, index) => {
    if (element.childNodes[index] !== child) element.insertBefore(child, element.childNodes[index] ?? null);
  });
}

function updateLog(log, text) {
  if (!log || log.textContent === text) return;
  const box = log.closest(".log");
  const { top, bottom } = log.getBoundingClientRect();
  const endIsHidden = box ? box.scrollTop < -1 : top < innerHeight && bottom > innerHeight;
  const isBeingRead = endIsHidden || (!getSelection().isCollapsed && getSelection().containsNode(log, true));
  if (text.startsWith(log.textContent)) {
    log.append(text.slice(log.textContent.length));
    // The box scrolls from its end, so new lines push the others up.
    if (box && isBeingRead) box.scrollTop += log.getBoundingClientRect().top - top;
  } else if (!isBeingRead) {
    // A long log loses lines from its middle, which would move those that someone is reading.
    log.textContent = text;
  }
}

// A swap would close an open menu, or drop the text that someone is selecting.
function isInUse(part) {
  const { isCollapsed, anchorNode } = getSelection();
  const isInLog = [...part.querySelectorAll(LOG)].some((log) => log.contains(anchorNode));
  return part.querySelector(".menu[open]") || (!isCollapsed && part.contains(anchorNode) && !isInLog);
}

function identity(control) {
  return control.href ?? control.getAttribute("formaction") ?? control.dataset.action ?? control.textContent;
}
