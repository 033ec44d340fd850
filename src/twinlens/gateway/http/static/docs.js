// Renders openapi.json.

import { call } from "./api.js";
import { element } from "./dom.js";
import { address, sampleAddress, shellWord } from "./snippets.js";

const RERANK = { query: { image: "%s" }, documents: ["a cat", "a dog"] };
// Bodies for printf, which puts a photo's base64 in place of %s.
const WITH_AN_IMAGE = {
  "/v1/embeddings": { input: [{ image: "%s" }, "a cat"] },
  "/v1/rerank": RERANK,
  "/v2/rerank": RERANK,
  "/post": { data: [{ blob: "%s" }], execEndpoint: "/" },
};

let api;

const resolve = (schema) => (schema.$ref ? api.components.schemas[schema.$ref.split("/").pop()] : schema);
const json = (body) => body?.content?.["application/json"];

function typeName(given) {
  const schema = resolve(given);
  if (schema.title === "Item") return "Item";
  if (schema.anyOf) return schema.anyOf.filter((each) => each.type !== "null").map(typeName).join(" | ");
  if (schema.enum || schema.const) return (schema.enum ?? [schema.const]).map((each) => `"${each}"`).join(" | ");
  if (schema.type !== "array") return schema.type ?? "any";
  const item = typeName(schema.items ?? {});
  return item.includes("|") ? `(${item})[]` : `${item}[]`;
}

/** A row for each field, with those of nested objects under names such as data[].index. */
function rows(schema, markRequired, prefix = "") {
  const { properties = {}, required = [] } = resolve(schema);
  return Object.entries(properties).flatMap(([name, field]) => [
    element(
      "div",
      { className: "field" },
      element("dt", {}, prefix + name, markRequired && required.includes(name) && element("small", {}, " required")),
      element("dd", {}, element("code", {}, typeName(field)), field.description),
    ),
    ...rows(field.items ?? field, markRequired, `${prefix}${name}${field.items ? "[]" : ""}.`),
  ]);
}

function fields(heading, schema, markRequired = false) {
  return element("div", {}, element("h3", {}, heading), element("dl", {}, ...rows(schema, markRequired)));
}

function operation(path, method, { summary, requestBody, responses }) {
  const request = json(requestBody);
  const reply = json(responses[200]);
  const url = shellWord(address(`.${path}`).replace(/%7B(\w+)%7D/, (_, name) => name.toUpperCase()));
  const command = request?.example ? `curl ${url} \\\n  --json ${shellWord(JSON.stringify(request.example))}` : `curl ${url}`;
  const examples = [(method === "get" || request?.example) && command, imageExample(path, url)].filter(Boolean);
  return section(
    [element("span", { className: "method" }, method.toUpperCase()), element("code", {}, path)],
    summary,
    ...examples.map((code) => element("pre", { tabIndex: 0 }, code)),
    request && fields("Request", request.schema, true),
    reply && fields("Reply", reply.schema),
  );
}

function imageExample(path, url) {
  const photo = `curl -s ${shellWord(sampleAddress("cat.jpg"))}`;
  const form = "-F query=@- -F candidates='a cat' -F candidates='a dog'";
  if (path === "/rank") return `# For a file of your own, write query=@photo.jpg\n${photo} |\n  curl ${url} ${form}`;
  const body = WITH_AN_IMAGE[path];
  return body && `photo=$(${photo} | base64 | tr -d '\\n')\nprintf ${shellWord(JSON.stringify(body))} "$photo" |\n  curl ${url} --json @-`;
}

function section(name, summary, ...content) {
  const heading = element("summary", {}, ...name, element("span", { className: "hint" }, summary));
  return element("details", { className: "panel" }, heading, ...content);
}

export async function showReference(parent) {
  if (api) return;
  api = await call("openapi.json");
  parent.replaceChildren(
    element("p", {}, api.info.description),
    ...Object.entries(api.paths).flatMap(([path, methods]) =>
      Object.entries(methods).map(([method, details]) => operation(path, method, details)),
    ),
    section([element("strong", {}, "Errors")], "One shape on every route", fields("Reply", api.components.schemas.ErrorReply)),
  );
  parent.querySelector("details").open = true;
}
