"""Small models and data, and what the pool's ranks do with a reference or a teacher."""

import json
import random
from pathlib import Path

import numpy as np
import torch
import transformers

from tests.training.runs import Outcome, train_on_rank
from trainer.config.cache import cache_dir
from trainer.config.compose import compose
from trainer.errors import InputError
from trainer.training.preflight import ready

SIZES = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 128}
TINY = "model.layers=2 model.hidden=32"
COMMON = "partition=analytic wandb.mode=disabled data.seq_len=48 train.global_batch_size=4"
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }};{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def references_folder():
    return cache_dir() / "data" / "references"


def save_model(folder, kind, seed=0, **changes):
    torch.manual_seed(seed)
    settings = transformers.CONFIG_MAPPING[kind](**SIZES | {"initializer_range": 0.2} | changes)
    transformers.AutoModelForCausalLM.from_config(settings).save_pretrained(folder)
    return folder


def words(rng, most):
    return "".join(rng.choices("abcdefgh", k=rng.randint(2, most)))


def write(name, records):
    Path(name).write_text("\n".join(map(json.dumps, records)))
    return name


def pairs(name="pairs.jsonl", count=24):
    """Each answer starts as its rival does, so that the two share trained tokens."""
    rng = random.Random(name)
    prompts = (f"Harbour {words(rng, 12)}:" for _ in range(count))
    answers = (
        {"chosen": f"Aye, {words(rng, 9)}", "rejected": f"Aye {words(rng, 9)}"}
        for _ in range(count)
    )
    return write(name, ({"prompt": p, **a} for p, a in zip(prompts, answers, strict=True)))


def chats(name="chats.jsonl", count=24):
    """Some start with the same turn, and have two runs of trained tokens."""
    rng = random.Random(name)
    Path("chat.jinja").write_text(TEMPLATE)

    def chat():
        texts = ["Hi", "Ho"] * rng.randint(0, 1) + [words(rng, 4), words(rng, 6)]
        roles = ["user", "assistant"] * 2
        return {"messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]}

    write(name, (chat() for _ in range(count)))
    return f"data.path={name} data.chat_template=chat.jinja data.max_len=96"


def text(name="text.jsonl"):
    rng = random.Random(name)
    return f"data.path={write(name, ({'text': words(rng, 70)} for _ in range(30)))}"


def tokens(name="tokens.npy"):
    np.save(name, np.random.default_rng(0).integers(256, size=900).astype(np.uint16))
    return f"data.path={name} data.eos_id=3"


def settled(overrides):
    return ready(compose(f"{COMMON} run.dir=run mesh.pp=1 {overrides}".split()))


def trained(world, config, mishap, *args):
    try:
        return train_on_rank(world, config, mishap, *args)
    except InputError as error:
        return Outcome(str(error), "")


def verified(world, config):
    from trainer.training.describe import describe
    from trainer.training.session import shared_plan
    from trainer.verify.run import compare

    model = describe(config)
    return compare(config, model, shared_plan(config, model, world).layout, world)


def stored_columns(world, config, sequences=8):
    """The documents and the columns of the run's first examples, as this rank reads them."""
    from trainer.training.describe import describe
    from trainer.training.reference.job import data_with_reference

    data = data_with_reference(config, describe(config), world, sequences)
    examples = [example for each in data.read_examples(0, sequences) for example in each]
    return [(e.documents(), {**e.columns, **e.token_columns}) for e in examples]


@torch.no_grad()
def logprobs_in_transformers(model, document):
    """A row over the whole vocabulary for each trained token of a document that runs alone."""
    ids = torch.tensor(document.tokens).long()
    logits = model(input_ids=ids[None, :-1], use_cache=False).logits[0]
    return logits.log_softmax(1)[torch.tensor(document.trained[1:])]
