// Evaluated in a page: what reaches past the side of the window, or of a box that then hides part of it.
() => {
  // Their content has a width of its own, and scrolls.
  const MAY_SCROLL = "[role=region][tabindex], #terminal, #terminal-tabs, .player-screen, .picture.wide, input, select, textarea, .unseen";
  const name = (element) => `${element.cloneNode().outerHTML} ${element.textContent.trim().slice(0, 40)}`;
  const hidesSome = (element) => {
    const { overflowX, textOverflow } = getComputedStyle(element);
    const clips = element === document.documentElement || (overflowX !== "visible" && textOverflow !== "ellipsis");
    return clips && element.scrollWidth > element.clientWidth + 1 && !element.closest(MAY_SCROLL);
  };
  return [...document.querySelectorAll("*")].filter(hidesSome).map(name);
}
