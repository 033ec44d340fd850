// The page's photos. Each is uploaded once, and from then on is known by its vector and its preview.

import { call } from "./api.js";

// A browser opens six connections to a server, and a phrase must find one free.
const AT_ONCE = 4;
const MOST_TRIES = 3;
const SAVED = "twinlens-photos-1";
// Browsers allow about five million.
const STORAGE_CHARACTERS = 4_800_000;

export const isUnfinished = (photo) => !photo.vector && !photo.problem;

export class Photos {
  /** Each has a `path`, and later either a `vector`, `fingerprint` and `preview`, or a `problem`. */
  all = JSON.parse(sessionStorage.getItem(SAVED)) ?? [];
  /** How many have been added since the last time that none was unfinished. */
  batch = 0;
  #uploads = new Map();
  #model = null;

  constructor(onChange, onProblem) {
    Object.assign(this, { onChange, onProblem });
    addEventListener("pagehide", () => this.#save());
  }

  add(photos) {
    this.batch = (this.all.some(isUnfinished) ? this.batch : 0) + photos.length;
    this.all = this.all.concat(photos);
    this.#continue();
  }

  remove(isMeant) {
    for (const [photo, upload] of this.#uploads) if (isMeant(photo)) upload.abort();
    this.all = this.all.filter((photo) => !isMeant(photo));
    this.#continue();
  }

  /** Starts the uploads, or resumes them. Another model's vectors are of no use with this one. */
  use(model) {
    this.#model = model;
    for (const photo of this.all) if (photo.fingerprint !== model.fingerprint) photo.vector = null;
    const unfinished = this.all.filter(isUnfinished).length;
    this.batch = Math.max(this.batch, unfinished);
    if (unfinished) this.#continue();
  }

  #continue() {
    for (const photo of this.all) {
      if (!this.#model || this.#uploads.size === AT_ONCE) break;
      if (isUnfinished(photo) && !this.#uploads.has(photo)) {
        this.#uploads.set(photo, new AbortController());
        this.#upload(photo).finally(() => {
          this.#uploads.delete(photo);
          this.#continue();
        });
      }
    }
    this.onChange();
  }

  async #upload(photo) {
    const { signal } = this.#uploads.get(photo);
    const body = new FormData();
    body.append("model", this.#model.id);
    body.append("photo", photo.file);
    try {
      if (!photo.file) throw new Error("a reload keeps no files");
      const { vector, fingerprint, preview } = await call("page/photo", { method: "POST", body, signal });
      Object.assign(photo, { vector, fingerprint, preview });
    } catch (error) {
      if (signal.aborted) return;
      photo.tries = (photo.tries ?? 0) + 1;
      if (!(await isReadable(photo.file))) photo.problem = "the file can no longer be read: add it again";
      else if (error.isBadInput) photo.problem = error.message;
      else if (photo.tries === MOST_TRIES) photo.problem = error.status ? error.message : "the upload keeps breaking off";
      else {
        // Uploads wait until the server is seen to be well.
        this.#model = null;
        this.onProblem(error);
      }
    }
  }

  /** So that a reload keeps them. The browser forgets this with the tab. Previews get the room that vectors leave. */
  #save() {
    let room = STORAGE_CHARACTERS;
    const fitsIn = (value) => (room -= JSON.stringify(value ?? "").length) > 0;
    const withVectors = this.all
      .map((photo) => ({ ...photo, file: undefined, preview: undefined, vector: photo.vector?.map((value) => +value.toFixed(5)) }))
      .filter(fitsIn);
    for (const [place, saved] of withVectors.entries()) if (fitsIn(this.all[place].preview)) saved.preview = this.all[place].preview;
    sessionStorage.setItem(SAVED, JSON.stringify(withVectors));
  }
}

async function isReadable(file) {
  const reader = file?.stream().getReader();
  return reader?.read().then(() => reader.cancel()).then(() => true, () => false);
}
