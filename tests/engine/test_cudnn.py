"""cuDNN builds a plan for each shape of attention, so it is allowed only for shapes that repeat."""

from unittest.mock import patch

import pytest

from tests.transformers_backend import tiny
from trainer.config.compose import compose
from trainer.training.preflight import preflight

SEQ_LEN = 32


def _allowed(world, overrides):
    """Each length of keys that `verify` attends to, with whether cuDNN could have served it."""
    import torch
    import torch.nn.functional as F

    from trainer.engine.devices import usable_gpu
    from trainer.training.session import shared_plan
    from trainer.verify.run import compare

    seen, sdpa = set(), F.scaled_dot_product_attention

    def watched(q, k, *args, **kwargs):
        seen.add((k.shape[2], torch.backends.cuda.cudnn_sdp_enabled()))
        return sdpa(q, k, *args, **kwargs)

    config, model = preflight(compose(overrides.split()), world.size)
    plan = shared_plan(config, model, world)
    torch.backends.cuda.enable_cudnn_sdp(True)  # as in a new process
    with patch("torch.cuda.init"), patch("torch.cuda.set_device"), patch("torch.ones"):
        usable_gpu(0)
    with patch.object(F, "scaled_dot_product_attention", watched):
        compare(config, model, plan.layout, world)
    return seen


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("native", [True, False])
def test_only_whole_sequences_may_use_cudnn(pool, tmp_path, native, packed):
    lines = (f'{{"text": "{"tide " * (1 + n % 4)}{n}"}}\n' for n in range(200))
    (tmp_path / "short.jsonl").write_text("".join(lines))
    job = f"model.layers=1 model.hidden=32 data.path={tmp_path / 'short.jsonl'}"
    if not native:  # its dropout has the library's own attention called for each document
        settings = tiny.small_settings("gpt_neox", attention_dropout=0.1)
        folder = tiny.save_tiny(settings, tmp_path / "model")
        job = " ".join([f"model.pretrained={folder}", *tiny.documents(tmp_path)])
    job += " mesh=single partition=analytic train.global_batch_size=2 train.micro_batch_size=2"
    options = f"memory=recompute data.seq_len={SEQ_LEN} data.document_mask={packed}"
    (seen,) = pool(1).run(_allowed, f"{job} {options}")
    assert {length for length, allowed in seen if allowed} == (set() if packed else {SEQ_LEN})
    assert len({length for length, _ in seen}) > 2 if packed else (SEQ_LEN, False) in seen
