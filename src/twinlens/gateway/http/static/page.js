// The page at /. The server encodes each photo and text once, and they are compared here.

import { call, credentials, repeat, request } from "./api.js";
import { showReference } from "./docs.js";
import { $, arrange, count, element, isPlainClick, joined, sentence, setText } from "./dom.js";
import { chosenFiles, droppedFiles } from "./files.js";
import { Photos, isUnfinished } from "./photos.js";
import * as snippets from "./snippets.js";
import { card, fits, label, name, preview } from "./views.js";

const EXAMPLES = {
  search: { files: ["astronaut.jpg", "camera.jpg", "cat.jpg", "coffee.jpg", "coins.jpg", "rocket.jpg"], text: "space travel" },
  label: { files: ["coffee.jpg"], text: "a cup of coffee\nan espresso\na cup of tea\na bowl of soup\na bicycle" },
};
// A text fits a photo if it is nearer to it than these words are, which are true of any photo.
const NEUTRAL = "a photo";
const PHOTOS_IN_CODE = 6;

const chosen = (group) => document.querySelector(`[name=${group}]:checked`).value;
// Each mode keeps its own texts, with their vectors in `asked`. The photos are shared.
const tasks = { search: { box: $("phrase") }, label: { box: $("labels") } };
const task = () => tasks[chosen("mode")];
const searching = () => task() === tasks.search;
const typedTexts = () => task().box.value.split("\n").map((line) => line.trim()).filter(Boolean);

const photos = new Photos(renderSoon, showProblem);
const cards = new WeakMap();
let model, labelled, drawnPhoto, renderTimer, isServerProblem;
let asking = new AbortController();

function showProblem(error) {
  isServerProblem = "status" in error && !error.isBadInput;
  if (error.status === 401 && $("unlock").hidden) {
    $("unlock").hidden = false;
    $("key").focus();
  }
  // A missing key needs no message: the form that asks for it is one.
  const message = error.status !== 401 ? sentence(error.message) : credentials.key ? "That is not this server's key." : "";
  setText($("problem"), message);
}

/** Keeps the header true, and carries on once a server that was away is back. */
async function checkServer() {
  let models;
  try {
    models = (await call("v1/models", { signal: AbortSignal.timeout(20_000) })).data;
  } catch (error) {
    // A server for Immich has no model to try.
    if (error.status === 404) {
      history.replaceState(null, "", "docs");
      return route();
    }
    setText($("devices"), error.status === 401 ? "locked" : "not connected");
    return showProblem(error);
  }
  const ids = models.map((each) => each.id);
  if (`${ids}` !== `${[...$("models").options].map((option) => option.value)}`) {
    $("models").replaceChildren(...ids.map((id) => new Option(id, id)));
  }
  const before = model;
  model = models[$("models").selectedIndex];
  $("models").hidden = ids.length === 1;
  setText($("devices"), joined(ids.length === 1 && model.id, ...new Set(model.devices), !model.devices.length && "no device is ready"));
  if (!$("unlock").hidden) task().box.focus();
  $("unlock").hidden = true;
  photos.use(model);
  if (isServerProblem || before?.fingerprint !== model.fingerprint) ask();
}

async function ask() {
  asking.abort();
  const { signal } = (asking = new AbortController());
  const [own, texts] = [task(), typedTexts()];
  if (!model) return;
  $("results").ariaBusy = true;
  try {
    const body = JSON.stringify({ model: model.id, input: [NEUTRAL, ...texts].map((text) => ({ text })) });
    const reply = texts.length ? await call("v1/embeddings", { method: "POST", body, signal }) : null;
    const [neutral, ...rest] = reply?.data ?? [];
    own.asked = reply && { fingerprint: reply.fingerprint, neutral, texts: rest.map((each, i) => ({ ...each, text: texts[i] })) };
    isServerProblem = false;
    setText($("problem"), "");
  } catch (error) {
    if (signal.aborted) return;
    own.asked = null;
    showProblem(error);
  }
  $("results").ariaBusy = false;
  render();
}

function score(photo, text) {
  const { asked } = task();
  if (!photo.vector || photo.fingerprint !== asked?.fingerprint) return undefined;
  const cosine = ({ embedding }) => embedding.reduce((sum, value, i) => sum + value * photo.vector[i], 0);
  return { cosine: cosine(text), margin: cosine(text) - cosine(asked.neutral) };
}

const bestFirst = (rows) => rows.sort((a, b) => (b.score?.cosine ?? -2) - (a.score?.cosine ?? -2));

function renderSoon() {
  renderTimer ??= setTimeout(render, 100);
}

function render() {
  clearTimeout(renderTimer);
  renderTimer = null;
  const { all } = photos;
  const texts = task().asked?.texts ?? [];
  for (const node of document.querySelectorAll("[data-mode]")) node.hidden = node.dataset.mode !== chosen("mode");
  if (!all.includes(labelled)) labelled = all.find((photo) => !photo.problem);

  const rows = bestFirst(all.map((photo) => ({ photo, score: searching() ? score(photo, texts[0]) : undefined })));
  const shown = rows.map(({ photo, score }) => cardOf(photo).show({ score, isChosen: photo === labelled, canChoose: !searching() }));
  arrange($("gallery"), shown);
  $("gallery").classList.toggle("small", !searching());
  const labels = searching() || !labelled ? [] : texts.map((text) => ({ ...text, score: score(labelled, text) }));
  const ranked = bestFirst(searching() ? rows : labels).filter((row) => row.score);
  renderLabels(searching() ? [] : ranked);

  const [unfinished, failed] = [all.filter(isUnfinished).length, all.filter((photo) => photo.problem).length];
  $("empty").hidden = all.length > 0;
  $("clear").hidden = !all.length;
  $("uploading").hidden = !unfinished;
  Object.assign($("progress"), { max: photos.batch, value: photos.batch - unfinished });
  $("uploaded").textContent = `${photos.batch - unfinished} of ${photos.batch}`;
  $("no-fit").hidden = !ranked.length || ranked.some((row) => fits(row.score)) || (searching() && unfinished > 0);
  $("legend").hidden = !ranked.length;
  const summary = joined(
    all.length && count(all.length - failed, "photo"),
    failed && `${failed} left out`,
    searching() && texts[0]?.truncated && "only the start of the phrase was read",
  );
  setText($("status"), summary);
  renderCode(ranked, texts);
}

function cardOf(photo) {
  const onChoose = () => {
    labelled = photo;
    render();
    $("labelled").scrollIntoView({ block: "nearest" });
  };
  const onRemove = ({ target }) => {
    const next = target.parentNode.nextSibling?.querySelector(".remove") ?? $("files");
    photos.remove((each) => each === photo);
    render();
    next.focus();
  };
  if (!cards.has(photo)) cards.set(photo, card(photo, { onChoose, onRemove }));
  return cards.get(photo);
}

function renderLabels(labels) {
  $("labelled").hidden = searching() || !labelled?.vector;
  $("label-list").replaceChildren(...labels.map(label));
  if ($("labelled").hidden || drawnPhoto === labelled) return;
  drawnPhoto = labelled;
  const caption = element("div", { className: "caption" }, name(labelled.path));
  $("subject").replaceChildren(element("div", { className: "picture" }, labelled.preview && preview(labelled)), caption);
}

function renderCode(ranked, texts) {
  $("call").hidden = !ranked.length;
  if (!ranked.length) return;
  const pictures = searching() ? ranked.slice(0, PHOTOS_IN_CODE).map((row) => row.photo) : [labelled];
  const values = [texts.map(({ text }) => text), pictures.map((photo) => snippets.photoValue(photo, photos.all))];
  const [[query], candidates] = searching() ? values : values.reverse();
  const fields = [["query", query], ...candidates.map((each) => ["candidates", each])];
  if ($("models").selectedIndex > 0) fields.unshift(["model", model.id]);
  const code = snippets[chosen("language")](fields, Boolean(credentials.key));
  if (code !== $("code").textContent) $("copy").textContent = "Copy";
  setText($("code"), code);
  $("code-note").textContent = searching() && ranked.length > PHOTOS_IN_CODE ? `with the best ${PHOTOS_IN_CODE} photos` : "";
}

function add(found) {
  if (!found.length) return showProblem(new Error("there are no photos in that folder"));
  [labelled] = found;
  photos.add(found);
  ask();
}

async function loadExample() {
  const { box } = task();
  const { files, text } = EXAMPLES[chosen("mode")];
  const load = async (path) => ({ path, isSample: true, file: await (await request(snippets.sampleAddress(path))).blob() });
  const samples = await Promise.all(files.map(load));
  box.value = text;
  photos.remove((photo) => photo.isSample && files.includes(photo.path));
  add(samples);
}

/** The reference is part of this page, so that reading it loses no photos and stops no upload. */
function route() {
  const isReference = location.pathname.endsWith("/docs");
  $("workbench").hidden = $("to-reference").hidden = isReference;
  $("reference").hidden = $("to-workbench").hidden = !isReference;
  document.title = isReference ? "twinlens HTTP API" : "twinlens";
  if (isReference) showReference($("routes")).catch(showProblem);
}

for (const link of document.querySelectorAll(".top a")) {
  link.addEventListener("click", (event) => {
    if (!isPlainClick(event)) return;
    event.preventDefault();
    if (link.href !== location.href) history.pushState(null, "", link.href);
    route();
  });
}
addEventListener("popstate", route);

$("ask").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (!photos.all.length) {
    showProblem(new Error("add a photo first"));
    $("files").focus();
  } else if (!typedTexts().length) {
    showProblem(new Error(searching() ? "type a phrase first" : "type some labels first"));
    task().box.focus();
  } else {
    await ask();
    // On a phone the results lie below the form.
    $("heading").scrollIntoView({ block: $("outcome").offsetTop > $("ask").offsetTop + 100 ? "start" : "nearest" });
  }
});
$("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  credentials.key = $("key").value.trim();
  checkServer();
});
$("models").addEventListener("change", checkServer);
for (const radio of document.getElementsByName("language")) radio.addEventListener("change", render);
for (const radio of document.getElementsByName("mode")) {
  radio.addEventListener("change", () => {
    render();
    ask();
  });
}

$("samples").addEventListener("click", () => loadExample().catch(showProblem));
$("choose-folder").addEventListener("click", () => $("folder").click());
for (const [id, isMeant] of Object.entries({ clear: () => true, cancel: isUnfinished })) {
  $(id).addEventListener("click", () => {
    photos.remove(isMeant);
    render();
    $("files").focus();
  });
}
$("copy").addEventListener("click", async () => {
  // The clipboard is open to secure origins only. Elsewhere the code is left selected.
  if (!navigator.clipboard) return getSelection().selectAllChildren($("code"));
  await navigator.clipboard.writeText($("code").textContent);
  $("copy").textContent = "Copied";
});

for (const input of [$("files"), $("folder")]) {
  input.addEventListener("change", () => {
    if (input.files.length) add(chosenFiles(input.files));
    input.value = "";
  });
}
addEventListener("paste", ({ clipboardData, target }) => {
  // Cells or words copied from an office program come with a picture of themselves.
  if (!clipboardData.files.length || (target.matches?.("[type=text], textarea") && clipboardData.getData("text"))) return;
  add([...clipboardData.files].map((file) => ({ file, path: file.name, isPasted: true })));
});
addEventListener("dragover", (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  $("drop").classList.add("over");
});
addEventListener("dragleave", () => $("drop").classList.remove("over"));
addEventListener("drop", async (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  $("drop").classList.remove("over");
  add(await droppedFiles(event.dataTransfer));
});

route();
render();
repeat(checkServer, 2000);
