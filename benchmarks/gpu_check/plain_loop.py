"""The same model and batches in the loop that a user of `transformers` would write."""

import json
import statistics
import sys
import time
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.gpu_check.parts import BILLION, REDUCED, Model

_WARM_UP_STEPS = 2  # which Stagewise's summary also leaves out


def measure(shape: Model, device: str) -> dict[str, float | None]:
    """fp32 weights under bf16 autocast, SDPA, clipping and the fused AdamW."""
    config = LlamaConfig(
        num_hidden_layers=shape.layers,
        hidden_size=shape.hidden,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        intermediate_size=shape.mlp,
        vocab_size=shape.vocab,
        tie_word_embeddings=True,
        use_cache=False,
    )
    with torch.device(device):
        model = LlamaForCausalLM(config).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    times = []
    for _ in range(shape.steps):
        began = time.perf_counter()
        tokens = torch.randint(shape.vocab, (shape.global_batch_size, shape.seq_len), device=device)
        microbatches = tokens.split(shape.micro_batch_size)
        for microbatch in microbatches:
            with torch.autocast(device, torch.bfloat16):
                loss = model(input_ids=microbatch, labels=microbatch).loss
            (loss / len(microbatches)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # waits for the device
        times.append(time.perf_counter() - began)
    return {
        "tokens_per_s": tokens.numel() / statistics.median(times[_WARM_UP_STEPS:]),
        "peak_memory_gib": torch.cuda.max_memory_allocated() / 2**30 if device == "cuda" else None,
    }


if __name__ == "__main__":
    figures = measure(BILLION if sys.argv[1] == "cuda" else REDUCED, sys.argv[1])
    Path("plain.json").write_text(json.dumps(figures))
