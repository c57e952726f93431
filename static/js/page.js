// What every page does: menus, copying, confirming, and keeping live parts fresh.
import { keepFresh } from "./live.js";

const COPIED_SHOWN_MS = 1500;

async function copy(button) {
  const source = document.getElementById(button.dataset.copy);
  getSelection().selectAllChildren(source);
  // The Clipboard API is missing on a console that is served over plain HTTP.
  const copied = await (navigator.clipboard?.writeText(source.textContent) ?? Promise.reject()).then(
    () => true,
    () => document.execCommand("copy"),
  );
  button.textContent = copied ? "Copied" : "Press Ctrl+C";
  setTimeout(() => (button.textContent = "Copy"), COPIED_SHOWN_MS);
}

function confirmFirst(button) {
  const yes = document.getElementById("confirm-yes");
  document.getElementById("confirm-title").textContent = button.dataset.confirm;
  document.getElementById("confirm-detail").textContent = button.dataset.detail;
  yes.textContent = button.dataset.yes ?? button.textContent;
  // Without an action of its own, the button stands for a submit button of its form.
  yes.setAttribute("form", button.dataset.action ? "act" : button.form.id);
  yes.formAction = button.dataset.action ?? button.form.action;
  yes.name = button.name;
  yes.value = button.value;
  document.getElementById("confirm").showModal();
  // A live part may replace the button meanwhile, and the browser would then have nowhere to return focus.
  document.getElementById("confirm").onclose = () => {
    if (!button.isConnected) document.querySelector(`[data-action="${CSS.escape(button.dataset.action)}"]`)?.focus();
  };
}

document.addEventListener("click", (event) => {
  const { target } = event;
  for (const menu of document.querySelectorAll(".menu[open]")) menu.open = menu.contains(target);
  const button = target.closest("button");
  // The second click of a double click can land on the next page or on a dialog, and press a button unseen.
  if (event.detail > 1 && button?.form?.method === "post") return event.preventDefault();
  if (button?.dataset.copy) copy(button);
  if (button?.dataset.confirm) confirmFirst(button);
});

document.addEventListener("keydown", ({ key }) => {
  const menu = key === "Escape" && document.querySelector(".menu[open]");
  if (!menu) return;
  menu.open = false;
  menu.querySelector("summary").focus();
});

document.addEventListener("submit", ({ target, submitter }) => {
  if (target.method === "post") submitter?.setAttribute("aria-busy", "true");
});

// The Back button can bring a page back just as it was left. What its forms then send is not a repeat.
let visit;
addEventListener("pageshow", ({ persisted }) => {
  if (!persisted) return;
  visit = Math.random();
  for (const button of document.querySelectorAll("[aria-busy]")) button.removeAttribute("aria-busy");
});
document.addEventListener("formdata", ({ target, formData }) => {
  if (visit && target.method === "post") formData.set("visit", visit);
});
addEventListener("pagehide", () => document.querySelector(".reveal")?.remove());

for (const region of document.querySelectorAll("[data-live]")) keepFresh(region.dataset.live, region.dataset.layout);
