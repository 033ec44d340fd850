"""Downloads from the Hugging Face hub."""

import hashlib
import json
import logging
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from twinlens.model import cache
from twinlens.model.failure import as_setup_error
from twinlens.wire.errors import Code, ServiceError

log = logging.getLogger(__name__)

# In a downloaded folder: its repository, the commit, and all the files there.
_ORIGIN = ".origin"


def download(repository: str, folder: Path, select: Callable[[list[str]], list[str]]) -> None:
    """Fetch those of the repository's files that `select` picks. An interrupted download carries on."""
    from huggingface_hub import HfApi, errors, hf_hub_download

    with cache.locked(folder), as_setup_error(f"cannot download {repository}", "try again, or give a folder"):
        try:
            info = HfApi().model_info(repository, timeout=30)
            files = [file.rfilename for file in info.siblings or ()]
            log.info("Downloading %s", repository)
            for file in select(files):
                hf_hub_download(repository, file, revision=info.sha, local_dir=folder)
            (folder / _ORIGIN).write_text(json.dumps([repository, info.sha, files]))
        except errors.GatedRepoError as error:
            message = f"{repository} is gated: accept its terms on huggingface.co and set HF_TOKEN"
            raise ServiceError(Code.SETUP, message) from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            message = f"{repository} is neither a folder nor a model on huggingface.co: check the name"
            raise ServiceError(Code.SETUP, message) from error


def download_extra(folder: Path, names: Sequence[str]) -> Path | None:
    """Add to a downloaded folder the first of `names` that its commit has."""
    from huggingface_hub import hf_hub_download

    if not (folder / _ORIGIN).exists():
        return None
    with as_setup_error(f"cannot download {folder / names[0]}", f"try again, or delete {folder}"):
        repository, commit, files = json.loads((folder / _ORIGIN).read_bytes())
        if name := next((name for name in names if name in files), None):
            with cache.locked(folder):
                log.info("Downloading %s", name)
                return Path(
                    hf_hub_download(repository, name, revision=commit, local_dir=folder, force_download=True)
                )
    return None


def repair(folder: Path) -> None:
    """Download again whatever differs from the hash that the hub gave for it."""
    receipts = folder / ".cache/huggingface/download"
    for receipt in receipts.rglob("*.metadata") if (folder / _ORIGIN).exists() else ():
        name = receipt.relative_to(receipts).with_suffix("").as_posix()
        if not _has_hash(
            folder / name, receipt.read_text(errors="replace").partition("\n")[2].partition("\n")[0]
        ):
            log.warning("%s is damaged", folder / name)
            download_extra(folder, [name])


def _has_hash(path: Path, etag: str) -> bool:
    """The hub gives the SHA-256 of a large file, and git's hash of a small one. A mirror may give neither."""
    if not path.is_file() or not re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", etag):
        return path.is_file()
    git = hashlib.sha1(b"blob %d\0" % path.stat().st_size)
    return cache.checksum(path, "sha256" if len(etag) == 64 else git.copy) == etag
