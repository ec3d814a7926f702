"""Which checkpoints a run keeps, and the deletion of the others."""

import shutil
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from trainer.checkpoint import folder
from trainer.checkpoint.changes import last_start, stored_config
from trainer.checkpoint.holding import excluding_readers
from trainer.checkpoint.manifest import open_checkpoint
from trainer.checkpoint.resume import find_origin
from trainer.config.rules import holds_out
from trainer.config.schema import CheckpointConfig, Config
from trainer.errors import InputError, StagewiseError

_KEEP = 2  # for a new run
_MILESTONE = "milestone"  # an empty file in one that became a milestone after it was saved
_REOPENED = 2  # so many of the newest are checked again before each deletion


def with_retention(config: Config) -> Config:
    """Settle `checkpoint.keep`, `keep_every` and `keep_best`.

    A key that is left out keeps the value that the resumed run had, so it never deletes anything.
    """
    rule = config.checkpoint
    earlier = [each.checkpoint for each in resumed_configs(config)]
    if rule.keep is None:
        rule = replace(rule, keep=max((each.keep or _KEEP for each in earlier), default=_KEEP))
    if rule.keep_every is None:
        rule = replace(rule, keep_every=next((e.keep_every for e in earlier if e.keep_every), 0))
    if rule.keep_best is None:
        can_choose = rule.enabled and holds_out(config.data)
        rule = replace(rule, keep_best=can_choose and any(each.keep_best for each in earlier))
    return replace(config, checkpoint=rule)


def resumed_configs(config: Config) -> list[Config]:
    """That of the last start and that of the checkpoint, which may be of the start before."""
    configs = []
    with suppress(InputError):  # the check of the resume reports it
        if (origin := find_origin(config)) and not origin.weights_only:
            if origin.own and (last := last_start(config)):
                configs.append(last)
            configs.append(stored_config(folder.first_sound(origin.folders)[0].manifest.config))
    return configs


class Pruner:
    """Remembers what the manifests said, so a save opens few of them however many are kept."""

    def __init__(self, rule: CheckpointConfig) -> None:
        self._keep = rule.keep or _KEEP
        self._keep_every = rule.keep_every or 0
        self._intervals: dict[str, int] = {}  # the keep_every under which each was saved
        self._milestones: set[str] = set()

    def prune(self, root: Path, sound_step: int, ranked: list[Path]) -> None:
        """Delete all but the last `keep`, the milestones, the best, and the last sound one.

        `ranked` lists the evaluated checkpoints, with the best first. A checkpoint that does not
        open is left, and is not counted. One that is being read is left until the next time.
        """
        found = folder.steps(root)
        for relied_on in (*found[:_REOPENED], *ranked[:1]):
            self._intervals.pop(relied_on.name, None)
        opened = [path for path in found if path.name in self._intervals or self._opens(path)]
        self._find_milestones(opened)
        needed = self._milestones | _needed(opened, sound_step, ranked)
        for path in opened[self._keep :]:
            if path.name not in needed and self._opens(path):
                with suppress(BlockingIOError):
                    _let_go(path)
                del self._intervals[path.name]

    def _opens(self, path: Path) -> bool:
        try:
            rule = open_checkpoint(path).manifest.config["checkpoint"]
        except StagewiseError:
            return False
        self._intervals[path.name] = rule["keep_every"] or 0
        return True

    def _find_milestones(self, opened: list[Path]) -> None:
        """A checkpoint is a milestone under its own interval, or under that of any later start."""
        intervals = {self._keep_every}
        for path in opened:
            own = self._intervals[path.name]
            intervals.add(own)
            if path.name in self._milestones:
                continue
            if _is_multiple(path, [own]) or (path / _MILESTONE).exists():
                self._milestones.add(path.name)
            elif _is_multiple(path, intervals):
                self._milestones.add(path.name)
                (path / _MILESTONE).touch()  # the manifests that make it one may be deleted


def _is_multiple(path: Path, intervals: Collection[int]) -> bool:
    return any(every and folder.step_of(path) % every == 0 for every in intervals)


def _needed(opened: list[Path], sound_step: int, ranked: list[Path]) -> set[str]:
    """The names of the newest sound checkpoint, and of the best."""
    # Where no checkpoint is known to be sound, the oldest is the likeliest to be.
    sound = [path.name for path in opened if folder.step_of(path) <= sound_step]
    sound = sound or [path.name for path in opened[-1:]]
    whole = {path.name for path in opened}
    best = [path.name for path in ranked if path.name in whole]
    # The best may yet turn out to have diverged, so the best of the sound ones stays until then.
    trusted = set(sound)
    best_sound = [name for name in best if name in trusted]
    return {*sound[:1], *best[:1], *best_sound[:1]}


def _let_go(path: Path) -> None:
    """Delete a checkpoint, or set it aside if it was the best on earlier held-out data."""
    with excluding_readers(path):
        if (path / folder.EARLIER_BEST).exists():
            folder.set_aside(path, folder.EARLIER_BEST)
            return
        leftover = path.rename(folder.scratch(path.parent, path.name))
    shutil.rmtree(leftover)
