// Plays a terminal's recording, an asciicast v2.
import { createTerminal } from "./terminal-core.js";

const SPEEDS = [0.5, 1, 2, 4, 8];
const LONGEST_PAUSE_SECONDS = 2;
const KEY_STEP_SECONDS = 5;
// xterm.js throws output away once too much is queued, so a long seek waits for each batch.
const BATCH_CHARACTERS = 256 * 1024;

export function openPlayer(element, { url }) {
  const screen = make("div", { className: "player-screen" });
  const toggle = make("button", { className: "button", type: "button", textContent: "Play" });
  const slider = make("input", { type: "range", min: 0, max: 0, step: "any", ariaLabel: "Position" });
  const speed = make("select", { ariaLabel: "Speed" });
  speed.append(...SPEEDS.map((factor) => new Option(`${factor}×`, factor, factor === 1, factor === 1)));
  const clock = make("span", { textContent: "Loading…" });
  const controls = make("div", { className: "player-controls" });
  controls.append(toggle, slider, clock, speed);
  toggle.disabled = slider.disabled = speed.disabled = true;
  element.append(screen, controls);

  const terminal = createTerminal(screen);
  const loading = new AbortController();
  let cast;
  let drawUpTo;
  let position = 0;
  let frame = null;

  function seek(seconds) {
    position = Math.min(Math.max(seconds, 0), cast.duration);
    slider.value = position;
    clock.textContent = `${formatTime(position)} / ${formatTime(cast.duration)}`;
    slider.ariaValueText = `${formatTime(position)} of ${formatTime(cast.duration)}`;
    drawUpTo(position);
  }

  function play() {
    if (position >= cast.duration) seek(0);
    toggle.textContent = "Pause";
    let last = performance.now();
    frame = requestAnimationFrame(function advance() {
      const now = performance.now();
      // A hidden tab gets no frames, and should carry on from where it was left.
      seek(position + Math.min((now - last) / 1000, 0.5) * Number(speed.value));
      last = now;
      if (position < cast.duration) frame = requestAnimationFrame(advance);
      else pause();
    });
  }

  function pause() {
    cancelAnimationFrame(frame);
    frame = null;
    toggle.textContent = "Play";
  }

  function onKey(event) {
    if (!cast || event.target === speed || event.ctrlKey || event.altKey || event.metaKey) return;
    if (event.key === "ArrowLeft") seek(position - KEY_STEP_SECONDS);
    else if (event.key === "ArrowRight") seek(position + KEY_STEP_SECONDS);
    else if (event.key === " " && event.target !== toggle) toggle.click();
    else return;
    event.preventDefault();
  }

  toggle.addEventListener("click", () => (frame === null ? play() : pause()));
  slider.addEventListener("input", () => seek(Number(slider.value)));
  element.addEventListener("keydown", onKey, { signal: loading.signal });

  load(url, loading.signal).then(
    (loaded) => {
      cast = loaded;
      drawUpTo = drawer(terminal, cast);
      slider.max = cast.duration;
      toggle.disabled = slider.disabled = speed.disabled = false;
      seek(0);
    },
    (error) => {
      clock.role = "alert";
      clock.textContent = `The recording could not be loaded: ${error.message}`;
    },
  );

  return {
    dispose() {
      loading.abort();
      pause();
      terminal.dispose();
      screen.remove();
      controls.remove();
    },
  };
}

async function load(url, signal) {
  const response = await fetch(url, { signal });
  if (!response.ok) throw new Error(`the server answered ${response.status}.`);
  const [header, ...entries] = (await response.text())
    .split("\n")
    .filter(Boolean)
    .map((line) => JSON.parse(line));
  if (header?.version !== 2) throw new Error("it is not an asciicast v2.");
  const longestPause = header.idle_time_limit ?? LONGEST_PAUSE_SECONDS;
  let recorded = 0;
  let duration = 0;
  const events = entries.map(([time, code, data]) => {
    duration += Math.min(time - recorded, longestPause);
    recorded = time;
    return { time: duration, code, data };
  });
  return { cols: header.width, rows: header.height, events, duration };
}

// Returns a function that brings the screen to a moment. A later call redirects one that is under way.
function drawer(terminal, { cols, rows, events }) {
  const write = (data) => new Promise((resolve) => terminal.write(data, resolve));
  let next = 0;
  let target = 0;
  let drawing = false;
  const isDue = () => next < events.length && events[next].time <= target;
  const isAhead = () => next > 0 && events[next - 1].time > target;
  terminal.resize(cols, rows);

  return async (seconds) => {
    // The slider rounds its value, which could leave out the very last event.
    target = seconds + 1e-6;
    if (drawing) return;
    drawing = true;
    while (isAhead() || isDue()) {
      if (isAhead()) {
        next = 0;
        terminal.reset();
        terminal.resize(cols, rows);
      } else if (events[next].code === "r") {
        terminal.resize(...events[next++].data.split("x").map(Number));
      } else {
        let batch = "";
        for (; isDue() && events[next].code !== "r" && batch.length < BATCH_CHARACTERS; next++) {
          if (events[next].code === "o") batch += events[next].data;
        }
        await write(batch);
      }
    }
    drawing = false;
  };
}

function make(tag, properties) {
  return Object.assign(document.createElement(tag), properties);
}

function formatTime(seconds) {
  return `${Math.floor(seconds / 60)}:${String(Math.floor(seconds % 60)).padStart(2, "0")}`;
}
