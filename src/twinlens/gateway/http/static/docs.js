// Renders openapi.json.

import { element } from "./dom.js";
import { shellWord } from "./snippets.js";

const api = await (await fetch("openapi.json")).json();

const resolve = (schema) => (schema.$ref ? api.components.schemas[schema.$ref.split("/").pop()] : schema);
const json = (body) => body?.content["application/json"];

function typeName(given) {
  const schema = resolve(given);
  if (schema.title === "Item") return "Item";
  if (schema.anyOf) return schema.anyOf.filter((each) => each.type !== "null").map(typeName).join(" | ");
  if (schema.enum || schema.const) return (schema.enum ?? [schema.const]).map((each) => `"${each}"`).join(" | ");
  return schema.type === "array" ? `${typeName(schema.items)}[]` : schema.type;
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
  const url = shellWord(new URL(`.${path}`, location).href.replace(/%7B(\w+)%7D/, (_, name) => name.toUpperCase()));
  const command = request ? `curl ${url} \\\n  --json ${shellWord(JSON.stringify(request.example))}` : `curl ${url}`;
  return section(
    [element("span", { className: "method" }, method.toUpperCase()), element("code", {}, path)],
    summary,
    element("pre", { tabIndex: 0 }, command),
    request && fields("Request", request.schema, true),
    reply && fields("Reply", reply.schema),
  );
}

function section(name, summary, ...content) {
  const heading = element("summary", {}, ...name, element("span", { className: "hint" }, summary));
  return element("details", { className: "panel" }, heading, ...content);
}

document.getElementById("reference").append(
  element("p", {}, api.info.description),
  ...Object.entries(api.paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, details]) => operation(path, method, details)),
  ),
  section([element("strong", {}, "Errors")], "One shape on every route", fields("Reply", api.components.schemas.ErrorReply)),
);
document.querySelector("details").open = true;
