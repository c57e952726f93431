// Reads one JSON job a line, plays it in the browser's own emulator, and prints the state that it reaches.
import { readFileSync } from "node:fs";
import { createInterface } from "node:readline";
import headless from "@xterm/headless";

// Node takes a .js file outside this package for CommonJS, so the page's modules are loaded as text.
const source = (name) => readFileSync(new URL(`../../../static/js/${name}`, import.meta.url), "utf8");
const widths = source("terminal-width-table.js") + source("terminal-widths.js").replace(/^import .*$/m, "");
const { useServerWidths } = await import(`data:text/javascript,${encodeURIComponent(widths)}`);

const FLAGS = ["Bold", "Dim", "Italic", "Underline", "Blink", "Inverse", "Strikethrough", "Overline"];

function look(cell) {
  const color = (isRgb, value) => (isRgb ? `#${value.toString(16)}` : value);
  const background = color(cell.isBgRGB(), cell.getBgColor());
  const flags = FLAGS.filter((flag) => cell[`is${flag}`]());
  const shows = cell.getChars().trim() || cell.isInverse() || cell.isUnderline();
  return shows ? `${background} ${color(cell.isFgRGB(), cell.getFgColor())} ${flags}` : `${background}`;
}

function describe(terminal, replies) {
  const buffer = terminal.buffer.active;
  const all = Array.from({ length: buffer.length }, (_, row) => buffer.getLine(row));
  const text = (line) => line.translateToString(true, 0, terminal.cols).replace(/ +$/, "");
  const visible = all.slice(buffer.baseY);
  const looks = (line) => Array.from({ length: terminal.cols }, (_, column) => look(line.getCell(column)));
  const { _core: core } = terminal;
  return {
    size: [terminal.cols, terminal.rows],
    lines: visible.map(text),
    looks: visible.map((line) => looks(line).join("|")),
    cursor: [buffer.cursorY, buffer.cursorX],
    cursor_hidden: core.coreService.isCursorHidden,
    cursor_shape: core.coreService.decPrivateModes.cursorStyle ?? "block",
    margins: [core.buffer.scrollTop, core.buffer.scrollBottom],
    modes: { ...terminal.modes, mouseEncoding: core.coreMouseService.activeEncoding },
    buffer: buffer.type,
    scrollback: all.slice(0, buffer.baseY).map(text),
    wrapped: all.map((line) => line.isWrapped),
    replies,
  };
}

for await (const line of createInterface({ input: process.stdin })) {
  const { cols, rows, steps } = JSON.parse(line);
  const terminal = new headless.Terminal({ cols, rows, allowProposedApi: true, logLevel: "off" });
  useServerWidths(terminal);
  let replies = "";
  terminal.onData((data) => (replies += data));
  await new Promise((resolve) => {
    for (const step of steps) {
      if (typeof step === "string") terminal.write(Buffer.from(step, "base64"));
      else terminal.write("", () => terminal.resize(...step));
    }
    terminal.write("", resolve);
  });
  console.log(JSON.stringify(describe(terminal, replies)));
  terminal.dispose();
}
