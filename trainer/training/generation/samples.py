"""Answers prompts, and gives the samples that are shown and stored."""

from collections.abc import Sequence

from trainer.config.schema import Config
from trainer.engine.engine import Engine
from trainer.models.units import ModelSpec
from trainer.runs.files import Json
from trainer.training.generation.decoder import Decoder, Request
from trainer.training.generation.prompts import Codec, Prompt


def answer(
    config: Config,
    model: ModelSpec,
    engine: Engine,
    codec: Codec,
    prompts: Sequence[Prompt],
    max_tokens: int | None = None,
    temperature: float = 0.0,
) -> list[Json]:
    requests = [
        Request(prompt.tokens, codec.room_after(prompt, max_tokens or prompt.max_tokens))
        for prompt in prompts
    ]
    answers = Decoder(config, model, engine, requests, codec.stops, temperature).answers()
    return list(map(codec.sample, prompts, answers))
