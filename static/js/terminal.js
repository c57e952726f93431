// A live terminal: xterm.js on one end of /ws/terminals/{id}.
import { FitAddon } from "../vendor/xterm/addon-fit.mjs";
import { createTerminal } from "./terminal-core.js";

export { LEAVE_HINT } from "./terminal-core.js";

const MAX_INPUT_FRAME_BYTES = 16 * 1024;
const ACK_EVERY_BYTES = 16 * 1024;
const MAX_COLS = 500;
const MAX_ROWS = 200;
const FIT_DELAY_MS = 80;
const FIRST_RETRY_MS = 250;
const LAST_RETRY_MS = 10_000;
const DENIED_CODES = [4403, 4404];

const BLOCKED_SENTENCES = new Map([
  ["clipboard", "A program tried to read or change your clipboard."],
  ["file_transfer", "A program tried to transfer a file through the terminal."],
  ["title_report", "A program asked for the window title to be typed back as input."],
  ["setting_report", "A program asked for a terminal setting to be typed back as input."],
  ["key_definition", "A program tried to redefine your keys."],
  ["font", "A program tried to read or change the terminal's font."],
  ["c1_control", "The output contained 8-bit control characters."],
  ["bidi_control", "The output contained bidirectional control characters, which can reorder text."],
  ["unterminated_string", "The output began a control string and never ended it."],
  ["flood", "A program redrew the whole screen too many times at once."],
]);

// With an ESC in it, pasted text could end the paste bracket and run the rest as commands.
const UNSAFE_IN_PASTE = /[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

const NOT_CONNECTED = "The terminal was not connected.";
const ENDED = "The terminal has ended.";

const ignore = () => {};
const amount = (bytes) => `${bytes.toLocaleString("en")} ${bytes === 1 ? "byte" : "bytes"}`;

/** `element` needs a size of its own: the grid is fitted to it. */
export function openTerminal(
  element,
  { url, canType, onState = ignore, onBlocked = ignore, onConnection = ignore },
) {
  const terminal = createTerminal(element);
  const fit = new FitAddon();
  terminal.loadAddon(fit);

  const address = new URL(url, location.href);
  address.protocol = address.protocol.replace("http", "ws");
  const encoder = new TextEncoder();
  const listeners = new AbortController();
  let socket;
  let state = null;
  let requestedSize = "";
  let retryMs = FIRST_RETRY_MS;
  let retryTimer;
  let fitTimer;
  let unconfirmedBytes = 0;
  let droppedBytes = 0;

  function connect() {
    const own = new WebSocket(address);
    own.binaryType = "arraybuffer";
    socket = own;
    const draw = drawAndAcknowledge(terminal, own);
    const on = (type, listener) => own.addEventListener(type, listener, { signal: listeners.signal });
    on("open", () => {
      onConnection("open");
      own.send(JSON.stringify({ type: "reflow" }));
      requestSize({ always: true });
    });
    on("message", ({ data }) => (typeof data === "string" ? receive(JSON.parse(data)) : draw(data)));
    on("close", ({ code }) => {
      state = null;
      terminal.options.disableStdin = true;
      if (unconfirmedBytes > 0) {
        const last = amount(unconfirmedBytes);
        warn(`The connection was lost, so the last ${last} of input may not have arrived.`);
      }
      unconfirmedBytes = 0;
      if (DENIED_CODES.includes(code)) {
        onConnection("denied");
        return;
      }
      // The jitter keeps every tab from returning at the same moment after a restart.
      retryTimer = setTimeout(connect, retryMs * (0.5 + Math.random() / 2));
      retryMs = Math.min(retryMs * 2, LAST_RETRY_MS);
      onConnection("reconnecting");
    });
  }

  function receive(message) {
    if (message.type === "state") {
      state = message;
      retryMs = FIRST_RETRY_MS;
      terminal.options.disableStdin = !(canType && message.can_type && message.terminal === "running");
      // Queued behind the bytes before it, which were written for the old size.
      terminal.write("", () => terminal.resize(message.cols, message.rows));
      onState(message);
    } else if (message.type === "blocked") {
      const sentence = BLOCKED_SENTENCES.get(message.kind) ?? "A program sent an unsafe control sequence.";
      onBlocked(message.kind, `${sentence} Stockade blocked it.`);
    } else if (message.type === "input_ack") {
      unconfirmedBytes -= message.bytes;
    } else if (message.type === "input_dropped") {
      reportDropped(message.bytes, message.detail);
    } else if (message.type === "error") {
      onState(message);
    }
  }

  function warn(detail) {
    onState({ type: "error", detail });
  }

  // One paste is reported in several parts, which add up until the person next types.
  function reportDropped(bytes, cause) {
    droppedBytes += bytes;
    warn(`${amount(droppedBytes)} of input did not arrive. ${cause}`);
  }

  // Never in answer to another viewer's resize, or two tabs would fight over the size for ever.
  function requestSize({ always }) {
    if (!canType || state?.can_type === false || socket.readyState !== WebSocket.OPEN) return;
    const room = element.clientWidth && element.clientHeight && fit.proposeDimensions();
    if (!room?.cols || !room.rows) return;
    const cols = Math.min(Math.max(room.cols, 2), MAX_COLS);
    const rows = Math.min(Math.max(room.rows, 2), MAX_ROWS);
    const message = JSON.stringify({ type: "resize", cols, rows });
    if (always || message !== requestedSize) socket.send(message);
    requestedSize = message;
  }

  function type(bytes) {
    if (socket.readyState !== WebSocket.OPEN) return reportDropped(bytes.length, NOT_CONNECTED);
    if (unconfirmedBytes === 0) droppedBytes = 0;
    unconfirmedBytes += bytes.length;
    for (let start = 0; start < bytes.length; start += MAX_INPUT_FRAME_BYTES) {
      socket.send(bytes.subarray(start, start + MAX_INPUT_FRAME_BYTES));
    }
  }

  function paste(event) {
    event.preventDefault();
    event.stopPropagation();
    const text = event.clipboardData.getData("text/plain").replace(UNSAFE_IN_PASTE, "");
    if (!terminal.options.disableStdin) {
      if (text) terminal.paste(text);
    } else if (text && canType) {
      reportDropped(encoder.encode(text).length, state ? ENDED : NOT_CONNECTED);
    }
  }

  // xterm.js emits nothing while its input is disabled.
  function noticeLostKey(event) {
    if (state || !canType || event.ctrlKey || event.metaKey) return;
    const text = event.key === "Enter" ? "\r" : event.key;
    if ([...text].length === 1) reportDropped(encoder.encode(text).length, NOT_CONNECTED);
  }

  terminal.onData((text) => type(encoder.encode(text)));
  terminal.onBinary((text) => type(Uint8Array.from(text, (character) => character.charCodeAt(0))));
  element.addEventListener("paste", paste, { capture: true, signal: listeners.signal });
  element.addEventListener("keydown", noticeLostKey, { capture: true, signal: listeners.signal });
  element.addEventListener("focusin", () => requestSize({ always: true }), { signal: listeners.signal });
  const observer = new ResizeObserver(() => {
    clearTimeout(fitTimer);
    fitTimer = setTimeout(requestSize, FIT_DELAY_MS, { always: false });
  });
  observer.observe(element);
  connect();

  return {
    focus: () => terminal.focus(),
    dispose() {
      listeners.abort();
      observer.disconnect();
      clearTimeout(retryTimer);
      clearTimeout(fitTimer);
      socket.close();
      terminal.dispose();
    },
  };
}

// The counts belong to one socket: bytes drawn late must not be credited to its successor.
function drawAndAcknowledge(terminal, socket) {
  let waiting = 0;
  let drawn = 0;
  return (frame) => {
    waiting += frame.byteLength;
    terminal.write(new Uint8Array(frame), () => {
      waiting -= frame.byteLength;
      drawn += frame.byteLength;
      if (drawn && (drawn >= ACK_EVERY_BYTES || waiting === 0) && socket.readyState === WebSocket.OPEN) {
        socket.send(JSON.stringify({ type: "ack", bytes: drawn }));
        drawn = 0;
      }
    });
  };
}
