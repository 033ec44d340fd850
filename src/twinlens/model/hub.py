"""Downloads from the Hugging Face hub, by way of its standard cache.

Each file is then linked into a folder of twinlens's cache, which must go on working when it is moved.
"""

import hashlib
import json
import logging
import os
import re
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from twinlens.model import cache
from twinlens.model.failure import as_setup_error
from twinlens.wire.errors import Code, ServiceError

log = logging.getLogger(__name__)

CHECKPOINTS = "checkpoints"
# In a downloaded folder: its repository, the commit, and all the files there.
_ORIGIN = ".origin"
# And a receipt for each file, as huggingface_hub writes them: the commit, the hub's hash and the time.
_RECEIPTS = ".cache/huggingface/download"
# The hub counts requests in windows of five minutes.
_ATTEMPTS, _LONGEST_WAIT = 5, 300
# Picks from a repository's files. It may fetch one to decide.
Select = Callable[[list[str], Callable[[str], Path]], list[str]]


def download(name: str, folder: Path, select: Select) -> None:
    """Fetch the files that `select` picks from ORG/NAME[@REV]. An interrupted download carries on."""
    from huggingface_hub import errors

    repository, _, revision = name.partition("@")

    def can_serve(commit: str, files: list[str]) -> bool:
        with suppress(ServiceError):
            return bool(select(files, partial(_fetch, repository, commit, folder)))
        return False

    with cache.locked(folder), as_setup_error(f"cannot download {name}", "try again, or give a folder"):
        try:
            commit, files = _list_files(repository, revision or "main", can_serve)
            fetch = partial(_fetch, repository, commit, folder)
            log.info("Fetching %s", name)
            for file in select(files, fetch):
                fetch(file)
            for file in _received(folder):
                if _receipt(folder, file)[0] != commit:  # left from an earlier revision
                    (folder / file).unlink(missing_ok=True)
                    (folder / _RECEIPTS / f"{file}.metadata").unlink()
            (folder / _ORIGIN).write_text(json.dumps([repository, commit, files]))
        except errors.GatedRepoError as error:
            message = f"{repository} is gated: accept its terms on huggingface.co and set HF_TOKEN"
            raise ServiceError(Code.SETUP, message) from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            # The hub answers alike for a private repository and for none.
            message = f"{repository} is neither a folder nor a model that huggingface.co shows you"
            raise ServiceError(
                Code.SETUP, f"{message}: check the name, and set HF_TOKEN if it is private"
            ) from error
        except errors.RevisionNotFoundError as error:
            raise ServiceError(Code.SETUP, f"{repository} has no branch, tag or commit {revision}") from error


def download_extra(folder: Path, names: Sequence[str], *, again: bool = False) -> Path | None:
    """Add to a downloaded folder the first of `names` that its commit has."""
    if not (folder / _ORIGIN).exists():
        return None
    with as_setup_error(f"cannot download {folder / names[0]}", f"try again, or delete {folder}"):
        repository, commit, files = json.loads((folder / _ORIGIN).read_bytes())
        if name := next((name for name in names if name in files), None):
            with cache.locked(folder):
                log.info("Fetching %s", name)
                return _fetch(repository, commit, folder, name, again=again)
    return None


def is_download(folder: Path) -> bool:
    """Whether this is a checkpoint in twinlens's cache, with no file missing. Unlike a user's folder, it will stay."""
    files = _received(folder) if folder.match(f"{cache.FORMAT}/{CHECKPOINTS}/*") else []
    return bool(files) and all((folder / file).is_file() for file in files)


def repair(folder: Path) -> None:
    """Download again whatever differs from the hash that the hub gave for it."""
    for file in _received(folder) if (folder / _ORIGIN).exists() else ():
        if not _has_hash(folder / file, _receipt(folder, file)[1]):
            log.warning("%s is damaged", folder / file)
            download_extra(folder, [file], again=True)


def _list_files(
    repository: str, revision: str, enough: Callable[[str, list[str]], bool]
) -> tuple[str, list[str]]:
    """The revision's commit and files: the hub's, or those in the standard cache if it fails and they are `enough`."""
    from huggingface_hub import HfApi, constants

    stored = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
    ref, attempt = stored / "refs" / revision, 0
    while True:
        try:
            info = HfApi().model_info(
                repository, revision=None if revision == "main" else revision, timeout=30
            )
            break
        except Exception as error:  # each HTTP client that the library has used has its own
            snapshot = stored / "snapshots" / (ref.read_text().strip() if ref.is_file() else revision)
            files = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]
            if enough(snapshot.name, files):
                log.info(
                    "The hub does not list %s (%s): using %s", repository, type(error).__name__, snapshot
                )
                return snapshot.name, files
            response, attempt = getattr(error, "response", None), attempt + 1
            if response is None or response.status_code != 429 or attempt == _ATTEMPTS:
                raise
            reset = re.search(r"\bt=(\d+)", response.headers.get("RateLimit", ""))
            seconds = min(int(reset[1]), _LONGEST_WAIT) if reset else 2**attempt
            log.warning("The hub limits requests, less so with HF_TOKEN set: waiting %d s", seconds)
            time.sleep(seconds)
    if (
        revision != info.sha
    ):  # files are fetched by commit, which leaves no trace of the branch for offline use
        with suppress(OSError):
            ref.parent.mkdir(parents=True, exist_ok=True)
            ref.write_text(str(info.sha))
    return str(info.sha), [file.rfilename for file in info.siblings or ()]


def _fetch(repository: str, commit: str, folder: Path, file: str, *, again: bool = False) -> Path:
    from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache

    path, receipt = folder / file, folder / _RECEIPTS / f"{file}.metadata"
    if not again and path.is_file() and _receipt(folder, file)[0] == commit:
        return path
    with suppress(OSError):
        Path(constants.HF_HUB_CACHE).mkdir(parents=True, exist_ok=True)
    is_there = not again and isinstance(try_to_load_from_cache(repository, file, revision=commit), str)
    with TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as scratch:
        # A container may be able to write nowhere but in twinlens's cache.
        store = None if is_there or cache.is_writable(Path(constants.HF_HUB_CACHE)) else scratch
        link = Path(hf_hub_download(repository, file, revision=commit, cache_dir=store, force_download=again))
        draft = Path(scratch, "draft")
        try:
            os.link(link.resolve(), draft)
        except OSError:  # another file system
            shutil.copyfile(link, draft)
        for each in (path, receipt):
            each.parent.mkdir(parents=True, exist_ok=True)
        draft.replace(path)
        # The standard cache names each file's content by the hub's hash.
        receipt.write_text(f"{commit}\n{link.readlink().name if link.is_symlink() else ''}\n{time.time()}\n")
    return path


def _received(folder: Path) -> list[str]:
    receipts = folder / _RECEIPTS
    return [path.relative_to(receipts).with_suffix("").as_posix() for path in receipts.rglob("*.metadata")]


def _receipt(folder: Path, file: str) -> list[str]:
    """The file's commit and hash, each empty if it is not known."""
    with suppress(OSError, ValueError):
        return [*(folder / _RECEIPTS / f"{file}.metadata").read_text().splitlines(), "", ""][:2]
    return ["", ""]


def _has_hash(path: Path, etag: str) -> bool:
    """The hub gives the SHA-256 of a large file, and git's hash of a small one. A mirror may give neither."""
    if not path.is_file() or not re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", etag):
        return path.is_file()
    git = hashlib.sha1(b"blob %d\0" % path.stat().st_size)
    return cache.checksum(path, "sha256" if len(etag) == 64 else git.copy) == etag
