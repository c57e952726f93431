// Selecting artifacts, and deciding on them from the keyboard.
const SUBMITTED = "stockade:review";

const form = document.getElementById("review");
const status = document.getElementById("selected");
const all = (selector, scope = document) => [...scope.querySelectorAll(selector)];
const rows = all("[data-row]");
const boxOf = (row) => row?.querySelector("[name=artifact]");
const currentRow = () => document.activeElement.closest("[data-row]");
const linkOf = (row) => row?.querySelector("a").pathname;
const boxes = () => all("[name=artifact], [name=batch]");
// Without its digest, which changes when someone else decides on a part of the batch.
const idOf = (box) => box.value.split(":", 2).join();
let lastRow = null;
// The box that a key has ticked for one decision, because nothing was selected.
let impliedBox = null;
let sent = false;

/** A batch stands for rows on other pages too, and includes some or all of those on this one. */
function countIn(group) {
  const batch = all("[name=batch]:checked", group).at(-1);
  const covers = (box) => batch && (batch.dataset.scope === "all" || box.closest("[data-clean]"));
  const others = all("[name=artifact]:checked", group).filter((box) => !covers(box));
  return Number(batch?.dataset.count ?? 0) + others.length;
}

function showSelection() {
  if (!status) return 0;
  let count = 0;
  for (const group of all(".group", form)) {
    const whole = group.querySelector("[data-whole]");
    const chosen = countIn(group);
    const size = group.querySelector("[data-scope=all]")?.dataset.count ?? all("[name=artifact]", group).length;
    count += chosen;
    if (!whole) continue;
    whole.checked = chosen > 0 && chosen === Number(size);
    whole.indeterminate = chosen > 0 && !whole.checked;
  }
  const unapprovable = form.querySelector("[data-unapprovable] [name]:checked");
  status.textContent = `${count ? count.toLocaleString("en") : "None"} selected${unapprovable ? ", with your own" : ""}`;
  for (const button of all("[name=decision]", form)) button.disabled = !count || (button.value === "approve" && !!unapprovable);
  return count;
}

function select(scope, wanted) {
  for (const box of all("[name=artifact], [name=batch]", scope)) box.checked = wanted(box);
}

const isClean = (box) => !!box.closest("[data-clean]");

form?.addEventListener("change", ({ target }) => {
  const group = target.closest(".group");
  if (!group) return;
  const { checked } = target;
  if (target.matches("[data-whole], [data-scope=all]")) select(group, () => checked);
  else if (target.name === "batch") select(group, (box) => checked && (box === target || isClean(box)));
  // Left ticked, a batch would still decide on the row that was just taken out.
  else if (!checked) for (const batch of all("[name=batch]", group)) batch.checked = false;
  showSelection();
});

form?.addEventListener("click", ({ target }) => {
  const choice = target.dataset.select;
  if (!choice) return;
  select(form, (box) => choice === "clean" && isClean(box) && !box.closest("[data-unapprovable]"));
  showSelection();
});

form?.addEventListener("focusin", () => (lastRow = currentRow() ?? lastRow));

form?.addEventListener("submit", (event) => {
  // A second press would be refused as already decided, and hide that the first one worked.
  if (sent) return event.preventDefault();
  sent = true;
  const row = currentRow() ?? lastRow;
  const above = rows.slice(0, rows.indexOf(currentRow()));
  const staying = above.filter((each) => each.querySelector(".outcome") || !boxOf(each)?.checked);
  const submitted = {
    path: location.pathname,
    selection: boxes().filter((box) => box.checked && box !== impliedBox).map(idOf),
    note: form.elements.note.value,
    row: linkOf(row),
    rowWasChosen: !!boxOf(row)?.checked,
    nextRow: currentRow() && staying.length,
  };
  sessionStorage.setItem(SUBMITTED, JSON.stringify(submitted));
});

function restore({ selection, note, row, rowWasChosen, nextRow }) {
  const refusal = document.querySelector(".notice.error[role=alert]");
  if (!refusal) return nextRow !== null && focusRow(nextRow);
  if (!form) return;
  for (const box of boxes()) box.checked = selection.includes(idOf(box));
  if (form.elements.note) form.elements.note.value = note;
  form.querySelector(".decide")?.append(refusal);
  // With the focus on any other row, the next key would decide on a file that the reviewer did not mean.
  lastRow = rows.find((each) => linkOf(each) === row) ?? null;
  if (lastRow && rowWasChosen) focusRow(rows.indexOf(lastRow));
}

function focusRow(index) {
  rows[Math.max(0, Math.min(index, rows.length - 1))]?.querySelector("a").focus();
}

/** Whether the reviewer can see the row's name: it may be scrolled away, or under the bar. */
function isOnScreen(row) {
  const { left, top, height } = row.querySelector("a").getClientRects()[0];
  return row.contains(document.elementFromPoint(left + 1, top + height / 2));
}

function decide(button) {
  if (!status) return button.click();
  const selected = showSelection();
  const chosen = rows.filter((row) => (selected ? boxOf(row)?.checked : row === currentRow() && boxOf(row)));
  if (chosen.length && !chosen.some(isOnScreen)) return chosen[0].scrollIntoView({ block: "center" });
  if (selected || !chosen.length) return button.click();
  impliedBox = boxOf(chosen[0]);
  impliedBox.click();
  const refused = button.disabled;
  button.click();
  // Left ticked, it would be what the next key decides on, wherever the focus is by then.
  impliedBox.click();
  impliedBox = null;
  if (refused) status.textContent = "Someone else must approve it";
}

const ROW_KEYS = {
  j: () => focusRow(rows.indexOf(lastRow) + 1),
  k: () => focusRow(rows.indexOf(lastRow) - 1),
  x: () => boxOf(currentRow())?.click(),
  p: () => currentRow()?.closest(".group").querySelector("[data-whole]")?.click(),
};

function actionFor(key) {
  if (rows.length && Object.hasOwn(ROW_KEYS, key)) return ROW_KEYS[key];
  const control = all("[data-key]").find((each) => each.dataset.key === key);
  if (control?.name === "decision") return () => decide(control);
  return control && (() => (control.name === "note" ? control.focus() : control.click()));
}

document.addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  if (document.querySelector("dialog[open]")) return;
  if (target.matches("input:not([type=checkbox]), select, textarea")) {
    if (target.name !== "note" || !["Enter", "Escape"].includes(key)) return;
    // Or the same Enter would go on to open the row that gets the focus.
    event.preventDefault();
    return lastRow ? focusRow(rows.indexOf(lastRow)) : target.blur();
  }
  const action = actionFor(key);
  // A key that is held down must not decide on one unseen artifact after another.
  if (!action || (event.repeat && !["j", "k"].includes(key))) return;
  event.preventDefault();
  action();
});

addEventListener("pageshow", () => {
  sent = false;
  showSelection();
});

const submitted = JSON.parse(sessionStorage.getItem(SUBMITTED));
sessionStorage.removeItem(SUBMITTED);
if (submitted?.path === location.pathname) restore(submitted);
showSelection();
