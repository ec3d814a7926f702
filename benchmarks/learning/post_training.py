"""Post-trains real weights with each loss, and examines the exports with `transformers` alone.

python -m benchmarks.learning.post_training [dpo] [reward] [distill] [grpo] [overrides]

The pairs and prompts are the model-written ones of examples/brevity. Each part exits 1 if the
model has not improved on held-out data.
"""

import argparse
import json
import re
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers

from benchmarks.learning.finetune import BASE, ROOT
from benchmarks.runs import stagewise
from trainer.data.records.examples import sample

PAIRS = ROOT / "examples/brevity"
_LORA = "mesh.pp=2 lora.rank=16 optim.lr_decay=constant"
_ON_PAIRS = f"{_LORA} train.global_batch_size=4 train.eval_at_start=true"
RECIPES = {
    "dpo": f"loss=dpo {_ON_PAIRS} optim.lr=5e-4 train.steps=12",
    "reward": f"loss=reward {_ON_PAIRS} optim.lr=5e-4 train.steps=8",
    "distill": "model.layers=2 model.hidden=64 model.heads=2 model.tie_embeddings=true "
    "data.seq_len=128 train.global_batch_size=4 train.steps=80 optim.lr=1e-2 "
    "mesh.pp=1 mesh.dp=2",
    "grpo": f"loss=grpo {_LORA} optim.lr=1e-3 train.global_batch_size=2",
}
_LONGEST_ANSWER = 48  # tokens, of a greedy one
_LONGEST_ROLLOUT = 16  # tokens
_FORBIDDEN = re.compile(r"\bthe\b", re.IGNORECASE)
_GROUP = 6
_PROMPTS_PER_STEP = 2
_STEPS_PER_ROUND = 2
_WINDOW = 128  # tokens of held-out text that a student and its teacher see at once


@dataclass(frozen=True)
class Bench:
    folder: Path
    base: str
    overrides: list[str]
    rounds: int  # of grpo
    characters: int  # of the students' text

    def train(self, name: str, recipe: str, *more: str) -> Path:
        """Train in the folder `name`, or go on there. Return a new, merged export."""
        run = self.folder / name
        usual = [f"run.dir={run}", "partition=analytic", "wandb.mode=disabled"]
        stagewise([*usual, *recipe.split(), *more, *self.overrides], sys.stderr)
        out = Path(tempfile.mkdtemp(dir=self.folder))
        stagewise(["export", "--merge", str(run), str(out)], sys.stderr)
        return out

    def train_on_pairs(self, name: str, recipe: str) -> tuple[Path, dict[str, Any]]:
        """Also return the run's own evaluations, before and after."""
        files = f"data.path={PAIRS / 'train.jsonl'}", f"data.eval_path={PAIRS / 'held_out.jsonl'}"
        out = self.train(name, recipe, f"model.pretrained={self.base}", *files)
        first, *_, last = _records(self.folder / name / "metrics.jsonl")
        found = {"eval/start_loss": first, "eval/loss": last, "eval/accuracy": last}
        return out, {metric: round(row[metric], 4) for metric, row in found.items()}


def _records(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def _turn(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def _language_model(source: str | Path) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)


class Answer(NamedTuple):
    question: int
    prompt: list[int]
    tokens: list[int]  # with the stop token, if it has ended
    logprobs: list[float]
    text: str

    @property
    def reward(self) -> float:
        return float(not _FORBIDDEN.search(self.text))

    def as_rollout(self) -> dict[str, Any]:
        """As token ids, since a template would end an answer that was cut off."""
        return {
            "input_ids": self.prompt + self.tokens,
            "completion_mask": [0] * len(self.prompt) + [1] * len(self.tokens),
            "logprobs": self.logprobs,
            "reward": self.reward,
            "group": self.question,
        }


class Sampler:
    """Stands in for a server."""

    def __init__(self, source: str | Path) -> None:
        self.model = _language_model(source)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(source, padding_side="left")

    def answer(self, questions: list[str], longest: int, samples: int = 0) -> list[Answer]:
        """Return so many samples for each question, or else its greedy answer."""
        chats = [[_turn("user", question)] for question in questions]
        prompts = self.tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        sampling = {"top_k": 0, "top_p": 1.0, "temperature": 1.0, "num_return_sequences": samples}
        written = self.model.generate(
            **prompts,
            **(sampling if samples else {}),
            do_sample=bool(samples),
            max_new_tokens=longest,
            output_scores=True,
            return_dict_in_generate=True,
        )
        logprobs = self.model.compute_transition_scores(
            written.sequences, written.scores, normalize_logits=True
        )
        stop = self.tokenizer.eos_token_id
        answers = []
        for row, ids in enumerate(written.sequences[:, prompts.input_ids.shape[1] :].tolist()):
            number = row // max(1, samples)
            length = ids.index(stop) + 1 if stop in ids else len(ids)
            prompt = prompts.input_ids[number, prompts.attention_mask[number].bool()].tolist()
            own = ids[:length]
            text = self.tokenizer.decode(own)
            answers.append(Answer(number, prompt, own, logprobs[row, :length].tolist(), text))
        return answers

    def stop_probability(self, pair: dict[str, str]) -> float:
        """Where the pair's answers part, the probability of ending as the chosen one does."""
        chat = [_turn("user", pair["prompt"]), _turn("assistant", pair["chosen"])]
        inputs = self.tokenizer.apply_chat_template(
            chat, continue_final_message=True, return_tensors="pt"
        )
        probabilities = self.model(**inputs).logits[0, -1].softmax(0)
        return float(probabilities[self.tokenizer.eos_token_id])

    def style(self, pairs: list[dict[str, str]]) -> dict[str, Any]:
        """How far the model has the chosen style, which is one sentence and no more."""
        stops = [self.stop_probability(pair) for pair in pairs]
        answers = self.answer([pair["prompt"] for pair in pairs], _LONGEST_ANSWER)
        texts = [answer.text for answer in answers]
        one_sentence = re.compile(rf"[^.!?]+\.{re.escape(self.tokenizer.eos_token)}")
        return {
            "stop_probability": round(fmean(stops), 3),
            "would_rather_stop": sum(stop > 0.5 for stop in stops),
            "answers_in_one_sentence": sum(bool(one_sentence.fullmatch(text)) for text in texts),
            "some_answers": texts[::4],
        }


def _questions(file: str) -> list[str]:
    return [record["prompt"] for record in _records(PAIRS / file)]


def dpo(bench: Bench) -> dict[str, Any]:
    """Each run must rank the held-out pairs, and write in the chosen style.

    The run without the chosen answer's cross-entropy misses the second, as the manual says.
    """
    pairs = _records(PAIRS / "held_out.jsonl")
    before = Sampler(bench.base).style(pairs)
    after = {}
    for key in ("loss.sft_weight=0", "loss.sft_weight=1"):
        out, evaluations = bench.train_on_pairs(f"dpo-{len(after)}", f"{RECIPES['dpo']} {key}")
        after[key] = evaluations | Sampler(out).style(pairs)
    ranks = all(found["eval/accuracy"] > 0.5 for found in after.values())
    writes = min(found["answers_in_one_sentence"] for found in after.values()) > len(pairs) / 2
    return {"improved": ranks and writes, "before": before, **after}


def reward(bench: Bench) -> dict[str, Any]:
    """The exported classifier scores the held-out chats, in one padded batch."""
    out, evaluations = bench.train_on_pairs("reward", RECIPES["reward"])
    model = transformers.AutoModelForSequenceClassification.from_pretrained(out, dtype="float32")
    chats = [
        [_turn("user", record["prompt"]), _turn("assistant", record[side])]
        for record in _records(PAIRS / "held_out.jsonl")
        for side in ("chosen", "rejected")
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    inputs = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")
    chosen, rejected = model(**inputs).logits.view(-1, 2).unbind(1)
    loss = -F.logsigmoid(chosen - rejected).mean().item()
    return {
        "improved": loss < evaluations["eval/start_loss"],
        **evaluations,
        "export_loss": round(loss, 4),
        "export_ranks": f"{int((chosen > rejected).sum())} of {len(chosen)}",
    }


def distill(bench: Bench) -> dict[str, Any]:
    """Two students start alike and read the same batches of Python's language reference."""
    text = "\n".join(sample().values())
    (bench.folder / "text.txt").write_text(text[: bench.characters], "utf-8")
    held_out = text[-bench.characters // 10 :]
    teacher = _language_model(bench.base)
    shared = f"data.path={bench.folder / 'text.txt'}", f"data.tokenizer={bench.base}"
    shared += (f"model.vocab={teacher.config.vocab_size}",)
    losses = {"cross_entropy": [], "distill": ["loss=distill", f"loss.teacher={bench.base}"]}
    students = {
        name: _language_model(bench.train(name, RECIPES["distill"], *shared, *loss))
        for name, loss in losses.items()
    }
    tokenizer = transformers.AutoTokenizer.from_pretrained(bench.base)
    tokens = tokenizer(held_out, return_tensors="pt").input_ids
    divergences = dict.fromkeys(students, 0.0)
    for window in tokens.split(_WINDOW, 1):
        wanted = teacher(window).logits.log_softmax(-1)
        for name, student in students.items():
            found = student(window).logits.log_softmax(-1)
            total = F.kl_div(found, wanted, reduction="sum", log_target=True).item()
            divergences[name] += total / tokens.numel()
    return {
        "improved": divergences["distill"] < divergences["cross_entropy"],
        "held_out_kl_from_teacher": {name: round(kl, 4) for name, kl in divergences.items()},
    }


def grpo(bench: Bench) -> dict[str, Any]:
    """A sample earns 1 if it does without the word "the"."""

    def held_out(sampler: Sampler) -> dict[str, Any]:
        """The lengths and the texts show whether the reward was earned by saying nothing."""
        answers = sampler.answer(_questions("held_out.jsonl"), _LONGEST_ROLLOUT, samples=4)
        return {
            "reward": round(fmean(each.reward for each in answers), 3),
            "mean_tokens": round(fmean(len(each.tokens) for each in answers), 1),
            "some_answers": [each.text for each in answers[::16]],
        }

    torch.manual_seed(0)
    sampler = Sampler(bench.base)
    before = held_out(sampler)
    questions = _questions("train.jsonl")
    count = _PROMPTS_PER_STEP * _STEPS_PER_ROUND
    rewards = []
    for number in range(bench.rounds):
        own = [questions[n % len(questions)] for n in range(number * count, (number + 1) * count)]
        rollouts = sampler.answer(own, _LONGEST_ROLLOUT, samples=_GROUP)
        rewards.append(round(fmean(each.reward for each in rollouts), 3))
        path = bench.folder / f"round-{number}.jsonl"
        path.write_text("".join(json.dumps(each.as_rollout()) + "\n" for each in rollouts))
        keys = [f"model.pretrained={bench.base}", f"data.path={path}", "checkpoint.new_data=true"]
        keys.append(f"train.steps={(number + 1) * _STEPS_PER_ROUND}")
        sampler = Sampler(bench.train("grpo", RECIPES["grpo"], *keys))
    after = held_out(sampler)
    return {
        "improved": after["reward"] > before["reward"],
        "reward_by_round": rewards,
        "before": before,
        "after": after,
    }


PARTS = {"dpo": dpo, "reward": reward, "distill": distill, "grpo": grpo}


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("words", nargs="*", help=f"any of {', '.join(PARTS)}, and overrides as for stagewise")
    add("--model", default=BASE, help="a chat model's hub name or folder")
    add("--rounds", type=int, default=4, help="of grpo (default: 4)")
    add("--characters", type=int, default=40_000, help="of the students' text (default: 40,000)")
    options = parser.parse_intermixed_args()
    overrides = [word for word in options.words if "=" in word]
    names = [word for word in options.words if "=" not in word] or list(PARTS)
    if unknown := set(names) - PARTS.keys():
        parser.error(f"{min(unknown)} is not among {', '.join(PARTS)}")
    status = 0
    for name in names:
        began = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            sizes = options.rounds, options.characters
            result = PARTS[name](Bench(Path(folder), options.model, overrides, *sizes))
        result["seconds"] = round(time.monotonic() - began)
        print(json.dumps({name: result}, indent=2), flush=True)
        status |= not result["improved"]
    return status


if __name__ == "__main__":
    sys.exit(main())
