// Uploads chosen or dropped files into the folder on show, one streamed PUT each.
import { loadAfresh } from "./live.js";

const input = document.getElementById("upload");
const progress = document.getElementById("progress");
let queue = Promise.resolve();
let waiting = 0;
let failures = [];

function say(text, tone = "") {
  progress.textContent = text;
  progress.className = `notice ${tone}`;
  progress.hidden = false;
}

// XMLHttpRequest, since fetch cannot tell how much has been sent. Resolves to why it failed, if it did.
function put(file) {
  const { url, folder, maxBytes } = input.dataset;
  if (file.size > Number(maxBytes)) return `The file is over the limit of ${maxBytes / 2 ** 20} MB.`;
  return new Promise((resolve) => {
    const request = new XMLHttpRequest();
    request.open("PUT", `${url}?path=${folder}/${encodeURIComponent(file.name)}`);
    request.responseType = "json";
    request.setRequestHeader("Content-Type", "application/octet-stream");
    request.setRequestHeader("X-Requested-With", "fetch");
    request.setRequestHeader("X-CSRFToken", document.querySelector("[name=csrfmiddlewaretoken]").value);
    request.upload.onprogress = ({ loaded, total }) =>
      say(`Uploading ${file.name}: ${Math.floor((100 * loaded) / (total || 1))}%`);
    request.onload = () =>
      resolve(request.status === 200 ? null : (request.response?.detail ?? `The server answered ${request.status}.`));
    request.onerror = () => resolve("The connection failed, or this is a folder.");
    request.send(file);
  });
}

async function upload(file) {
  say(`Uploading ${file.name}`);
  const failure = await put(file);
  if (failure) failures.push(`${file.name} was not uploaded. ${failure}`);
  if (--waiting) return;
  if (!failures.length) return loadAfresh();
  say(`${failures.join(" ")} Reload the page to see any others that were.`, "error");
  failures = [];
}

function enqueue(files) {
  waiting += files.length;
  for (const file of files) queue = queue.then(() => upload(file));
}

if (input) {
  document.getElementById("choose").addEventListener("click", () => input.click());
  input.addEventListener("change", () => {
    enqueue([...input.files]);
    input.value = "";
  });
  addEventListener("dragover", (event) => event.preventDefault());
  addEventListener("drop", (event) => {
    event.preventDefault();
    enqueue([...event.dataTransfer.files]);
  });
  addEventListener("beforeunload", (event) => waiting && event.preventDefault());
}
