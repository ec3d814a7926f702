"""At their real sizes, the limits hold within 2 GB of memory and 20 s of processor time."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.data.samples import chat

SCRIPT = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
from trainer.config.schema import Config, DataConfig
from trainer.data.prepare import prepare
from trainer.errors import InputError
try:
    prepare(Config(data=DataConfig(path=sys.argv[1])), None, show=True)
except InputError as error:
    print(error)
"""
MILLION = 1_000_000
MESSAGE = '{"role": "user", "content": "q"},'
CASES = {
    "limit of 4,194,304 bytes": lambda: json.dumps(chat("q", "word " * 12 * MILLION)),
    "limit of 65,536 messages": lambda: f'{{"messages": [{MESSAGE * MILLION}{MESSAGE[:-1]}]}}',
    "limit of 67,108,864 characters": lambda: json.dumps({"text": "word " * 14 * MILLION}),
    "70,000,000 tokens": lambda: json.dumps({"data": [{"text": "word " * 2000}] * 7000}),
}


@pytest.mark.parametrize("expected", CASES)
def test_large_input_is_read_or_refused_within_the_caps(tmp_path, expected):
    file = tmp_path / "a.json.gz"
    file.write_bytes(gzip.compress(CASES[expected]().encode(), compresslevel=1))
    root, command = Path(__file__).parents[2], [sys.executable, "-c", SCRIPT, file]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and expected in done.stdout, done.stdout + done.stderr
