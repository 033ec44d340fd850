// The two ways to show photos and their scores. A photo is {file, url}, and a reply is that of /rank, or null.

import { element } from "./dom.js";

const percent = (share) => (share < 0.0005 ? "<0.1%" : `${(100 * share).toFixed(1)}%`);

export function gallery(photos, reply) {
  const outcomes = reply ? [...reply.results, ...reply.errors] : photos.map((_, index) => ({ index }));
  const cards = outcomes.map((outcome, place) => {
    const photo = photos[outcome.index];
    const ranked = "score" in outcome;
    return element(
      "li",
      { className: "card" },
      picture(photo),
      ranked && element("span", { className: "place" }, String(place + 1)),
      ranked ? scored(photo.file.name, outcome) : caption(photo.file.name, outcome.message),
    );
  });
  return element("ol", { className: "gallery" }, ...cards);
}

export function labelled(photo, reply) {
  const rows = [
    ...(reply?.results ?? []).map((result) => scored(result.name, result)),
    ...(reply?.errors ?? []).map((error) => caption(error.name, error.message)),
  ];
  return element(
    "div",
    { className: "labelled" },
    element("div", { className: "card" }, picture(photo), caption(photo.file.name)),
    element("ol", { className: "labels" }, ...rows.map((row) => element("li", {}, row))),
  );
}

function picture(photo) {
  const image = element("img", { src: photo.url, alt: "", loading: "lazy", decoding: "async" });
  // The server reads formats that browsers cannot show, such as HEIC and TIFF.
  image.addEventListener("error", () => image.replaceWith("No preview"));
  return element("div", { className: "picture" }, image);
}

function caption(name, problem) {
  return element("div", { className: "caption" }, title(name), problem && element("p", { className: "failed" }, problem));
}

function scored(name, { score, cosine, truncated }) {
  const fill = element("span", {});
  fill.style.width = `${100 * score}%`;
  return element(
    "div",
    { className: "caption" },
    element("div", { className: "row between" }, title(name), element("strong", { className: "score" }, percent(score))),
    element("div", { className: "bar" }, fill),
    element("p", { className: "hint" }, `cosine ${cosine.toFixed(3)}`, truncated && " · only its start was read"),
  );
}

function title(name) {
  return element("span", { className: "name", title: name, dir: "auto" }, name);
}
