"""Runs the parts in order, each under a deadline, and writes the results as they come.

This process imports nothing of Stagewise, whose dependencies may still be in the wheels.
"""

import argparse
import json
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

from benchmarks.gpu_check import wheels
from benchmarks.gpu_check.parts import PARTS, Part
from benchmarks.gpu_check.runner import Failed, Runner

_SECONDS = 460  # which leaves time to end the last part's processes within 8 minutes
_LEAST_S = 5


def main(arguments: Sequence[str]) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.download:
        return wheels.download(options.download, options.python_version)
    if options.wheels and not any(options.wheels.glob("*.whl")):
        parser.error(f"--wheels {options.wheels} holds no wheel. Fill it with --download.")
    parts = [part for part in PARTS if not options.only or part.name in options.only]
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that we clean up
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        log = (options.out / "log.txt").open("w", buffering=1)
    except OSError as error:
        parser.error(f"--out {options.out} cannot be written: {error.strerror}.")
    with log, tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch:
        site = Path(scratch, "site")
        if options.wheels:
            print("From the wheels:", ", ".join(wheels.unpack(options.wheels, site)) or "nothing")
        runner = Runner(Path(scratch), log, options.reduced, site)
        results = run_parts(parts, runner, options.out, options.seconds)
    passed = sum(result["status"] == "passed" for result in results.values())
    print(f"{passed} of {len(parts)} parts passed. The results and the log are in {options.out}")
    return 0 if passed == len(parts) else 1


def run_parts(parts: Sequence[Part], runner: Runner, out: Path, seconds: float) -> dict[str, dict]:
    end = time.monotonic() + seconds
    results: dict[str, dict] = {part.name: {"status": "not run"} for part in parts}

    def write() -> None:
        partial = out / ".results.json"
        partial.write_text(json.dumps({"reduced": runner.reduced, "parts": results}, indent=2))
        partial.replace(out / "results.json")

    for index, part in enumerate(parts):
        # A part may take twice its share of the time that is left, so one that hangs leaves some.
        began = time.monotonic()
        share = part.weight / sum(later.weight for later in parts[index:])
        runner.deadline = began + (end - began) * min(2 * share, (1 + share) / 2)
        if end - began < _LEAST_S:
            result = results[part.name] = {"status": "not run", "reason": "No time was left."}
        else:
            results[part.name] = {"status": "running"}
            write()
            result = results[part.name] = _attempt(part, runner, results)
            result["seconds"] = round(time.monotonic() - began, 1)
        write()
        details = [f"  {key}: {value}" for key, value in result.items() if key != "status"]
        print(f"{part.name}: {result['status']}", *details, sep="\n", flush=True)
    return results


def _attempt(part: Part, runner: Runner, earlier: dict[str, dict]) -> dict:
    runner.log.write(f"\n===== {part.name} =====\n")
    try:
        return {"status": "passed", **part.run(runner, earlier)}
    except Failed as failure:
        return {"status": "failed", "reason": str(failure)}
    except Exception as error:
        traceback.print_exc(file=runner.log)
        return {"status": "failed", "reason": f"{type(error).__name__}: {error}"}


def _parser() -> argparse.ArgumentParser:
    def path(text: str) -> Path:
        return Path(text).expanduser().absolute()

    parser = argparse.ArgumentParser("scripts/gpu-check", description="All that one GPU can show.")
    add = parser.add_argument
    out = time.strftime("outputs/gpu-check-%Y-%m-%d_%H-%M-%S")
    add("--out", type=path, default=out, metavar="DIR", help="for results.json and log.txt")
    add("--wheels", type=path, metavar="DIR", help="take what the environment lacks from DIR")
    add("--download", type=path, metavar="DIR", help="fill DIR with those wheels, and stop")
    add("--python-version", default="3.12", help="that --download is for (default: 3.12)")
    add("--reduced", action="store_true", help="small models on the CPU")
    add("--only", nargs="+", choices=[part.name for part in PARTS], help="run only these parts")
    add("--seconds", type=float, default=_SECONDS, help=f"for all parts (default: {_SECONDS})")
    return parser
