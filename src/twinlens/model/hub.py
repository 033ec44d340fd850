"""Downloads from the Hugging Face hub."""

import logging
from pathlib import Path

from twinlens.errors import Code, ServiceError
from twinlens.model import cache
from twinlens.model.failure import as_setup_error
from twinlens.model.readers import find_layout

log = logging.getLogger(__name__)


def download(repository: str, folder: Path) -> None:
    """Fetch the files that the repository's layout needs. An interrupted download carries on."""
    from huggingface_hub import HfApi, errors, hf_hub_download

    with cache.locked(folder), as_setup_error(f"cannot download {repository}", "try again, or give a folder"):
        try:
            info = HfApi().model_info(repository, timeout=30)
            files = [file.rfilename for file in info.siblings or ()]
            log.info("Downloading %s", repository)
            for file in find_layout(repository, files).select(files):
                hf_hub_download(repository, file, revision=info.sha, local_dir=folder)
        except errors.GatedRepoError as error:
            message = f"{repository} is gated: accept its terms on huggingface.co and set HF_TOKEN"
            raise ServiceError(Code.SETUP, message) from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            message = f"{repository} is neither a folder nor a model on huggingface.co: check the name"
            raise ServiceError(Code.SETUP, message) from error
