"""What must hold on every page."""

from functools import cache
from pathlib import Path

HERE = Path(__file__).parent

_RUN_AXE = """async () => {
  const { violations } = await axe.run({ resultTypes: ["violations"], preload: false });
  return violations.flatMap(({ id, nodes }) => nodes.slice(0, 3).map((node) => `${id}: ${node.html} ${node.failureSummary}`));
}"""

_WATCH_FOCUS = """() => {
  const CONTROLS = "a[href], button, input, select, textarea, summary, [data-confirm], [data-key]";
  // Tab reaches one radio button of a group, and the arrows the rest.
  const isStop = (control) => control.checkVisibility({ visibilityProperty: true }) && !control.matches(":disabled, [type=radio]:not(:checked)");
  // Not the element itself, which a live part may replace meanwhile.
  const name = (control) => `${control.cloneNode().outerHTML} ${control.textContent.trim().slice(0, 40)}`;
  const controls = [...(document.querySelector("dialog:modal") ?? document).querySelectorAll(CONTROLS)].filter(isStop);
  window.unfocused = new Set(controls.filter((control) => !control.closest(".xterm")).map(name));
  document.addEventListener("keyup", () => {
    const control = document.activeElement;
    const { outlineStyle, outlineWidth } = getComputedStyle(control);
    if (outlineStyle !== "none" && parseFloat(outlineWidth) > 0) window.unfocused.delete(name(control));
  });
  return controls.length;
}"""


@cache
def _source(path):
    return (HERE / path).read_text()


def accessibility_violations(page):
    # Evaluated, since the page's policy refuses a script element.
    if not page.evaluate("'axe' in window"):
        page.evaluate(_source("axe/node_modules/axe-core/axe.min.js"))
    return page.evaluate(_RUN_AXE)


def sideways_overflows(page):
    return [f"overflows: {each}" for each in page.evaluate(_source("layout.js"))]


def out_of_keyboard_reach(page):
    """The controls that going round the page with Tab does not give a visible focus."""
    # Twice round at most: a date field or a box that scrolls takes more presses than it has controls.
    for _ in range(2 * page.evaluate(_WATCH_FOCUS) + 10):
        in_terminal, done = page.evaluate("[!!document.activeElement.closest('#terminal'), !unfocused.size]")
        if done:
            break
        page.keyboard.press("Control+F6" if in_terminal else "Tab")
    return [f"no visible focus: {each}" for each in page.evaluate("[...unfocused]")]
