// Gives xterm.js the server's character widths. Its own addons know older versions of Unicode, and one
// emoji counted differently would shift the rest of its line at every repaint.
import { WIDTH_RUNS } from "./terminal-width-table.js";

function wcwidth(codepoint) {
  if (codepoint >= 0x20 && codepoint < 0x7f) return 1;
  let low = 0;
  let high = WIDTH_RUNS.length - 1;
  while (low < high) {
    const middle = (low + high + 1) >> 1;
    if (WIDTH_RUNS[middle][0] <= codepoint) low = middle;
    else high = middle - 1;
  }
  return WIDTH_RUNS[low][1];
}

// xterm.js packs these as the width, shifted left, over one bit for "joins the cell before".
function charProperties(codepoint, preceding) {
  const width = wcwidth(codepoint);
  const precedingWidth = (preceding >> 1) & 3;
  return width === 0 && precedingWidth > 0 ? (precedingWidth << 1) | 1 : width << 1;
}

export function useServerWidths(terminal) {
  terminal.unicode.register({ version: "server", wcwidth, charProperties });
  terminal.unicode.activeVersion = "server";
}
