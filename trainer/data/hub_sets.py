"""The commit and the files of a data set on the Hugging Face hub.

Every answer of the hub is cached, because each rank comes here, perhaps without a network.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainer import console
from trainer.data import store
from trainer.data.stored import digest_of
from trainer.errors import InputError

COMMIT = re.compile(r"[0-9a-f]{40}")
_TIMEOUT_S = 30


def commit_of(dataset: str, refresh: bool = False) -> str:
    """Return the commit that NAME or NAME@REVISION stands for. `refresh` asks where a branch or
    a tag points now, and takes the last answer only if the hub gives none."""
    name, _, revision = dataset.partition("@")
    if COMMIT.fullmatch(revision):
        return revision
    key = digest_of("commit", name, revision or "main")
    if (known := store.recalled(key)) and not refresh:
        return str(known)
    import huggingface_hub

    try:
        with requests_for(dataset):
            info = huggingface_hub.HfApi().dataset_info(
                name, revision=revision or None, timeout=_TIMEOUT_S
            )
    except InputError:
        if not known:
            raise
        console.tell(f"data.dataset={dataset}: without the hub, the cached commit {known} is read.")
        return str(known)
    store.remember(key, info.sha)
    return str(info.sha)


def downloaded(name: str, commit: str, paths: list[str]) -> list[Path]:
    """Return the files at these paths of the commit, after fetching those that are not cached."""
    import huggingface_hub

    missing = [path for path in paths if not cached(name, commit, path)]
    if missing:
        console.tell(f"data.dataset={name}: downloading {len(missing):,} of its files.")
    with requests_for(name):
        for path in missing:
            huggingface_hub.hf_hub_download(name, path, repo_type="dataset", revision=commit)
    return [cached(name, commit, path) or Path(path) for path in paths]


def cached(name: str, commit: str, path: str) -> Path | None:
    import huggingface_hub

    file = huggingface_hub.try_to_load_from_cache(name, path, revision=commit, repo_type="dataset")
    return Path(file) if isinstance(file, str) else None


@contextmanager
def requests_for(dataset: str) -> Iterator[None]:
    """Turn a failure of the hub, or of the libraries that talk to it, into a message."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the HTTP client's failures share no base with the hub's
        raise InputError(f"data.dataset={dataset} {_cause(error)}") from None


def _cause(error: BaseException) -> str:
    from huggingface_hub import constants, errors

    reason = str(error).strip().partition("\n")[0].rstrip(".")
    while error.__cause__ and not isinstance(error, errors.HfHubHTTPError):
        error = error.__cause__
    if isinstance(error, errors.GatedRepoError):
        return "is gated. Accept its terms on the hub, then run `hf auth login` or set HF_TOKEN."
    if isinstance(error, errors.RevisionNotFoundError):
        return "names no branch, tag or commit of that data set. Check the part after the @."
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if status in (401, 404) or isinstance(error, errors.HFValidationError):
        return (
            "is neither a folder nor a data set on the hub. Check the name; a private data set "
            "also needs HF_TOKEN."
        )
    if constants.HF_HUB_OFFLINE:
        return (
            "is neither a folder nor in the cache, and HF_HUB_OFFLINE is set. Run `stagewise "
            "prepare` with the same data keys where the hub can be reached."
        )
    return (
        f"could not be fetched from the hub ({f'HTTP status {status}' if status else reason}). "
        "Try again when the hub can be reached, or download its files and name them in data.path."
    )
