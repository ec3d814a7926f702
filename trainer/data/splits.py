"""Finds the files that hold a split of `data.dataset`, in a folder or on the hub.

The `datasets` library says which files those are. They are then read like any others, so that
only the splits in use are downloaded, nothing is converted, and the cells of a table stay text.
"""

import json
import os
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from trainer import console
from trainer.config.keys import either
from trainer.config.schema import DataConfig
from trainer.data import hub_sets, store
from trainer.data.stored import digest_of
from trainer.errors import InputError

_SAVED_SPLITS, _SAVED_FILES = "dataset_dict.json", "state.json"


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


def is_on_disk(data: DataConfig) -> bool:
    """Say whether the training split can be opened without a request to the hub."""
    if not data.dataset or not is_on_hub(data.dataset):
        return True
    name, _, commit = data.dataset.partition("@")
    splits = store.recalled(_listing_key(name, commit, data.subset)) or {}
    paths = splits.get(data.split or "train", [])
    return bool(paths) and all(hub_sets.cached(name, commit, path) for path in paths)


def files_of(data: DataConfig, key: str, split: str | None) -> list[Path]:
    """Return the files of the split that the config's `key` names."""
    dataset, subset = str(data.dataset), data.subset
    if not is_on_hub(dataset):
        folder = Path(dataset).expanduser()
        return [folder / path for path in _chosen(dataset, _in_folder(folder, subset), key, split)]
    name, commit = dataset.partition("@")[0], hub_sets.commit_of(dataset)
    splits = store.remembered(
        _listing_key(name, commit, subset), lambda: _listing(name, commit, subset)
    )
    return hub_sets.downloaded(name, commit, _chosen(name, splits, key, split))


def _listing_key(name: str, commit: str, subset: str | None) -> str:
    return digest_of("splits", name, commit, subset)


def _chosen(dataset: str, splits: dict[str, list[str]], key: str, split: str | None) -> list[str]:
    if (wanted := split or "train") not in splits:
        raise InputError(
            f"data.dataset={dataset} has no split {wanted!r}. Use {key}={either(splits)}."
        )
    if not splits[wanted]:
        raise InputError(f"The split {wanted!r} of data.dataset={dataset} is empty. Use another.")
    return splits[wanted]


def _in_folder(folder: Path, subset: str | None) -> dict[str, list[str]]:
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
        return splits
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"data.dataset={folder} is not whole ({error}). Copy or save it again."
        ) from None


def _listing(source: str, commit: str | None, subset: str | None) -> dict[str, list[str]]:
    """Return the paths of each split's files within the repository or folder `source`."""
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # This would call a host beside the hub.
    datasets.disable_progress_bars()
    # With a cache of its own, the library cannot fall back on another commit that it once read.
    with hub_sets.requests_for(source), tempfile.TemporaryDirectory() as empty:
        try:
            builder = datasets.load_dataset_builder(
                source, subset, revision=commit, cache_dir=empty
            )
        except (ValueError, RuntimeError, FileNotFoundError) as error:
            if error.__cause__ and commit:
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
    return splits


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
