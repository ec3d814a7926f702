"""`stagewise generate` answers as `transformers` does on the export, on any mesh."""

from collections import Counter
from unittest.mock import patch

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from tests.generation.conftest import words
from tests.training.runs import train_on_rank
from trainer.backends.backend import backend_of
from trainer.cli import main
from trainer.config.compose import compose
from trainer.data.tree.decoding import Fed, turn_tree
from trainer.engine.engine import Engine
from trainer.nn.attention import decoding
from trainer.nn.batch import tree_batch
from trainer.nn.sampling import Sampler
from trainer.nn.unit import lone_context
from trainer.training.generation import decoder
from trainer.training.generation.decoder import Decoder, Request
from trainer.training.preflight import preflight, ready
from trainer.training.session import shared_plan

PROMPTS = [words(count, count) for count in (1, 2, 7, 12, 13, 29, 40)]
LORA = "lora.rank=4 optim.lr=0.01"
SLICED = "train.micro_batch_size=auto schedule.microbatches=auto train.micro_batch_tokens=16"


def train(pool, overrides):
    job = "run.dir=run train.steps=2 wandb.mode=disabled mesh.pp=1 train.global_batch_size=2"
    config = ready(compose(f"{job} partition=analytic {overrides}".split()))
    assert pool(1).run(train_on_rank, config, None)[0].result == 0


def answers_of_the_library(prompts, most, has_lora):
    assert main(["export", *["--merge"] * has_lora, "run", "out"]) == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    model = transformers.AutoModelForCausalLM.from_pretrained("out")
    answers = []
    for prompt in prompts:
        turn = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(
            turn, add_generation_prompt=True, return_tensors="pt"
        )
        tokens = model.generate(**inputs, max_new_tokens=most, do_sample=False)
        answers.append(tokens[0, inputs["input_ids"].shape[1] :].tolist())
    return answers, model.generation_config.eos_token_id, tokenizer


@pytest.fixture(autouse=True)
def _in_tmp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_same_answers(generate, mesh, most=20, has_lora=False):
    result = generate(f"run --max-tokens {most} {mesh}", PROMPTS)
    wanted, stops, tokenizer = answers_of_the_library(PROMPTS, most, has_lora)
    assert len({token for each in wanted for token in each}) > 10  # they are no mere repetition
    for sample, prompt, tokens in zip(result["samples"], PROMPTS, wanted, strict=True):
        has_stopped = tokens[-1] in stops
        assert sample["tokens"] == tokens[: len(tokens) - has_stopped]
        assert sample["finish_reason"] == ("stop" if has_stopped else "length")
        assert sample["text"] == tokenizer.decode(sample["tokens"])
        assert sample["prompt"] == prompt
    return result


@pytest.mark.parametrize(
    ("kind", "training", "mesh"),
    [
        ("llama", "", "mesh.pp=2 mesh.tp=2"),
        ("llama", LORA, "mesh.pp=2 mesh.tp=2 mesh.sequence_parallel=false schedule=zb_v"),
        ("mistral", "", f"mesh.pp=2 mesh.tp=2 {SLICED}"),
        ("mistral", LORA, "mesh.pp=2 mesh.tp=2 schedule=interleaved schedule.chunks=2"),
        ("qwen3_moe", "", "mesh.pp=2 mesh.tp=2 mesh.ep=2"),
        ("qwen3_moe", LORA, "mesh.pp=2 mesh.tp=2"),
        ("qwen3_5_text", "", f"mesh.pp=2 {SLICED}"),
        ("qwen3_5_text", LORA, "mesh.pp=2"),
        ("gpt_oss", "", "mesh.pp=2 mesh.dp=2 mesh.ep=2"),
        ("mistral", "", "mesh.pp=1 mesh.dp=2 mesh.cp=2"),
    ],
)
def test_greedy_answers_are_those_of_transformers(
    pool, models, chats, generate, kind, training, mesh
):
    train(pool, f"model.pretrained={models / kind} {chats} {training}")
    assert "notices" not in assert_same_answers(generate, mesh, has_lora=bool(training))


def test_a_model_that_cannot_lend_computes_its_prefix_again(pool, chats, generate):
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 32, "n_layer": 2, "n_head": 4}
    settings = transformers.BloomConfig(**sizes, initializer_range=0.5, tie_word_embeddings=False)
    transformers.BloomForCausalLM(settings).save_pretrained("bloom")
    train(pool, f"model.pretrained=bloom {chats}")
    result = assert_same_answers(generate, "mesh.pp=2", most=8)
    assert "computes its prefix again" in result["notices"][0]


def built(world, overrides):
    job = "partition=analytic data.seq_len=64 train.global_batch_size=4"
    config, model = preflight(compose(f"{job} {overrides}".split()), world.size)
    layout = shared_plan(config, model, world).layout

    def weights(fresh):
        return backend_of(model).first_weights(config.model, fresh)

    return config, model, Engine(config, model, layout, world, weights, trains=False)


REQUESTS = [Request(list(range(n, 3 * n + 1)), 25 - 2 * n) for n in range(9)]


def _together_and_alone(world, overrides):
    job = built(world, overrides)
    alone = [Decoder(*job, [request], [7]).answers()[0] for request in REQUESTS[::2]]
    with patch.object(decoder, "_MOST_ROWS", 2), patch.object(decoding, "_GROWTH", 0):
        return Decoder(*job, REQUESTS, [7]).answers()[::2], alone


@pytest.mark.parametrize("kind", ["mistral", "qwen3_5_text"])
def test_a_prompt_takes_over_a_row_and_reads_nothing_of_the_one_before(pool, models, kind):
    job = f"model.pretrained={models / kind} mesh.pp=1"
    together, alone = pool(1).run(_together_and_alone, job)[0]
    assert together == alone


def _sampled(world, overrides):
    return Decoder(*built(world, overrides), [*REQUESTS[:4], REQUESTS[0]], [], 1.0).answers()


def test_samples_follow_the_seed_and_not_the_mesh(pool, models):
    job = f"model.pretrained={models / 'llama'}"
    alone = pool(1).run(_sampled, f"{job} mesh.pp=1")[0]
    for mesh in "mesh.pp=2 mesh.tp=2", "mesh.pp=1 mesh.dp=2 mesh.cp=2":
        assert pool(4).run(_sampled, f"{job} {mesh}") == [alone] * 4
    assert alone[0] != alone[-1]  # the same prompt, asked twice
    assert pool(1).run(_sampled, f"{job} mesh.pp=1 train.seed=1")[0] != alone


def test_a_sample_is_a_draw_from_the_softmax():
    logits = torch.tensor([0.0, 1.0, 2.0, -1.0])
    context = lone_context(torch.float32, 1)
    tree = turn_tree([Fed(n % 50, n // 50, [0]) for n in range(4000)], 1, True)
    sampler = Sampler(2.0, 0, 4, context.tp)
    x = logits.expand(4000, -1)
    picked = sampler.add(tree_batch(tree, context.device), x, 1, lambda rows: [(0, rows)])
    assert picked.bincount() / 4000 == pytest.approx((logits / 2).softmax(0), abs=0.025)


class _Written(TorchDispatchMode):
    """Counts the operations, and the values of the tensors that they make."""

    def __init__(self):
        super().__init__()
        self.totals = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        is_new = isinstance(result, torch.Tensor) and not func._schema.returns[0].alias_info
        self.totals.update(calls=1, values=result.numel() if is_new else 0)
        return result


def _cost_of_turns(world, overrides):
    job = built(world, overrides)
    forwards = Engine.forwards
    costs = []

    def counted(*args):
        if len(costs) not in (3, 60):
            costs.append(None)
            return forwards(*args)
        with _Written() as written:
            costs.append(written.totals)
            return forwards(*args)

    with patch.object(Engine, "forwards", counted):
        Decoder(*job, [Request([1, 2, 3], 61)] * 2, []).answers()
    return costs[3], costs[60]


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text"])
def test_a_late_token_costs_what_an_early_one_does(pool, models, kind):
    early, late = pool(1).run(_cost_of_turns, f"model.pretrained={models / kind} mesh.pp=1")[0]
    assert late["calls"] == early["calls"]
    assert late["values"] - early["values"] < 57 * 2 * 16  # a copy of one layer's further keys


def _busy_ticks(world, overrides):
    with patch.object(Engine, "forwards", autospec=True, side_effect=Engine.forwards) as forwards:
        Decoder(*built(world, overrides), [Request([1, 2, 3], 10)] * 4, []).answers()
    return [any(hasattr(o, "chunk") for o in call.args[1]) for call in forwards.call_args_list]


def test_several_prompts_keep_every_stage_busy(pool, models):
    job = f"model.pretrained={models / 'llama'} mesh.pp=4 schedule=1f1b"
    for stage, ticks in enumerate(pool(4).run(_busy_ticks, job)):
        assert ticks == [False] * stage + [True] * 40 + [False] * (3 - stage)
