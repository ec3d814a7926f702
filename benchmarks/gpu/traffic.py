"""The bytes that Llama 3 8B moves between its products, with its fused kernels built for an H100.

    python -m benchmarks.gpu.traffic

It needs g++ and the `triton` package that belongs to the installed torch, but no GPU. Eager
operations are counted on fake tensors, and the fused ones by Inductor, kernel by kernel.
"""

import ctypes
import importlib.util
import os
import tempfile
from pathlib import Path

from tests.planning.plans import settled
from tests.rehearsal.runner import build_shim

JOB = "hardware=h100 model=llama3_8b model.layers=1 data.seq_len=8192 mesh=single"
_PRODUCTS = ("mm", "addmm", "fused")


def main() -> None:
    import torch

    from benchmarks.gpu import hopper

    hopper.install()
    from tests.rehearsal import rank
    from trainer.nn.fused import OPTIONS

    config, model = settled(JOB)
    totals, built = {}, {}
    for unit, spec in list(enumerate(model.units))[1:]:
        moved, calls = rank.traffic(config, model, unit)
        total = sum(size for name, size in moved.items() if name not in _PRODUCTS)
        print(f"{spec.kind}: {total / 2**20:,.0f} MiB in eager operations")
        for function, args in calls:
            key = function, repr([getattr(arg, "shape", arg) for arg in args])
            if key not in built:
                with torch.no_grad():
                    built[key] = found = hopper.build(function, args, OPTIONS)
                size = f"{found.moved_bytes / 2**20:,.0f} MiB"
                print(f"  {function.__name__}: {size} in {found.kernels} kernels for sm_90")
            total += built[key].moved_bytes
        totals[spec.kind] = total
    head = model.units[-1].block
    accumulator = (
        8 * head.table.numel * config.data.seq_len / head.piece(config.data.seq_len, 1, True)
    )
    print(f"A layer moves {(totals['attention'] + totals['mlp']) / 2**20:,.0f} MiB.")
    print(
        f"The head moves {totals['head'] / 1e9:.1f} GB beside its products, and "
        f"{accumulator / 1e9:.1f} GB for its accumulator."
    )


if __name__ == "__main__":
    if not importlib.util.find_spec("triton"):
        raise SystemExit("Building the kernels needs Triton. Run `pip install triton` first.")
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(DS_ACCELERATOR="cuda", TRITON_CACHE_DIR=folder)
        if shim := build_shim(Path(folder)):
            ctypes.CDLL(shim)
        main()
