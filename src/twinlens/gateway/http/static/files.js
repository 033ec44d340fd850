// What a user drops or chooses, as a list of {file, path}. The path starts at the chosen file or folder.

const PICTURE = /\.(jpe?g|jpe|jfif|png|webp|avif|hei[cf]|hif|tiff?|bmp|gif)$/i;

/** A file that was chosen by itself is always tried. A folder has other files too. */
const isWanted = (path) => !path.includes("/") || (PICTURE.test(path) && !path.includes("/."));
const byPath = (a, b) => a.path.localeCompare(b.path, undefined, { numeric: true });

export function chosenFiles(files) {
  return [...files].map((file) => ({ file, path: file.webkitRelativePath || file.name })).filter(({ path }) => isWanted(path));
}

export async function droppedFiles({ items }) {
  // The items can be read only until the first `await`. One that has no entry is not on the disk.
  const found = [...items]
    .filter((item) => item.kind === "file")
    .map((item) => {
      const [entry, file] = [item.webkitGetAsEntry(), item.getAsFile()];
      return entry?.isDirectory ? walk(entry) : { file, path: file.name, isPasted: !entry };
    });
  return (await Promise.all(found)).flat();
}

/** What cannot be read comes without a file. */
async function walk(entry) {
  const path = entry.fullPath.slice(1);
  try {
    if (entry.isFile) return isWanted(path) ? [{ file: await new Promise(entry.file.bind(entry)), path }] : [];
    if (path.includes("/.")) return [];
    const reader = entry.createReader();
    const found = [];
    // Each call gives only the next hundred.
    for (let some; (some = await new Promise(reader.readEntries.bind(reader))).length; ) {
      found.push(...(await Promise.all(some.map(walk))));
    }
    return found.flat().sort(byPath);
  } catch {
    return [{ path }];
  }
}
