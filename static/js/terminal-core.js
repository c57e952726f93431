// The xterm.js set-up that the live terminal and the player share.
import { Terminal } from "../vendor/xterm/xterm.mjs";
import { useServerWidths } from "./terminal-widths.js";

// runtimes/terminal/queries.py reports the same colours to programs that ask.
const THEME = {
  foreground: "#d8dee9",
  background: "#11151c",
  cursor: "#e5e9f0",
  black: "#2b313c",
  red: "#f07178",
  green: "#98c379",
  yellow: "#e5c07b",
  blue: "#61afef",
  magenta: "#c792ea",
  cyan: "#56b6c2",
  white: "#c8ced9",
  brightBlack: "#7a8496",
  brightRed: "#ff8b92",
  brightGreen: "#b5e890",
  brightYellow: "#ffd68a",
  brightBlue: "#82c4ff",
  brightMagenta: "#dfb0ff",
  brightCyan: "#7fdbe6",
  brightWhite: "#ffffff",
  cursorAccent: "#11151c",
  selectionBackground: "#3b4a66",
};

const FOCUSABLE = "a[href], button, input, select, textarea, summary, [tabindex]";

export const LEAVE_HINT = "Ctrl+F6 leaves the terminal.";

export function createTerminal(element) {
  const terminal = new Terminal({
    allowProposedApi: true, // For the width table.
    disableStdin: true,
    fontFamily: 'ui-monospace, "SF Mono", Menlo, Consolas, "DejaVu Sans Mono", monospace',
    fontSize: 14,
    lineHeight: 1.15, // At 1, some fonts lose their underscores below the row.
    linkHandler: { activate() {} },
    scrollback: 5000,
    theme: THEME,
  });
  useServerWidths(terminal);
  terminal.attachCustomKeyEventHandler((event) => belongsToProgram(event, terminal));
  terminal.open(element);
  followCursor(terminal, element);
  return terminal;
}

// The grid can be taller than `box`, which would then hide the newest lines. Scrolling away stops this.
function followCursor(terminal, box) {
  let following = true;

  // Zero while the cursor's row shows. Otherwise, the scroll that puts it last, under the lines before it.
  function distance() {
    const grid = box.querySelector(".xterm-screen").getBoundingClientRect();
    const rowHeight = grid.height / terminal.rows;
    const top = grid.top + terminal.buffer.active.cursorY * rowHeight - box.getBoundingClientRect().top;
    const below = Math.ceil(top + rowHeight - box.clientHeight);
    return top < -1 || below > 1 ? below : 0;
  }

  function follow() {
    if (following) box.scrollTop += distance();
  }

  box.addEventListener("scroll", () => (following = distance() === 0));
  terminal.onKey(() => (following = true));
  terminal.onWriteParsed(follow);
  terminal.onResize(follow);
  new ResizeObserver(follow).observe(box);
}

function belongsToProgram(event, terminal) {
  const pressed = event.type === "keydown";
  const control = event.ctrlKey && !event.altKey && !event.metaKey;
  const key = event.key.toLowerCase();
  if (control && key === "f6") {
    event.preventDefault();
    if (pressed) moveFocus(terminal, event.shiftKey);
    return false;
  }
  if (control && key === "c" && (event.shiftKey || terminal.hasSelection())) {
    event.preventDefault();
    if (pressed && terminal.hasSelection()) {
      // Unlike the Clipboard API, this also works on a console that is served over plain HTTP.
      document.execCommand("copy");
      // Or the next Ctrl+C would copy again when it is meant to interrupt.
      terminal.clearSelection();
    }
    return false;
  }
  if (control && event.shiftKey && key === "v") return false;
  return !terminal.options.disableStdin || (event.shiftKey && key.startsWith("page"));
}

function moveFocus(terminal, backwards) {
  const stops = [...document.querySelectorAll(FOCUSABLE)].filter(
    (stop) => stop === terminal.textarea || (!terminal.element.contains(stop) && stop.tabIndex >= 0),
  );
  if (backwards) stops.reverse();
  const here = stops.indexOf(terminal.textarea);
  // Hidden and disabled elements refuse focus, so try each in turn.
  for (const stop of [...stops.slice(here + 1), ...stops.slice(0, here)]) {
    stop.focus();
    if (document.activeElement === stop) return;
  }
  terminal.blur();
}
