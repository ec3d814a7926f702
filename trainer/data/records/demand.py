"""What a run's loss asks of its records."""

from typing import Literal, NamedTuple

from trainer.config.schema import Config
from trainer.losses.loss import ADVANTAGE, SAMPLER_LOGPROBS
from trainer.losses.registry import loss_of

REWARD = "reward"  # the column beside a rollout's advantage, if its record has one


class Demand(NamedTuple):
    """Losses with the same demand read the same tokens and columns from the same files."""

    example: Literal["documents", "pair", "group", "any"] = "documents"
    is_scored: bool = False  # whether a score head reads each document, at its last token
    columns: tuple[str, ...] = ()  # the records' own fields

    @property
    def needs_answers(self) -> bool:
        """Whether an example must be several answers to one prompt."""
        return self.example in ("pair", "group")

    @property
    def needs_records(self) -> bool:
        """Whether plain text and token files lack what the loss reads."""
        return self.needs_answers or bool(self.columns)

    def refusal(self, found: str) -> str:
        return (
            f"{found}, but this loss trains on {self}. Name a file of such records in data.path, "
            "or use loss=cross_entropy."
        )

    @property
    def stored_columns(self) -> tuple[str, ...]:
        of_rollouts = (ADVANTAGE, REWARD, SAMPLER_LOGPROBS)
        return tuple(dict.fromkeys(self.columns + of_rollouts * (self.example in ("group", "any"))))

    def __str__(self) -> str:
        words = {
            "documents": "texts or chats",
            "pair": "pairs to score" if self.is_scored else "pairs",
            "group": "groups of rollouts",
            "any": "records of any kind",
        }[self.example]
        return f"{words} with the columns {', '.join(self.columns)}" if self.columns else words


def demand_of(config: Config) -> Demand:
    loss = loss_of(config.loss)
    takes_any = loss.example == "documents" and loss.needs_whole_examples
    return Demand("any" if takes_any else loss.example, loss.head == "score", loss.record_columns)


def needs_examples(config: Config) -> bool:
    """Whether the loss reads even plain text as examples."""
    return not loss_of(config.loss).takes_rows
