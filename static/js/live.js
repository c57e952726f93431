// Polls a fragment, and swaps each of its [data-part] elements into the page's element with that id.
const POLL_MS = 2000;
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
      if ([401, 403, 404].includes(response.status)) return loadAfresh();
      if (!response.ok) throw new Error(response.statusText);
      const fragment = new DOMParser().parseFromString(await response.text(), "text/html");
      if (fragment.querySelector("[data-layout]")?.dataset.layout !== layout) return loadAfresh();
      if (own === latest) for (const part of fragment.querySelectorAll("[data-part]")) swap(part);
      offline.hidden = true;
    } catch {
      offline.hidden = false;
    }
    if (own === latest) timer = setTimeout(poll, POLL_MS);
  }

  function swap(fresh) {
    const part = document.getElementById(fresh.id);
    if (!part || shown.get(fresh.id) === fresh.innerHTML || isInUse(part)) return;
    shown.set(fresh.id, fresh.innerHTML);
    const focused = part.contains(document.activeElement) && identity(document.activeElement);
    part.replaceChildren(...fresh.childNodes);
    if (!focused) return;
    const controls = [...part.querySelectorAll("a, button, summary")];
    controls.find((control) => identity(control) === focused)?.focus({ preventScroll: true });
  }

  document.addEventListener("visibilitychange", poll);
  document.addEventListener(REFRESH, poll);
  timer = setTimeout(poll, POLL_MS);
}

// A swap would close an open menu, or drop the text that someone is selecting.
function isInUse(part) {
  const selection = getSelection();
  return part.querySelector(".menu[open]") || (!selection.isCollapsed && part.contains(selection.anchorNode));
}

function identity(control) {
  return control.href ?? control.getAttribute("formaction") ?? control.dataset.action ?? control.textContent;
}
