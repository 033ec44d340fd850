// A call as code to paste. `fields` holds [name, value] pairs, where a value is a string or a File.

export const shellWord = (text) => `'${text.replaceAll("'", "'\\''")}'`;

export function curl(url, fields, needsKey) {
  const lines = [`curl ${shellWord(url)}`];
  if (needsKey) lines.push('-H "Authorization: Bearer $TWINLENS_API_KEY"');
  for (const [name, value] of fields) {
    // -F would read a file for a text that begins with @ or <, and splits a bare file name at ; and ,
    lines.push(
      value instanceof File
        ? `-F ${shellWord(`${name}=@"./${value.name.replace(/["\\]/g, "\\$&")}"`)}`
        : `--form-string ${shellWord(`${name}=${value}`)}`,
    );
  }
  return lines.join(" \\\n  ");
}

export function python(url, fields, needsKey) {
  const literal = JSON.stringify;
  const part = (value) => (value instanceof File ? `open(${literal(value.name)}, "rb")` : `(None, ${literal(value)})`);
  return [
    ...(needsKey ? ["import os"] : []),
    "import requests",
    "",
    "reply = requests.post(",
    `    ${literal(url)},`,
    ...(needsKey ? ['    headers={"Authorization": "Bearer " + os.environ["TWINLENS_API_KEY"]},'] : []),
    "    files=[",
    ...fields.map(([name, value]) => `        (${literal(name)}, ${part(value)}),`),
    "    ],",
    ")",
    "print(reply.text)",
  ].join("\n");
}
