// A call to /rank as code to paste. `fields` holds [name, value] pairs. A value is a string,
// {path} for a file on the user's disk, or {sample} for one of the server's own photos.

export const shellWord = (text) => `'${text.replaceAll("'", "'\\''")}'`;
export const address = (path) => new URL(path, location).href;
export const sampleAddress = (name) => address(`static/samples/${name}`);
const KEY_HEADER = '-H "Authorization: Bearer $TWINLENS_API_KEY"';

// With at most six photos, this keeps a call within a server's default limit.
const LARGEST_FILE = 16 << 20;

/** A photo that no path is sure to find, or that is too large, goes into the code as its preview. */
export function photoValue(photo, all) {
  if (photo.isSample) return { sample: photo.path };
  const isShared = all.some((other) => other !== photo && !other.isSample && other.path === photo.path);
  const isInlined = isShared || photo.isPasted || photo.file?.size > LARGEST_FILE;
  return isInlined && photo.preview ? `data:image/jpeg;base64,${photo.preview}` : { path: photo.path };
}

const whereToRun = (fields) => (fields.some(([, value]) => value.path) ? ["# Run this in the folder that you took the photos from."] : []);

export function curl(fields, needsKey) {
  const samples = fields.map(([, value]) => value.sample).filter(Boolean);
  const download = ["samples=$(mktemp -d)", `curl -sO --output-dir "$samples" ${shellWord(`${sampleAddress("")}{${samples}}`)}`];
  const parts = fields.map(([name, value]) => {
    if (value.sample) return `-F "${name}=@$samples/${value.sample}"`;
    // -F splits a bare file name at ; and , and would read a file for a text that begins with @ or <
    if (value.path) return `-F ${shellWord(`${name}=@"./${value.path.replace(/["\\]/g, "\\$&")}"`)}`;
    return `--form-string ${shellWord(`${name}=${value}`)}`;
  });
  const command = [`curl ${shellWord(address("rank"))}`, ...(needsKey ? [KEY_HEADER] : []), ...parts].join(" \\\n  ");
  return [...whereToRun(fields), ...(samples.length ? download : []), command].join("\n");
}

export function python(fields, needsKey) {
  const literal = JSON.stringify;
  const part = (value) => {
    if (value.sample) return `(${literal(value.sample)}, requests.get(${literal(sampleAddress(value.sample))}).content)`;
    return value.path ? `open(${literal(value.path)}, "rb")` : `(None, ${literal(value)})`;
  };
  return [
    ...whereToRun(fields),
    ...(needsKey ? ["import os"] : []),
    "import requests",
    "",
    "reply = requests.post(",
    `    ${literal(address("rank"))},`,
    ...(needsKey ? ['    headers={"Authorization": "Bearer " + os.environ["TWINLENS_API_KEY"]},'] : []),
    "    files=[",
    ...fields.map(([name, value]) => `        (${literal(name)}, ${part(value)}),`),
    "    ],",
    ")",
    "print(reply.text)",
  ].join("\n");
}
