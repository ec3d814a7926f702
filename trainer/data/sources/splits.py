"""Finds the files that hold a split of `data.dataset`, in a folder or on the hub.

The `datasets` library says which files those are. They are then read like any others, so that
only the splits in use are downloaded, nothing is converted, and the cells of a table stay text.
"""

import json
import os
import tempfile
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypedDict

from trainer import console
from trainer.config.keys import either
from trainer.config.schema import DataConfig
from trainer.data.kinds import KINDS, suffix
from trainer.data.records.files import count_records
from trainer.data.sources import hub_sets
from trainer.data.sources.cards import ReaderOptions, given_options, reader_options
from trainer.data.store import cache
from trainer.data.store.entries import READER_VERSION, digest_of
from trainer.errors import InputError

_SAVED_SPLITS = "dataset_dict.json"
_SAVED_FILES = "state.json"
_FETCH_LESS = "With data.max_records=N, only the files that hold the first N records are fetched."


def is_on_hub(dataset: str) -> bool:
    """Say whether the value is a name, as opposed to a path, which need not exist."""
    name = dataset.partition("@")[0]
    return not (os.path.exists(dataset) or name.startswith(("/", ".", "~")) or name.count("/") > 1)


def is_saved(folder: Path) -> bool:
    """Say whether `save_to_disk` wrote the folder."""
    has_files = (folder / _SAVED_FILES).exists() and any(folder.glob("data-*.arrow"))
    return has_files or (folder / _SAVED_SPLITS).exists()


def pinned(data: DataConfig, earlier: str | None = None) -> DataConfig:
    """Name a hub's data set with its commit, which is that of a resumed run's `earlier` value
    unless the config gives a commit itself.

    Planning needs no data, so a failure is reported only when the data is prepared.
    """
    if not data.dataset or not is_on_hub(data.dataset):
        return data
    dataset = data.dataset
    name, _, revision = dataset.partition("@")
    if earlier and earlier.startswith(f"{name}@") and not hub_sets.COMMIT.fullmatch(revision):
        if revision:
            console.tell(
                f"data.dataset={dataset}: a resumed run keeps its commit, and reads {earlier}. "
                "To read another, give its full hash and checkpoint.new_data=true."
            )
        dataset = earlier
    with suppress(InputError):
        data = replace(data, dataset=f"{name}@{hub_sets.commit_of(dataset, refresh=True)}")
    return data


class _Listing(TypedDict):
    splits: dict[str, list[str]]  # the paths of each one's files
    options: dict[str, Any]  # as `cards.given_options` returns them


def is_on_disk(data: DataConfig) -> bool:
    """Say whether the training split can be opened without a request to the hub."""
    if not data.dataset or not is_on_hub(data.dataset):
        return True
    name, _, commit = data.dataset.partition("@")
    listing = cache.recalled(_listing_key(name, commit, data.subset))
    paths = listing["splits"].get(data.split or "train", []) if listing else []
    if data.max_records:
        paths = cache.recalled(_first_shards_key(name, commit, paths, data)) or []
    return bool(paths) and all(hub_sets.cached(name, commit, path) for path in paths)


def files_of(data: DataConfig, key: str, split: str | None) -> tuple[list[Path], ReaderOptions]:
    """Return the files of the split that the config's `key` names, and how they are read."""
    dataset = str(data.dataset)
    if not is_on_hub(dataset):
        folder = Path(dataset).expanduser()
        listing = _in_folder(folder, data.subset)
        paths = _chosen(dataset, listing["splits"], key, split)
        return [folder / path for path in paths], reader_options(dataset, listing["options"])
    name = dataset.partition("@")[0]
    commit = hub_sets.commit_of(dataset)
    listing = cache.remembered(
        _listing_key(name, commit, data.subset), partial(_listing, name, commit, data.subset)
    )
    paths = _chosen(name, listing["splits"], key, split)
    options = reader_options(name, listing["options"])
    if data.max_records:
        paths = cache.remembered(
            _first_shards_key(name, commit, paths, data),
            partial(_first_shards, name, commit, paths, data, options),
        )
    advice = _FETCH_LESS if len(paths) > 1 and not data.max_records else ""
    return hub_sets.downloaded(name, commit, paths, advice), options


def _first_shards(
    name: str, commit: str, paths: list[str], data: DataConfig, options: ReaderOptions
) -> list[str]:
    """Fetch one file after another, until they hold `data.max_records` records."""
    wanted = data.max_records or 0
    for count, path in enumerate(paths, 1):
        (file,) = hub_sets.downloaded(name, commit, [path])
        wanted -= count_records(file, data, wanted, options)
        if not wanted:
            return paths[:count]
    return paths


def _listing_key(name: str, commit: str, subset: str | None) -> str:
    return digest_of("listing", name, commit, subset)


def _first_shards_key(name: str, commit: str, paths: list[str], data: DataConfig) -> str:
    keys = (data.subset, data.max_records, data.format, data.field, data.fields, data.encoding)
    return digest_of("first shards", name, commit, paths, keys, READER_VERSION)


def _chosen(dataset: str, splits: dict[str, list[str]], key: str, split: str | None) -> list[str]:
    if (wanted := split or "train") not in splits:
        raise InputError(
            f"data.dataset={dataset} has no split {wanted!r}. Use {key}={either(splits)}."
        )
    if not splits[wanted]:
        raise InputError(f"The split {wanted!r} of data.dataset={dataset} is empty. Use another.")
    for file in map(Path, splits[wanted]):
        if suffix(file) != ".arrow" and KINDS.get(suffix(file), "tokens") == "tokens":
            raise InputError(
                f"data.dataset={dataset} holds {file.name}, which is not Parquet, Arrow, JSON, "
                "CSV or text. Load it with the datasets library, call save_to_disk, and give that "
                "folder."
            )
    return splits[wanted]


def _in_folder(folder: Path, subset: str | None) -> _Listing:
    if not folder.is_dir():
        raise InputError(
            f"data.dataset={folder} is not a folder. Give one that save_to_disk wrote, or a name "
            "on the hub such as openai/gsm8k. Files go in data.path."
        )
    if not is_saved(folder):
        return _listing(str(folder.absolute()), None, subset)
    if subset:
        raise InputError(
            f"data.subset={subset} does not apply to data.dataset={folder}, because save_to_disk "
            "writes a single subset. Leave it out."
        )
    # Every rank comes here, and `load_from_disk` would map all the data just to name its files.
    try:
        inner = {"train": ""}
        if (folder / _SAVED_SPLITS).exists():
            inner = {n: n for n in json.loads((folder / _SAVED_SPLITS).read_bytes())["splits"]}
        splits = {}
        for split, name in inner.items():
            state = json.loads((folder / name / _SAVED_FILES).read_bytes())
            splits[split] = [os.path.join(name, file["filename"]) for file in state["_data_files"]]
            if not name and state.get("_split"):  # a lone split also goes by the name it had
                splits[state["_split"]] = splits[split]
        return _Listing(splits=splits, options={})
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"data.dataset={folder} is not whole ({error}). Copy or save it again."
        ) from None


def _listing(source: str, commit: str | None, subset: str | None) -> _Listing:
    """Return the paths of each split's files within the repository or folder `source`."""
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # This would call a host beside the hub.
    datasets.disable_progress_bars()
    # With a cache of its own, the library cannot fall back on another commit that it once read.
    with hub_sets.requests_for(source), tempfile.TemporaryDirectory() as empty:
        load = partial(
            datasets.load_dataset_builder, source, subset, revision=commit, cache_dir=empty
        )
        try:
            builder = hub_sets.retried(source, commit, load) if commit else load()
        except (ValueError, RuntimeError, FileNotFoundError) as error:
            if commit and (error.__cause__ or hub_sets.is_gated(error)):
                raise
            raise _unreadable(source, commit, subset, error) from None
    root = f"hf://datasets/{source}@{commit}/" if commit else f"{Path(source).resolve()}/"
    splits = {}
    for split, files in builder.config.data_files.items():
        # Not every version of the library refuses this itself.
        if outside := [f for f in files if commit and (not f.startswith(root) or "/../" in f)]:
            raise InputError(
                f"data.dataset={source} takes {outside[0]} from outside its commit, so that it "
                "cannot be pinned. Download its files, and name them in data.path."
            )
        splits[str(split)] = [file.removeprefix(root) for file in files]
    return _Listing(splits=splits, options=given_options(builder.config))


def _unreadable(
    source: str, commit: str | None, subset: str | None, error: Exception
) -> InputError:
    import datasets

    shown = f"data.dataset={source}"
    if isinstance(error, RuntimeError) and "script" in str(error):
        return InputError(
            f"{shown} is made by a script, and Stagewise runs none. Use a copy that holds data "
            "files, or name such files in data.path."
        )
    with suppress(ValueError, FileNotFoundError):
        subsets = datasets.get_dataset_config_names(source, revision=commit)
        if subset not in subsets and (subset or len(subsets) > 1):
            cause = f"has no subset {subset!r}" if subset else "has several subsets"
            return InputError(f"{shown} {cause}. Use data.subset={either(subsets)}.")
    reason = str(error).strip().partition("\n")[0].rstrip(".")
    return InputError(f"{shown} cannot be read as a data set ({reason}). Name files in data.path.")
