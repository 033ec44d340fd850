// The page of `twinlens browse`. All that it shows follows from its address:
// ?q=PHRASE, ?like=ID or ?duplicates, and view=ID for the large view.

import { call, repeat } from "./api.js";
import { $, arrange, count, element, isPlainClick, joined, sentence, setText } from "./dom.js";
import { name } from "./views.js";

// While photos are being indexed, the list is renewed no more often than this.
const RENEW_MILLISECONDS = 3000;

const parameters = () => new URLSearchParams(location.search);
const size = (bytes) => (bytes < 1e6 ? `${Math.ceil(bytes / 1e3)} kB` : `${(bytes / 1e6).toFixed(1)} MB`);

// The server's latest state, the list in view, and the lists that Back may return to, by their queries.
let state, list, isAway;
const lists = new Map();

function withView(query, id) {
  return `?${[query, id && `view=${id}`].filter(Boolean).join("&")}`;
}

function go(address, { replace = false } = {}) {
  const isFromList = replace ? history.state?.isFromList : !$("viewer").open;
  history[replace ? "replaceState" : "pushState"]({ isFromList }, "", address === "?" ? "./" : address);
  route(true);
}

function route(isNewEntry) {
  const asked = parameters();
  const viewed = asked.get("view");
  asked.delete("view");
  if (`${asked}` !== list?.query) {
    if (list) list.scrolled = scrollY;
    if (isNewEntry) lists.delete(`${asked}`);
    list = lists.get(`${asked}`) ?? { query: `${asked}`, asked, nodes: new Map(), items: [], more: true };
    lists.set(list.query, list);
    $("phrase").value = asked.get("q") ?? "";
    setText($("problem"), "");
    render();
    scrollTo(0, list.scrolled ?? 0);
    loadIfNear();
  }
  view(viewed);
}

/** Adds the next page to the list, or starts it again. */
async function load({ renew = false } = {}) {
  const own = list;
  if (own.loading || !state) return own.loading;
  const [like, start] = [own.asked.get("like"), renew ? 0 : own.next ?? 0];
  const path = own.asked.has("duplicates") ? "duplicates" : "pictures";
  if (!start) Object.assign(own, { photos: state.photos, loadedAt: Date.now() });
  try {
    own.loading = Promise.all([call(`${path}?${own.query}&start=${start}`), like && call(`pictures/${encodeURIComponent(like)}`)]);
    const [page, subject] = await own.loading;
    // Pages overlap when photos are indexed between two of them.
    const items = new Map([...(start ? own.items : []), ...page.items].map((item) => [keyOf(item), item]));
    Object.assign(own, { items: [...items.values()], more: page.more, next: start + page.items.length, subject, problem: "" });
    if (!start) own.fits = page.fits;
  } catch (error) {
    Object.assign(own, { more: false, problem: sentence(error.message) });
  }
  own.loading = null;
  if (own !== list) return;
  render();
  loadIfNear();
}

function loadIfNear() {
  if (list.more && $("end").getBoundingClientRect().top < 2 * innerHeight) load();
}

const keyOf = (item) => item.id ?? `${item.map(keyOf)}`;

function tile(picture, ...caption) {
  const image = element("img", { loading: "lazy", alt: picture.name, src: `pictures/${picture.id}/small` });
  const href = withView(list.query, picture.id);
  return element("li", {}, element("a", { className: "tile", href, title: picture.name }, image, ...caption));
}

function group(copies) {
  const note = ({ bytes }, place) => element("span", { className: "hint" }, joined(!place && "Best copy", bytes ? size(bytes) : "gone"));
  const tiles = copies.map((copy, place) => tile(copy, name(copy.name), note(copy, place)));
  return element("li", { className: "panel group" }, element("ol", {}, ...tiles));
}

function render() {
  const { asked, items, nodes, subject } = list;
  const isDuplicates = asked.has("duplicates");
  for (const item of items) if (!nodes.has(keyOf(item))) nodes.set(keyOf(item), (isDuplicates ? group : tile)(item));
  $("items").className = isDuplicates ? "groups" : "tiles";
  arrange($("items"), items.map((item) => nodes.get(keyOf(item))));
  $("to-photos").ariaCurrent = isDuplicates ? null : "page";
  $("to-duplicates").ariaCurrent = isDuplicates ? "page" : null;

  const heading = asked.get("q") ? `“${asked.get("q")}”` : subject ? `Like ${subject.name}` : (state?.folder ?? "");
  setText($("heading"), heading);
  document.title = joined(heading, "twinlens");
  setText($("notice"), notice(isDuplicates));
  $("notice").hidden = !$("notice").textContent;
  if (!state) return;
  const order = asked.get("q") || subject ? "best match first" : !isDuplicates && "newest first";
  setText($("status"), joined(count(state.photos, "photo"), order, state.unreadable && `${state.unreadable} unreadable`));
  $("indexing").hidden = !state.progress;
  const [action, done, total] = state.progress ?? ["", 0, 0];
  $("indexed").textContent = total ? `${action} ${done.toLocaleString("en")} of ${total.toLocaleString("en")}` : `${action}…`;
  if (total) Object.assign($("progress"), { max: total, value: done });
}

function notice(isDuplicates) {
  const soFar = state?.progress ? " so far" : "";
  if (list.problem) return isAway || (state?.progress && !state.photos) ? "" : list.problem;
  if (list.fits === false) return `No photo fits this phrase${soFar}. The nearest come first.`;
  if (list.next === undefined) return isDuplicates ? "Comparing the photos…" : "";
  if (isDuplicates) return list.items.length ? "Nothing here deletes a file. The best of each group comes first." : `No duplicates${soFar}.`;
  return list.items.length ? "" : "Photos appear here as they are indexed.";
}

async function checkState() {
  const wasAway = isAway;
  try {
    state = await call("state");
  } catch (error) {
    isAway = true;
    return setText($("problem"), sentence(error.message));
  }
  isAway = false;
  setText($("problem"), "");
  render();
  // Comparing is slow, so it waits for the end of the indexing. No list changes under someone who is deep in it.
  const isDue = !state.progress || (!list.asked.has("duplicates") && Date.now() > list.loadedAt + RENEW_MILLISECONDS);
  const isStale = list.photos !== state.photos && (!list.items.length || (isDue && scrollY < 200 && !$("viewer").open));
  if (isStale || wasAway) load({ renew: true });
}

async function view(id) {
  if (!id) {
    if (!$("viewer").open) return;
    $("viewer").close();
    return ($("items").querySelector(`[href$="view=${CSS.escape($("viewer").dataset.id)}"]`) ?? $("heading")).focus();
  }
  const path = `pictures/${encodeURIComponent(id)}`;
  $("viewer").dataset.id = id;
  $("similar").href = `?${new URLSearchParams({ like: id })}`;
  $("previous").ariaDisabled = !neighbour(-1);
  $("next").ariaDisabled = !neighbour(1) && !list.more;
  // The thumbnail stands in for the large picture, which is not made for a photo that is only passed over.
  const [small, large] = [element("img", { src: `${path}/small`, alt: "" }), element("img", { alt: "", hidden: true })];
  setTimeout(() => large.isConnected && (large.src = `${path}/large`), 150);
  large.onload = () => ([small.hidden, large.hidden] = [true, false]);
  large.onerror = () => large.isConnected && $("stage").replaceChildren("This photo cannot be shown. It may have changed or gone.");
  $("stage").replaceChildren(small, large);
  if (!$("viewer").open) $("viewer").showModal();
  const picture = neighbour(0) ?? (await call(path).catch(() => null));
  if (large.isConnected) setText($("viewed"), (large.alt = picture?.name ?? ""));
}

function neighbour(step) {
  const pictures = list.items.flat();
  const place = pictures.findIndex(({ id }) => id === $("viewer").dataset.id);
  return place < 0 ? undefined : pictures[place + step];
}

async function move(step) {
  if (step > 0 && !neighbour(step) && list.more) await load();
  if ($("viewer").open && neighbour(step)) go(withView(list.query, neighbour(step).id), { replace: true });
}

function closeViewer(event) {
  event.preventDefault();
  if (history.state?.isFromList) history.back();
  else go(withView(list.query), { replace: true });
}

addEventListener("click", (event) => {
  const link = event.target.closest("a[href]");
  if (!link || !isPlainClick(event)) return;
  event.preventDefault();
  go(link.getAttribute("href"));
});
$("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  const q = $("phrase").value.trim();
  const query = q && `${new URLSearchParams({ q })}`;
  if (query === list.query) load({ renew: true });
  else go(withView(query));
  // Puts a phone's keyboard away.
  if (matchMedia("(pointer: coarse)").matches) $("heading").focus();
});

$("viewer").addEventListener("cancel", closeViewer);
$("close").addEventListener("click", closeViewer);
$("previous").addEventListener("click", () => move(-1));
$("next").addEventListener("click", () => move(1));

addEventListener("keydown", (event) => {
  if (event.altKey || event.ctrlKey || event.metaKey || event.target === $("phrase")) return;
  const tiles = [...$("items").querySelectorAll(".tile")];
  const columns = tiles.filter((each) => each.offsetTop === tiles[0].offsetTop).length;
  const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns }[event.key];
  if (!$("viewer").open && event.key === "/") $("phrase").select();
  else if ($("viewer").open && step) move(Math.sign(step));
  else if (step && tiles.includes(event.target)) tiles[tiles.indexOf(event.target) + step]?.focus();
  else return;
  event.preventDefault();
});

history.scrollRestoration = "manual";
addEventListener("popstate", () => route(false));
addEventListener("scroll", loadIfNear, { passive: true });
addEventListener("resize", loadIfNear);
route(false);
repeat(checkState, 1000);
