// Puts the live terminal or the player into a session's page.
import { refreshNow } from "./live.js";
import { openPlayer } from "./player.js";
import { LEAVE_HINT, openTerminal } from "./terminal.js";

const CONNECTION_NOTES = {
  open: "",
  reconnecting: "Connection lost. Reconnecting…",
  denied: "You no longer have access to this terminal.",
};

function attach(element) {
  const connection = document.getElementById("connection");
  const alert = document.getElementById("alert");
  let lastState = null;

  function warn(text) {
    alert.querySelector("span").textContent = text;
    alert.hidden = false;
  }

  const terminal = openTerminal(element, {
    url: element.dataset.url,
    canType: "canType" in element.dataset,
    onBlocked: (kind, sentence) => warn(sentence),
    onState(message) {
      if (message.type === "error") return warn(message.detail);
      const state = `${message.session} ${message.terminal}`;
      if (lastState && state !== lastState) refreshNow();
      lastState = element.dataset.state = state;
    },
    onConnection(status) {
      connection.textContent = CONNECTION_NOTES[status];
      connection.hidden = status === "open";
      if (status === "denied") refreshNow();
    },
  });
  alert.querySelector("button").addEventListener("click", () => {
    alert.hidden = true;
    terminal.focus();
  });
  document.getElementById("leave").textContent = LEAVE_HINT;
  element.querySelector("textarea").setAttribute("aria-describedby", "leave");
  terminal.focus();
  // In a small window its last lines would be below the edge.
  element.closest(".console").scrollIntoView({ block: "nearest" });
}

const terminal = document.getElementById("terminal");
if (terminal) attach(terminal);
const player = document.getElementById("player");
if (player) openPlayer(player, { url: player.dataset.url });
document.getElementById("open-now")?.requestSubmit();
