"""Each loss matches its plain twin, with backends, axes and schedules taken pairwise."""

import pytest

from tests.engine.test_parity_trunks import finely_cut
from tests.losses import jobs
from tests.losses.jobs import OWN, TINY
from trainer.config.mesh import Mesh
from trainer.training.describe import describe
from trainer.training.session import shared_plan
from trainer.verify.run import compare

DPO = "loss=dpo loss.sft_weight=0.3 data.path=pairs.jsonl"
SIMPO = "loss=simpo data.path=pairs.jsonl"
REWARD = "loss=reward data.path=pairs.jsonl"
GRPO = "loss=grpo loss.clip=[0.1,0.2] data.path=rollouts.jsonl"
CUSTOM = f"{OWN}.weighted loss.args={{power:0.5}} loss.columns=[trust]"
LIBRARY = "model.pretrained=LLAMA model.backend=transformers"
SPARSE = f"model=tiny_moe {TINY} model.router_loss=0.5"
TRUNKS = "schedule.microbatches=2"  # these layouts are then cut finer than their prompts
CASES = [
    f"{DPO} {TINY} mesh.pp=2 mesh.tp=2 schedule=zb_v model.tie_embeddings=true {TRUNKS}",
    f"{DPO} {LIBRARY} mesh.pp=2 schedule=1f1b lora.rank=2 lora.quantize=nf4",
    f"{DPO} {SPARSE} mesh.pp=2 mesh.cp=2 schedule=gpipe train.precision=bf16",
    f"{SIMPO} {TINY} mesh.pp=2 mesh.dp=2 schedule=v_half lora.rank=2 memory=selective {TRUNKS}",
    f"{SIMPO} {LIBRARY} mesh.pp=2 schedule=zb_h1 memory=recompute {TRUNKS}",
    f"{REWARD} {TINY} mesh.pp=2 mesh.cp=2 schedule=interleaved schedule.chunks=2 {TRUNKS}",
    f"{GRPO} {SPARSE} mesh.pp=2 mesh.dp=2 mesh.ep=2 schedule=zb_h1 {TRUNKS}",
    f"{GRPO} {TINY} mesh.tp=2 mesh.cp=2 lora.rank=2 lora.quantize=nf4 model.dropout=0.1",
    f"{GRPO} {LIBRARY} mesh.pp=2 schedule=zb_v {TRUNKS}",
    f"{CUSTOM} data.path=rollouts.jsonl {TINY} mesh.tp=2 mesh.cp=2 {TRUNKS}",
    f"{CUSTOM} data.path=pairs.jsonl {LIBRARY} mesh.dp=2 lora.rank=2",
    f"{OWN}.mean_loss {TINY} mesh.pp=2 schedule=interleaved schedule.chunks=2",  # on text
]


def _differing(world, config, is_cut_finely):
    model = describe(config)
    layout = shared_plan(config, model, world).layout
    checks = compare(config, model, finely_cut(layout) if is_cut_finely else layout, world)
    return [check for check in checks if not check.matches]


@pytest.mark.parametrize("case", range(len(CASES)))
def test_a_loss_matches_its_twin(pool, llama, case):
    jobs.pairs()
    jobs.rollouts()
    config = jobs.settled(CASES[case].replace("LLAMA", str(llama)))
    assert pool(Mesh.of(config.mesh).size).run(_differing, config, TRUNKS in CASES[case])[0] == []
