"""`scripts/gpu-check`, in its reduced form."""

import json
import os
import subprocess
import sys
import zipfile

import psutil

from benchmarks.gpu_check import wheels
from benchmarks.gpu_check.command import run_parts
from benchmarks.gpu_check.parts import PARTS, Part
from benchmarks.gpu_check.runner import ROOT, Runner


def wheel(folder, name, files, tag="py3-none-any"):
    with zipfile.ZipFile(folder / f"{name}-0.1-{tag}.whl", "w") as archive:
        for file, text in files.items():
            archive.writestr(file, text)


def test_every_part_passes_on_the_cpu_without_the_optional_packages(tmp_path):
    lacking = ("wandb", "hypothesis", "datasets", "pyarrow", "backports")
    hide = f"import sys; sys.modules.update(dict.fromkeys({lacking}))"
    wheel(tmp_path, "hiding", {"sitecustomize.py": hide})
    done = subprocess.run(
        [ROOT / "scripts/gpu-check", "--reduced", "--wheels=.", "--out=my results"],
        cwd=tmp_path,
        env=os.environ | {"PYTHON": sys.executable},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + (tmp_path / "my results/log.txt").read_text()
    assert "From the wheels: hiding" in done.stdout
    parts = json.loads((tmp_path / "my results/results.json").read_text())["parts"]
    assert [*parts] == [part.name for part in PARTS]
    assert parts["cuda_tests"]["tests_passed"] + parts["cuda_tests"]["tests_skipped"] > 10
    assert parts["resume"]["same_bits"]
    assert min(parts["trees"]["token_ratio"], parts["trees"]["sliced_token_ratio"]) > 1.5
    assert parts["transformers_loop"]["stagewise_tokens_per_s_ratio"] > 0


def test_it_goes_on_after_a_part_that_fails_or_hangs(tmp_path):
    def fails(runner, _):
        runner.python("-c", "raise SystemExit('the cause')")

    def hangs(runner, _):
        start = "child = subprocess.Popen(['sleep', '600'])"
        runner.python("-c", f"import subprocess; {start}; print(child.pid); child.wait()")

    def reads(runner, _):
        return {"seen": json.loads((tmp_path / "results.json").read_text())["parts"]}

    parts = [Part("fails", 5, fails), Part("hangs", 1, hangs), Part("reads", 19, reads)]
    with (tmp_path / "log.txt").open("w", buffering=1) as log:
        results = run_parts(parts, Runner(tmp_path, log, True, tmp_path), tmp_path, 30)
    seen = results["reads"]["seen"]
    assert [part["status"] for part in seen.values()] == ["failed", "failed", "running"]
    assert seen["fails"]["reason"] == "Exit status 1: the cause"
    assert "ran out of time" in seen["hangs"]["reason"]
    child = int(seen["hangs"]["reason"].split()[-1])
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_only_what_the_environment_lacks_is_unpacked(tmp_path):
    for name in ("torch", "deepspeed", "unheard_of"):
        wheel(tmp_path, name, {f"{name}.py": ""})
    wheel(tmp_path, "foreign", {"foreign.py": ""}, tag="cp27-cp27m-win32")
    assert wheels.unpack(tmp_path, tmp_path / "site") == ["deepspeed 0.1", "unheard-of 0.1"]
    assert sorted(os.listdir(tmp_path / "site")) == ["deepspeed.py", "unheard_of.py"]


def test_another_transformers_is_replaced_along_with_what_is_too_old_for_ours(tmp_path):
    needs = ["huggingface-hub<0.2", "tokenizers>=0.1", "pytest<0.2; extra == 'testing'"]
    metadata = "Name: transformers\n" + "".join(f"Requires-Dist: {each}\n" for each in needs)
    wheel(tmp_path, "transformers", {"transformers-0.1.dist-info/METADATA": metadata})
    for name in ("huggingface_hub", "tokenizers", "pytest"):
        wheel(tmp_path, name, {f"{name}.py": ""})
    assert wheels.unpack(tmp_path, tmp_path / "site") == ["transformers 0.1", "huggingface-hub 0.1"]
