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
  yes.formAction = button.dataset.action;
  document.getElementById("confirm").showModal();
}

document.addEventListener("click", ({ target }) => {
  for (const menu of document.querySelectorAll(".menu[open]")) menu.open = menu.contains(target);
  const button = target.closest("button");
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

// The Back button can bring a page back just as it was left, with keys that its forms have already used.
addEventListener("pageshow", ({ persisted }) => {
  if (!persisted) return;
  for (const key of document.querySelectorAll("[name=once]")) key.value += Math.random();
  for (const button of document.querySelectorAll("[aria-busy]")) button.removeAttribute("aria-busy");
});

for (const region of document.querySelectorAll("[data-live]")) keepFresh(region.dataset.live, region.dataset.layout);
