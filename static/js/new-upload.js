// Makes an upload of each chosen or dropped file, one streamed PUT each.
import { loadAfresh } from "./live.js";

// By name, since a spreadsheet or a wheel is also a zip inside.
const ARCHIVE = /\.(zip|tar|tgz|tbz2?|txz|tzst|tar\.(gz|bz2|xz|zstd?))$/i;

const [form, chosen, unpack, unpacking, send, sending, stage, progress, failure] = [
  "new-upload", "chosen", "unpack", "unpacking", "send", "sending", "stage", "progress", "failure",
].map((id) => document.getElementById(id));
let decided = false;

function follow() {
  if (!decided && chosen.files.length) unpack.checked = [...chosen.files].every(({ name }) => ARCHIVE.test(name));
  unpacking.hidden = !unpack.checked;
}

// XMLHttpRequest, since fetch cannot tell how much has been sent. Resolves to `url` or to `detail`.
function put(file, options) {
  const { url, maxBytes } = form.dataset;
  if (file.size > Number(maxBytes)) return { detail: `The file is over the limit of ${maxBytes / 2 ** 20} MB.` };
  stage.textContent = `Uploading ${file.name}`;
  progress.value = 0;
  return new Promise((resolve) => {
    const request = new XMLHttpRequest();
    request.open("PUT", `${url}?${new URLSearchParams({ ...options, name: file.name })}`);
    request.responseType = "json";
    request.setRequestHeader("Content-Type", "application/octet-stream");
    request.setRequestHeader("X-Requested-With", "fetch");
    request.setRequestHeader("X-CSRFToken", document.querySelector("[name=csrfmiddlewaretoken]").value);
    request.upload.onprogress = ({ loaded, total }) => (progress.value = loaded / (total || 1));
    request.upload.onload = () => {
      stage.textContent = `${options.unpack ? "Unpacking" : "Storing"} ${file.name}`;
      progress.removeAttribute("value");
    };
    request.onload = () => resolve(request.response ?? { detail: `The server answered ${request.status}.` });
    request.onerror = () => resolve({ detail: "The connection failed, or this is a folder. Zip a folder first." });
    request.send(file);
  });
}

function busy(state) {
  send.disabled = chosen.disabled = state;
  sending.hidden = !state;
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const files = [...chosen.files];
  const options = Object.fromEntries(new FormData(form));
  const refused = new DataTransfer();
  const reasons = [];
  let reply;
  failure.hidden = true;
  busy(true);
  for (const file of files) {
    reply = await put(file, options);
    if (reply.url) continue;
    refused.items.add(file);
    reasons.push(`${file.name} was not uploaded. ${reply.detail.replace(`${reply.field}: `, "")}`);
  }
  busy(false);
  // Only these stay chosen, so that trying again cannot upload the others twice.
  chosen.files = refused.files;
  if (!reasons.length) return files.length === 1 ? location.assign(reply.url) : loadAfresh();
  if (reasons.length < files.length) reasons.push("Reload the page to see the others.");
  failure.textContent = reasons.join("\n");
  failure.hidden = false;
});

unpack.addEventListener("input", () => (decided = true));
form.addEventListener("change", follow);
addEventListener("pageshow", follow);
addEventListener("dragover", (event) => event.preventDefault());
addEventListener("drop", (event) => {
  event.preventDefault();
  if (send.disabled) return;
  chosen.files = event.dataTransfer.files;
  follow();
});
addEventListener("beforeunload", (event) => send.disabled && event.preventDefault());
