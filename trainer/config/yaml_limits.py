"""Refuses a preset that its YAML aliases would expand to more than any config holds."""

import math
from pathlib import Path

import yaml
from hydra._internal.core_plugins import file_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra.plugins.config_source import ConfigResult

from trainer.config.keys import MAX_VALUES
from trainer.errors import InputError

_CHARS_PER_VALUE = 100  # a long text counts as several values, since an alias may repeat it


class FileConfigSource(file_config_source.FileConfigSource):
    """Hydra's reader of files. Its registry accepts a replacement only under the same name."""

    def load_config(self, config_path: str) -> ConfigResult:
        file = Path(self.path, self._normalize_file_name(config_path))
        if file.is_file():
            _check_expanded_size(file)
        return super().load_config(config_path)


def install() -> None:
    """Check every file that Hydra reads from now on, however it came onto the search path."""
    SourcesRegistry.instance().types[FileConfigSource.scheme()] = FileConfigSource


def _check_expanded_size(file: Path) -> None:
    """Count the values from the parser's events, so that no alias is expanded."""
    count = 0.0
    sizes: dict[str | None, float] = {}  # of the values that each anchor stands for
    opened: list[tuple[str | None, float]] = []
    with file.open("rb") as stream:
        for event in yaml.parse(stream, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
            if isinstance(event, yaml.AliasEvent):
                count += sizes.get(event.anchor, 0)
            elif isinstance(event, yaml.ScalarEvent):
                sizes[event.anchor] = 1 + len(event.value) // _CHARS_PER_VALUE
                count += sizes[event.anchor]
            elif isinstance(event, yaml.CollectionStartEvent):
                sizes[event.anchor] = math.inf  # an alias inside it would never end
                opened.append((event.anchor, count))
                count += 1
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, before = opened.pop()
                sizes[anchor] = count - before
            if count > 2 * MAX_VALUES:  # each value may have a key
                raise InputError(
                    f"{file} holds more than {MAX_VALUES:,} values, which is the limit, where "
                    "each alias (*name) counts as all that it repeats. Use fewer aliases, or name "
                    "a file, folder or glob in place of its contents."
                )
