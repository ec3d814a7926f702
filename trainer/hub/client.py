"""Files from the Hugging Face hub, through its cache. Every request for a model is made here.

A file counts as absent only if the hub answers 404, or if the user has gone offline on purpose
and the cache lacks it. Any other failure is an error.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trainer.errors import InputError

_COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True)
class Repository:
    key: str  # the config key that names it, for messages
    name: str
    revision: str | None

    def file(self, name: str, refresh: bool = False) -> Path | None:
        """The cached or downloaded file, or None if it is absent.

        The hub is asked only about files that the cache knows nothing of, because every rank
        comes here, perhaps without a network. `refresh` asks where a branch or tag points now.
        """
        import huggingface_hub as hub

        try:
            if not refresh or _COMMIT.fullmatch(self.revision or ""):
                known = hub.try_to_load_from_cache(self.name, name, revision=self.revision)
                if known is not None:
                    return Path(known) if isinstance(known, str) else None
                if (mark := self._absence_mark(name)) and mark.exists():
                    return None
            return Path(hub.hf_hub_download(self.name, name, revision=self.revision))
        except Exception as error:  # the HTTP client's failures share no base with the hub's
            self._raise_unless_absent(name, error)
        if not is_offline() and (mark := self._absence_mark(name)):
            with suppress(OSError):  # the cache may be read-only
                mark.parent.mkdir(parents=True, exist_ok=True)
                mark.touch()
        return None

    def _absence_mark(self, name: str) -> Path | None:
        """The file that records a 404, or None if nothing of this revision is cached.

        The hub's client records a 404 only if it carries headers that mirrors leave out.
        """
        from huggingface_hub import constants

        cache = Path(constants.HF_HUB_CACHE, f"models--{self.name.replace('/', '--')}")
        commit = self.revision or "main"
        with suppress(OSError):  # a commit has no such file
            commit = (cache / "refs" / commit).read_text()
        if not (cache / "snapshots" / commit).is_dir():
            return None
        return cache / "stagewise" / f"{commit}-absent" / name

    def names_in(self, folder: str, snapshot: Path) -> list[str]:
        """The files in a folder of the commit that `snapshot` caches, by their whole names."""
        import huggingface_hub as hub

        # The hub's client does not cache listings, so ours lie beside its snapshots.
        cached = snapshot.parents[1] / "stagewise" / f"{snapshot.name}-{folder}.json"
        with suppress(OSError, ValueError):
            return [str(name) for name in json.loads(cached.read_bytes())]
        try:
            entries = hub.list_repo_tree(self.name, folder, revision=snapshot.name)
            names = [entry.path for entry in entries]
        except Exception as error:
            self._raise_unless_absent(f"{folder}/", error)
            names = [f"{folder}/{path.name}" for path in (snapshot / folder).glob("*")]
            if is_offline():
                return names
        with suppress(OSError):  # the cache may be read-only
            cached.parent.mkdir(exist_ok=True)
            cached.write_text(json.dumps(names))
        return names

    def _raise_unless_absent(self, name: str, error: BaseException) -> None:
        from huggingface_hub import errors

        shown = f"{self.key}={self.name}"
        # The client reports every failure to reach the hub as a miss in its cache.
        if isinstance(error, errors.LocalEntryNotFoundError):
            if error.__cause__ is None:
                return
            error = error.__cause__
        if isinstance(error, errors.GatedRepoError):
            raise InputError(
                f"{shown} is gated. Accept its terms on the hub, then run `hf auth login` or set "
                "HF_TOKEN."
            ) from None
        if isinstance(error, errors.RevisionNotFoundError):
            raise InputError(
                f"model.revision={self.revision} is no branch, tag or commit of {shown}."
            ) from None
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            raise InputError(
                f"{shown} is neither on disk nor a model on the hub. Check the name; a private "
                "model also needs HF_TOKEN."
            ) from None
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        if status == 404 or isinstance(error, errors.OfflineModeIsEnabled):
            return
        reason = f"HTTP status {status}" if status else str(error).strip().partition("\n")[0]
        raise InputError(
            f"{shown} is not on disk, and {name} could not be fetched from the hub ({reason}). "
            "Try again when the hub can be reached, or set HF_HUB_OFFLINE=1 to use only the files "
            "that are cached."
        ) from None


def is_offline() -> bool:
    from huggingface_hub import constants

    return bool(constants.HF_HUB_OFFLINE)
