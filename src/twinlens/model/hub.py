"""Downloads from the Hugging Face hub."""

import logging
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
            cache.remember(folder / _ORIGIN, [repository, info.sha, files])
        except errors.GatedRepoError as error:
            message = f"{repository} is gated: accept its terms on huggingface.co and set HF_TOKEN"
            raise ServiceError(Code.SETUP, message) from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            message = f"{repository} is neither a folder nor a model on huggingface.co: check the name"
            raise ServiceError(Code.SETUP, message) from error


def download_extra(folder: Path, names: Sequence[str]) -> Path | None:
    """Add to a downloaded folder the first of `names` that its commit has."""
    from huggingface_hub import hf_hub_download

    repository, commit, files = cache.recall(folder / _ORIGIN) or ("", "", ())
    name = next((name for name in names if name in files), None)
    if name is None:
        return None
    with cache.locked(folder), as_setup_error(f"cannot download {name} of {repository}", "try again"):
        log.info("Downloading %s", name)
        return Path(hf_hub_download(repository, name, revision=commit, local_dir=folder))
