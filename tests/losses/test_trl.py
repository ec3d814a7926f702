"""`dpo` trains as TRL's own trainer does."""

from pathlib import Path

import pytest
import transformers

from tests.data.samples import chat
from tests.losses import jobs
from tests.losses.trl_settings import clipped_sgd
from tests.training.runs import column
from tests.training.test_reward_model import CHATML, PAIRS, save_base
from tests.transformers_backend import tiny
from trainer.export.command import export

TEMPLATE = CHATML.replace("<|im_end|>{{ '\\n' }}", "<|im_end|>")  # TRL would train that newline
STEPS = 3
LR = 0.05
CLIP = 0.1
METRICS = {
    "loss": "loss",
    "grad_norm": "grad_norm",
    "chosen_reward": "rewards/chosen",
    "rejected_reward": "rewards/rejected",
}


def _records():
    for question, *answers in PAIRS:
        chosen, rejected = (chat(question, answer)["messages"] for answer in answers)
        yield {"prompt": chosen[:-1], "chosen": chosen[-1:], "rejected": rejected[-1:]}


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    """Return the first model's folder, the trained model, and the metrics of each step."""
    import trl
    from datasets import Dataset

    folder = tmp_path_factory.mktemp("trl")
    base = save_base("llama", folder / "base", TEMPLATE)
    settings = trl.DPOConfig(
        folder / "out",
        **clipped_sgd(len(PAIRS), STEPS, LR, CLIP),
    )
    trainer = trl.DPOTrainer(
        tiny.load(base),
        ref_model=tiny.load(base),
        args=settings,
        train_dataset=Dataset.from_list(list(_records())),
        processing_class=transformers.AutoTokenizer.from_pretrained(base),
    )
    trainer.train()
    return base, trainer.model, [row for row in trainer.state.log_history if "loss" in row]


@pytest.mark.parametrize("layout", ["mesh.pp=2", "mesh.dp=2 model.backend=transformers"])
def test_dpo_has_trls_losses_and_weights_after_clipped_steps(run, theirs, layout):
    base, model, steps = theirs
    data = jobs.write("pairs.jsonl", _records())
    optim = f"optim=sgd optim.lr={LR} optim.clip={CLIP} optim.lr_decay=constant"
    job = f"model.pretrained={base} loss=dpo data.path={data} data.max_len=99 train.steps={STEPS}"
    assert run(f"{job} {optim} {layout}").result == 0
    export(Path("run"), Path("out"))

    assert all(step["grad_norm"] > CLIP for step in steps)
    for ours, name in METRICS.items():
        wanted = [step[name] for step in steps]
        assert column(f"train/{ours}") == pytest.approx(wanted, rel=1e-4, abs=1e-5), name
    # In step 1 the rewards are rounding errors.
    assert column("train/accuracy")[1:] == [step["rewards/accuracies"] for step in steps[1:]]
    first, trained = (tiny.load(folder).state_dict() for folder in (base, Path("out")))
    for name, tensor in model.state_dict().items():
        assert (trained[name] - tensor).norm() <= 1e-3 * (tensor - first[name]).norm(), name
