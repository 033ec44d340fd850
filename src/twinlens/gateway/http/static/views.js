// Photos and labels with their scores. A score is {cosine, margin}, and it fits if its margin is not negative.

import { element, joined, sentence } from "./dom.js";

// The margin at which a bar is full. Few pairs come further apart.
const WIDEST_MARGIN = 0.1;
// Below this, a text is often only of a like thing, such as a horse for a zebra.
const CLEAR_MARGIN = 0.02;

export const fits = (score) => score?.margin >= 0;

export function name(text) {
  return element("span", { className: "name", title: text, dir: "auto" }, text);
}

/** A photo's card. Its `show` may be called often, and redraws only what has changed. */
export function card(photo, { onChoose, onRemove }) {
  const picture = element("button", { className: "picture", ariaLabel: `Label ${photo.path}`, onclick: onChoose });
  const remove = element("button", { className: "remove", ariaLabel: `Remove ${photo.path}`, onclick: onRemove }, "×");
  const caption = element("div", { className: "caption" });
  const node = element("li", { className: "card" }, picture, caption, remove);
  let drawn;
  const show = ({ score, isChosen, canChoose }) => {
    Object.assign(picture, { disabled: !canChoose, ariaPressed: canChoose ? isChosen : null });
    if (photo.preview && !picture.firstChild) picture.append(preview(photo));
    const state = `${score?.cosine} ${photo.problem}`;
    if (state === drawn) return node;
    drawn = state;
    const note = photo.problem ? element("p", { className: "failed" }, sentence(photo.problem)) : score && meter(score);
    caption.replaceChildren(name(photo.path), note ?? "");
    return node;
  };
  return { show };
}

export function preview(photo) {
  const bytes = Uint8Array.from(atob(photo.preview), (character) => character.charCodeAt(0));
  const src = URL.createObjectURL(new Blob([bytes], { type: "image/jpeg" }));
  return element("img", { src, alt: "", draggable: false, onload: () => URL.revokeObjectURL(src) });
}

export function label({ text, truncated, score }) {
  return element("li", { className: "caption" }, name(text), meter(score, truncated));
}

/** The bar is against a fixed mark, not against the other results, so a poor best match looks poor. */
function meter(score, truncated) {
  const verdict = score.margin >= CLEAR_MARGIN ? "Good fit" : fits(score) ? "May fit" : "Poor fit";
  const fill = element("span", {});
  fill.style.width = `${50 + 50 * Math.max(-0.96, Math.min(1, score.margin / WIDEST_MARGIN))}%`;
  return element(
    "div",
    { className: fits(score) ? "meter fits" : "meter" },
    element("div", { className: "bar" }, fill),
    element(
      "p",
      { className: "row between wrap hint" },
      element("strong", {}, joined(verdict, truncated && "only its start was read")),
      element("span", {}, "cosine ", element("span", { className: "score" }, score.cosine.toFixed(3))),
    ),
  );
}
