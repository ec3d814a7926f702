"""Shows a run's progress as a bar on a terminal, and as about twenty plain lines elsewhere."""

import shutil
import time
from collections import deque
from statistics import median

from trainer import console
from trainer.config.length import sequences_left
from trainer.config.schema import Config
from trainer.console.wording import bar, duration, figure, loss
from trainer.runs.history import NEW_PLAN, Row, held_out_sets

_REDRAW_S = 0.1
_LINES = 20
_LONGEST_SILENCE_S = 60.0


class Progress:
    def __init__(self, config: Config, first_step: int, last_step: int, emulated: bool) -> None:
        self._config = config
        self._first_step = first_step
        self._last_step = last_step
        self._label = "  (emulated)" if emulated else ""
        self._live = console.can_redraw()
        self._every = max(1, (last_step - first_step + 1) // _LINES)
        self._recent: deque[Row] = deque(maxlen=20)
        self._drawn_at = self._printed_at = time.monotonic()

    def update(self, row: Row) -> None:
        if self._recent and any(self._recent[-1][name] != row[name] for name in NEW_PLAN):
            self._recent.clear()
        self._recent.append(row)
        step = row["step"]
        now = time.monotonic()
        at_an_end = step in (self._first_step, self._last_step)
        if self._live:
            if at_an_end or now - self._drawn_at >= _REDRAW_S:
                self._drawn_at = now
                self._draw(row)
        elif at_an_end or step % self._every == 0 or now - self._printed_at >= _LONGEST_SILENCE_S:
            self._printed_at = now
            console.say(self._text(row))

    def evaluated(self, step: int, losses: dict[str, float | None]) -> None:
        sets = [f"  {name} {loss(losses[f'eval/{name}/loss'])}" for name in held_out_sets(losses)]
        text = f"step {step}  eval loss {loss(losses['eval/loss'])}{''.join(sets)}"
        if "eval/accuracy" in losses:
            text += f"  accuracy {figure(losses['eval/accuracy'])}"
        console.say(text)

    def close(self) -> None:
        if self._live and self._recent:
            self._draw(self._recent[-1])
            print(file=console.terminal(), flush=True)

    def _text(self, row: Row) -> str:
        rate = median(recent["train/tokens_per_s"] for recent in self._recent)
        sequences = sequences_left(self._config.train, row["step"], self._last_step)
        each_s = median(r["train/step_s"] / r["train/global_batch_size"] for r in self._recent)
        left = duration(sequences * each_s)
        return (
            f"step {row['step']:>{len(str(self._last_step))}}/{self._last_step}  "
            f"loss {loss(row['train/loss'])}  {rate:,.0f} tokens/s  {left} left{self._label}"
        )

    def _draw(self, row: Row) -> None:
        _draw_bar(row["step"] / self._last_step, self._text(row))


class Countdown:
    """The progress of a pass over so many tokens, which comes before the steps."""

    def __init__(self, name: str, tokens: int) -> None:
        self._name = name
        self._tokens = tokens
        self._done = 0
        self._lines = 0
        self._began = self._printed_at = time.monotonic()

    def advance(self, tokens: int) -> None:
        self._done += tokens
        now = time.monotonic()
        share = self._done / self._tokens
        rate = self._done / (now - self._began)
        left = duration((self._tokens - self._done) / rate)
        text = f"{self._name}  {share:.0%}  {rate:,.0f} tokens/s  {left} left"
        lines = int(share * _LINES)
        if console.can_redraw() and share < 1:
            _draw_bar(share, text)
        elif lines > self._lines or now - self._printed_at >= _LONGEST_SILENCE_S:
            self._lines = lines
            self._printed_at = now
            console.say(text)


def _draw_bar(share: float, text: str) -> None:
    stream = console.terminal()
    columns = shutil.get_terminal_size().columns - 1
    width = max(0, min(30, columns - len(text) - 2))
    line = f"{bar(share, width, stream.encoding)}  {text}"
    print(f"\r{line[:columns]}\x1b[K", end="", file=stream, flush=True)
