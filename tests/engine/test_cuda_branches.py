"""The branches that only CUDA takes, on real numbers, with CPU stand-ins for their kernels."""

from collections import Counter
from contextlib import ExitStack
from itertools import pairwise
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from tests import cases

# Large weights make attention sharp, so that one key too many or too few shows in bf16.
WINDOW = "model.family=mistral model.sliding_window=5 model.init_std=0.1"
FUSED = "model.compile=true"


def _as_on_cuda(world, overrides):
    """`verify`'s checks, and how often each kernel was called by the engine."""
    import torch
    import torch.distributed as dist
    import torch.nn.functional as F

    from trainer.engine.engine import Engine
    from trainer.nn import fused
    from trainer.nn.attention import kernels as attention

    calls, train_batch = Counter(), Engine.train_batch
    reduce_scatter = dist.reduce_scatter_tensor
    addmm, sdpa = torch.addmm, F.scaled_dot_product_attention

    def varlen(q, k, v, edges, key_edges, longest, longest_key, *, window_size, enable_gqa=False):
        assert q.dtype == torch.bfloat16 and edges.dtype == torch.int32
        assert longest == longest_key == edges.diff().max() and edges.equal(key_edges)
        (left, right), results = window_size, []
        for start, stop in pairwise(edges.tolist()):
            mask = torch.ones(stop - start, stop - start, dtype=torch.bool).tril(right)
            mask = mask if left < 0 else mask.triu(-left)
            heads = (x[None, start:stop].transpose(1, 2) for x in (q, k, v))
            results.append(sdpa(*heads, mask, enable_gqa=True)[0].transpose(0, 1))
        return torch.cat(results)

    def addmm_into_fp32(total, a, b, *, out_dtype, out):
        assert (a.dtype, b.dtype, out_dtype) == (torch.bfloat16, torch.bfloat16, torch.float32)
        return addmm(total, a.float(), b.float(), out=out)

    def without_stored_scores(q, k, v, *args, **kwargs):
        assert q.dtype == torch.bfloat16 or q.shape[1] == k.shape[1], "CUDA would store scores."
        return sdpa(q, k, v, *args, **kwargs)

    def scatter_and_forget(own, whole, **options):
        """NCCL leaves the other ranks' parts of a bucket unsummed, so nothing may read them."""
        if own.untyped_storage() is not whole.untyped_storage():
            return reduce_scatter(own, whole, **options)
        calls.update(["reduce_scatter"])
        reduce_scatter(summed := own.clone(), whole, group=options["group"])
        whole.fill_(torch.nan)
        own.copy_(summed)
        return SimpleNamespace(wait=lambda: None)

    kernels = {
        "grouped": (F, "grouped_mm", F.grouped_mm),
        "varlen": (attention, "varlen_attn", varlen),
        "addmm": (torch, "addmm", addmm_into_fp32),
        "sdpa": (F, "scaled_dot_product_attention", without_stored_scores),
        "rms_norm": (F, "rms_norm", F.rms_norm),
        "index_put": (torch.Tensor, "index_put_", torch.Tensor.index_put_),
    }

    def counted(name, kernel):
        return lambda *args, **kwargs: (calls.update([name]), kernel(*args, **kwargs))[1]

    def step(*args):
        with ExitStack() as stack:
            stack.enter_context(patch.object(torch.Tensor, "is_cuda", property(lambda _: True)))
            stack.enter_context(patch.object(torch.Tensor, "is_cpu", property(lambda _: False)))
            stack.enter_context(patch("torch.cuda.get_device_capability", lambda _: (10, 0)))
            stack.enter_context(patch.object(dist, "reduce_scatter_tensor", scatter_and_forget))
            for name, (owner, attribute, kernel) in kernels.items():
                stack.enter_context(patch.object(owner, attribute, counted(name, kernel)))
            return train_batch(*args)

    # The fused functions run as they are written. test_compiling.py runs them compiled.
    with patch.object(Engine, "train_batch", step), patch.object(fused, "build", lambda f: f):
        return cases.checks(world, overrides), calls


@pytest.mark.parametrize(
    ("options", "kernels"),
    [
        ("train.precision=bf16 mesh.pp=2 schedule=zb_v", "varlen addmm rms_norm index_put"),
        ("train.precision=bf16 mesh.tp=2 memory=recompute", "varlen addmm rms_norm index_put"),
        ("train.precision=bf16 mesh.pp=2 lora.rank=4", "varlen addmm rms_norm"),
        (
            "train.precision=bf16 mesh.pp=2 data.document_mask=false",
            "sdpa addmm rms_norm index_put",
        ),
        (f"train.precision=bf16 mesh.pp=2 {WINDOW}", "varlen addmm rms_norm index_put"),
        (
            f"train.precision=bf16 mesh.tp=2 {WINDOW} data.document_mask=false",
            "varlen addmm rms_norm index_put",
        ),
        (f"train.precision=fp32 mesh.pp=2 {WINDOW}", "sdpa rms_norm index_put"),
        ("train.precision=fp32 mesh.pp=2 model.family=qwen3", "sdpa rms_norm index_put"),
        ("train.precision=fp32 mesh.tp=2 model.family=gpt2 model.kv_heads=4", "sdpa index_put"),
        (f"{FUSED} mesh.pp=2 model.family=qwen2 model.vocab=259 schedule=zb_v", "sdpa index_put"),
        (
            f"{FUSED} mesh.pp=2 schedule=zb_h1 train.micro_batch_size=1 train.micro_batch_tokens=8",
            "sdpa index_put",
        ),
        (f"{FUSED} mesh.tp=2 model.vocab=277 memory=selective", "sdpa index_put"),
        (f"{FUSED} mesh.cp=2 model.family=qwen3 lora.rank=2", "sdpa rms_norm reduce_scatter"),
        (f"{FUSED} mesh.tp=2 model.family=qwen2 lora.rank=2 memory=selective", "sdpa"),
        (f"{FUSED} mesh.tp=2 lora.rank=2 lora.dropout=0.2 lora.targets=[q_proj,v_proj]", "sdpa"),
        (
            f"{FUSED} train.precision=bf16 mesh.pp=2 schedule=zb_v lora.rank=4 lora.quantize=nf4",
            "varlen addmm",
        ),
        (
            "mesh.dp=2 deepspeed.reduce_bucket_size=1 model.tie_embeddings=true model.vocab=259",
            "sdpa rms_norm index_put reduce_scatter",
        ),
        (
            f"{FUSED} train.precision=bf16 mesh.dp=2 mesh.ep=2 model.family=mixtral schedule=zb_h1",
            "varlen addmm index_put grouped reduce_scatter",
        ),
        (
            "train.precision=bf16 mesh.cp=2 model.family=mixtral lora.rank=8 lora.quantize=nf4",
            "varlen addmm rms_norm grouped reduce_scatter",
        ),
    ],
)
def test_the_cuda_branches_give_the_mathematics_of_one_process(pool, tmp_path, options, kernels):
    lines = (f'{{"text": "{"tide " * (1 + n % 4)}{n}"}}\n' for n in range(200))
    (tmp_path / "short.jsonl").write_text("".join(lines))
    data = f"data.path={tmp_path / 'short.jsonl'} data.seq_len=32"
    ranks = pool(2).run(_as_on_cuda, f"mesh.pp=1 model.layers=2 model.kv_heads=2 {data} {options}")
    checks = ranks[0][0]
    assert len(checks) >= 12 and not [check for check in checks if not check.matches]
    assert set(ranks[0][1] + ranks[1][1]) == set(kernels.split())
