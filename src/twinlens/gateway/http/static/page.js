import * as snippets from "./snippets.js";
import { gallery, labelled } from "./views.js";

const EXAMPLES = {
  search: {
    files: ["astronaut.jpg", "camera.jpg", "cat.jpg", "coffee.jpg", "coins.jpg", "rocket.jpg"],
    text: "space travel",
  },
  label: { files: ["coffee.jpg"], text: "a cup of coffee\nan espresso\na cup of tea\na bowl of soup\na bicycle" },
};

const $ = (id) => document.getElementById(id);
const chosen = (name) => document.querySelector(`[name=${name}]:checked`).value;

// Each mode keeps its own photos, and its last call with the reply.
const tasks = {
  search: { box: $("phrase"), photos: [], fields: null, reply: null },
  label: { box: $("labels"), photos: [], fields: null, reply: null },
};
const task = () => tasks[chosen("mode")];
const searching = () => task() === tasks.search;
let key = "";
let running = new AbortController();

async function call(path, options = {}) {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("cannot reach the server, or cannot read a chosen file");
  });
  if (response.status === 401 && $("unlock").hidden) {
    $("unlock").hidden = false;
    $("key").focus();
  }
  const body = await response.json().catch(() => null);
  if (!response.ok || !body) throw new Error(body?.error?.message ?? `the server answered ${response.status}`);
  return body;
}

async function showModel() {
  const [model] = (await call("v1/models")).data;
  $("served").textContent = [model.id, ...new Set(model.devices)].join(" · ");
}

/** The form that /rank takes, or null while a photo or the text is missing. */
function currentFields() {
  const files = task().photos.map((photo) => photo.file);
  const texts = task().box.value.split("\n").map((line) => line.trim()).filter(Boolean);
  if (!files.length || !texts.length) return null;
  const [[query], candidates] = searching() ? [texts, files] : [files, texts];
  return [["query", query], ...candidates.map((candidate) => ["candidates", candidate])];
}

async function rank() {
  running.abort();
  const { signal } = (running = new AbortController());
  const fields = currentFields();
  const own = Object.assign(task(), { fields, reply: null });
  render({ busy: Boolean(fields) });
  if (!fields) return;
  const body = new FormData();
  for (const [name, value] of fields) body.append(name, value);
  try {
    own.reply = await call("rank", { method: "POST", body, signal });
    render();
  } catch (error) {
    if (!signal.aborted) render({ problem: error.message });
  }
}

function render({ busy = false, problem = "" } = {}) {
  const { photos, reply } = task();
  for (const node of document.querySelectorAll("[data-mode]")) node.hidden = node.dataset.mode !== chosen("mode");
  $("files").multiple = searching();
  $("clear").hidden = !photos.length;
  $("empty").hidden = photos.length > 0;
  $("results").ariaBusy = busy;
  $("results").replaceChildren(!photos.length ? "" : searching() ? gallery(photos, reply) : labelled(photos[0], reply));
  $("status").textContent = busy ? "Ranking…" : reply ? summary(reply) : "";
  $("problem").textContent = problem;
  renderCode();
}

function summary({ results, errors, seconds, query_truncated }) {
  const count = `${results.length} ${searching() ? "photo" : "label"}${results.length === 1 ? "" : "s"}`;
  return [
    `${count} in ${Math.max(1, Math.round(1000 * seconds))} ms`,
    errors.length && `${errors.length} left out`,
    query_truncated && "only the start of the phrase was read",
  ].filter(Boolean).join(" · ");
}

function renderCode() {
  const { fields, reply } = task();
  $("call").hidden = !reply;
  $("copy").textContent = "Copy";
  if (reply) $("code").textContent = snippets[chosen("language")](new URL("rank", location).href, fields, Boolean(key));
}

function clearPhotos() {
  for (const photo of task().photos.splice(0)) URL.revokeObjectURL(photo.url);
}

function addPhotos(files) {
  if (!files.length) return;
  if (!searching()) clearPhotos();
  const kept = searching() ? [...files] : [files[0]];
  task().photos.push(...kept.map((file) => ({ file, url: URL.createObjectURL(file) })));
  rank();
}

async function loadExample() {
  const mode = chosen("mode");
  const load = async (name) => new File([await (await fetch(`static/samples/${name}`)).blob()], name);
  const files = await Promise.all(EXAMPLES[mode].files.map(load));
  if (mode !== chosen("mode")) return;
  task().box.value = EXAMPLES[mode].text;
  clearPhotos();
  addPhotos(files);
}

const showProblem = (error) => render({ problem: error.message });

$("ask").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (currentFields()) {
    await rank();
    // On a phone the results lie below the form.
    $("heading").scrollIntoView({ block: $("outcome").offsetTop > $("go").offsetTop ? "start" : "nearest" });
  } else if (task().photos.length) {
    render({ problem: searching() ? "type a phrase first" : "type some labels first" });
    task().box.focus();
  } else {
    render({ problem: "add a photo first" });
    $("files").focus();
  }
});

$("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  key = $("key").value.trim();
  showModel().then(() => {
    $("unlock").hidden = true;
    task().box.focus();
    rank();
  }, showProblem);
});

for (const radio of document.getElementsByName("mode")) {
  radio.addEventListener("change", () => {
    running.abort();
    render();
  });
}
for (const radio of document.getElementsByName("language")) radio.addEventListener("change", renderCode);

$("samples").addEventListener("click", () => loadExample().catch(showProblem));
$("clear").addEventListener("click", () => {
  clearPhotos();
  rank();
  $("files").focus();
});
$("copy").addEventListener("click", async () => {
  // The clipboard is open to secure origins only. Elsewhere the code is left selected.
  if (!navigator.clipboard) return getSelection().selectAllChildren($("code"));
  await navigator.clipboard.writeText($("code").textContent);
  $("copy").textContent = "Copied";
});

$("files").addEventListener("change", ({ target }) => {
  addPhotos(target.files);
  target.value = "";
});
addEventListener("paste", (event) => addPhotos(event.clipboardData.files));
addEventListener("dragover", (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  $("drop").classList.add("over");
});
addEventListener("dragleave", () => $("drop").classList.remove("over"));
addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  $("drop").classList.remove("over");
  addPhotos(event.dataTransfer.files);
});

render();
// A missing key needs no message: the form that asks for it is one.
showModel().catch((error) => $("unlock").hidden && showProblem(error));
