"""The commit and the files of a data set on the Hugging Face hub.

Every answer of the hub is cached, because each rank comes here, perhaps without a network.
"""

import posixpath
import re
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

from trainer import console
from trainer.data.records.ledger import counted
from trainer.data.store import cache
from trainer.data.store.entries import digest_of
from trainer.errors import InputError

COMMIT = re.compile(r"[0-9a-f]{40}")
_TIMEOUT_S = 30
_DOWNLOADS_AT_ONCE = 8
_ATTEMPTS = 3
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_T = TypeVar("_T")


def commit_of(dataset: str, refresh: bool = False) -> str:
    """Return the commit that NAME or NAME@REVISION stands for. `refresh` asks where a branch or
    a tag points now, and takes the last answer only if the hub gives none."""
    name, _, revision = dataset.partition("@")
    if COMMIT.fullmatch(revision):
        return revision
    key = digest_of("commit", name, revision or "main")
    if (known := cache.recalled(key)) and not refresh:
        return str(known)
    try:
        with requests_for(dataset):
            commit = str(_info(name, revision, is_patient=not known)["sha"])
    except InputError:
        if not known:
            raise
        console.tell(f"data.dataset={dataset}: without the hub, the cached commit {known} is read.")
        return str(known)
    cache.remember(key, commit)
    return commit


def _info(name: str, revision: str, is_patient: bool = True) -> Any:
    """Ask as `HfApi.dataset_info` does, but with the retries that the library gives downloads."""
    from huggingface_hub import constants, utils

    utils.validate_repo_id(name)
    url = f"{constants.ENDPOINT}/api/datasets/{name}"
    if revision:
        url += f"/revision/{quote(revision, safe='')}"
    response = utils.http_backoff(
        "GET",
        url,
        headers=utils.build_hf_headers(),
        timeout=_TIMEOUT_S,
        max_retries=5 if is_patient else 1,
        retry_on_exceptions=(),  # A host with no network must not wait at every start.
    )
    utils.hf_raise_for_status(response)
    return response.json()


def retried(name: str, commit: str, call: Callable[[], _T]) -> _T:
    """Make a call that has no retries of its own, and again when a busy hub answers once more."""
    for _ in range(_ATTEMPTS - 1):
        try:
            return call()
        except Exception as error:
            if _status(error) not in _PASSING_STATUSES:
                raise
        _info(name, commit)
    return call()


def downloaded(name: str, commit: str, paths: list[str], advice: str = "") -> list[Path]:
    """Return the files at these paths of the commit, after fetching those that are not cached.
    `advice` says how to fetch less."""
    import huggingface_hub
    from rich.filesize import decimal

    if missing := [path for path in paths if not cached(name, commit, path)]:
        with requests_for(name):
            size = _size(name, commit, missing)
            amount = f"{counted(len(missing), 'file')} of {decimal(size)}"
            _check_room(f"data.dataset={name} needs {amount}", size, advice)
            console.tell(f"data.dataset={name}: downloading {amount}. {advice}".strip())
            fetch = partial(
                huggingface_hub.hf_hub_download, name, repo_type="dataset", revision=commit
            )
            with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as workers:
                list(workers.map(fetch, missing))
    return [cached(name, commit, path) or Path(path) for path in paths]


def _size(name: str, commit: str, paths: list[str]) -> int:
    sizes: dict[str, int] = {}
    for folder in {posixpath.dirname(path) for path in paths}:
        key = digest_of("sizes", name, commit, folder)
        sizes |= cache.remembered(key, partial(_sizes_in, name, commit, folder))
    return sum(sizes.get(path, 0) for path in paths)


def _sizes_in(name: str, commit: str, folder: str) -> dict[str, int]:
    from huggingface_hub import HfApi

    entries = HfApi().list_repo_tree(name, folder or None, revision=commit, repo_type="dataset")
    return {entry.path: getattr(entry, "size", 0) for entry in entries}


def _check_room(needs: str, size: int, advice: str) -> None:
    from huggingface_hub import constants
    from rich.filesize import decimal

    folder = Path(constants.HF_HUB_CACHE).absolute()
    free = shutil.disk_usage(next(f for f in (folder, *folder.parents) if f.exists())).free
    if size > free:
        raise InputError(
            f"{needs}, but the disk of {folder} has {decimal(free)} free. Set HF_HUB_CACHE to a "
            f"folder with more room. {advice}".strip()
        )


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


def is_gated(error: BaseException) -> bool:
    """The datasets library drops the hub's own error, and keeps only the word."""
    from huggingface_hub import errors

    return isinstance(_root(error), errors.GatedRepoError) or "is a gated dataset" in str(error)


def _root(error: BaseException) -> BaseException:
    """Return the hub's answer that led to the error, if there was one."""
    from huggingface_hub import errors

    while error.__cause__ and not isinstance(error, errors.HfHubHTTPError):
        error = error.__cause__
    return error


def _status(error: BaseException) -> int | None:
    from huggingface_hub import errors

    root = _root(error)
    return root.response.status_code if isinstance(root, errors.HfHubHTTPError) else None


def _cause(error: BaseException) -> str:
    from huggingface_hub import constants, errors

    reason = str(error).strip().partition("\n")[0].rstrip(".")
    error = _root(error)
    if is_gated(error):
        return "is gated. Accept its terms on the hub, then run `hf auth login` or set HF_TOKEN."
    if isinstance(error, errors.RevisionNotFoundError):
        return "names no branch, tag or commit of that data set. Check the part after the @."
    status = _status(error)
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
