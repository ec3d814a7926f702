import json
import os
import re

import pytest

from trainer.cli import main
from trainer.config.compose import compose
from trainer.errors import InputError
from trainer.launch.cluster import hosts, ssh

CLEAN = "node1 slots=8\nme@10.0.0.2 slots=4\n"


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n\r\n").encode(),
        "# café\n\tnode1\xa0SLOTS = 8  # new\nme@10.0.0.2 slots=4 max_slots=4".encode(),
    ],
)
def test_a_hostfile_as_people_save_it(tmp_path, data):
    (tmp_path / "hosts").write_bytes(data)
    assert hosts.read_hostfile(tmp_path / "hosts") == {"node1": 8, "me@10.0.0.2": 4}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("-v slots=1", "line 1"),
        ("a slots=1\nb;c slots=1", "line 2"),
        ("a", "slots=8"),
        ("a slots=0", "1 to 1024"),
        ("a slots=1\n\nA slots=2", "lines 1 and 3"),
        ("# nothing", "no host"),
        pytest.param("#" * 2_000_000, "1 MiB", id="huge"),
        pytest.param("".join(f"n{n} slots=1024\n" for n in range(1025)), "1,048,576", id="ranks"),
    ],
)
def test_a_bad_hostfile(tmp_path, text, message):
    (tmp_path / "hosts").write_text(text)
    with pytest.raises(InputError, match=message):
        hosts.read_hostfile(tmp_path / "hosts")


def test_a_missing_hostfile(tmp_path):
    with pytest.raises(InputError, match="launcher.hostfile=.*cannot be read"):
        hosts.read_hostfile(tmp_path / "hosts")


def test_devices_and_hosts(tmp_path):
    (tmp_path / "hosts").write_text("a slots=2\nb slots=1")
    config = compose([f"launcher.hostfile={tmp_path}/hosts"])
    assert (hosts.devices(config), hosts.hosts(config)) == (3, ["a", "a", "b"])
    slurm = ["launcher=slurm", "launcher.nodes=4"]
    assert hosts.devices(compose([*slurm, "launcher.gpus_per_node=8"])) == 32
    assert hosts.devices(compose([*slurm, "launcher.gpus_per_node=0", "mesh.pp=8"])) == 8
    assert hosts.devices(compose([])) is None


def test_the_environment_that_crosses_ssh(monkeypatch):
    passed = {"WANDB_API_KEY", "HF_TOKEN", "NCCL_DEBUG", "PATH", "https_proxy"}
    kept = {"CUDA_VISIBLE_DEVICES", "SSH_AUTH_SOCK", "WANDB_SERVICE", "HOME"}
    for name in passed | kept:
        monkeypatch.setenv(name, "value")
    assert ssh.passed_environment().keys() & (passed | kept) == passed


@pytest.fixture
def home(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "home"


@pytest.mark.parametrize(
    "data",
    [
        b"FABRIC=efa\nFLAGS=-a b=#1\n",
        "FABRIC=efa\r\n\r\nFLAGS=-a b=#1".encode("utf-8-sig"),
        b"# ours\n export FABRIC = efa  # fast\nFLAGS='-a b=#1'  # quoted\n",
    ],
)
def test_deepspeed_env_as_people_save_it(home, tmp_path, data):
    (home / ".deepspeed_env").write_text("FABRIC=tcp\nSITE=$(id)\n")
    (tmp_path / ".deepspeed_env").write_bytes(data)
    assert hosts.deepspeed_env() == {"FABRIC": "efa", "FLAGS": "-a b=#1", "SITE": "$(id)"}


def test_a_bad_line_of_deepspeed_env_is_named_but_not_shown(home, monkeypatch):
    monkeypatch.setenv("DS_ENV_FILE", "variables")
    (home / "variables").write_text("A=1\nHF_TOKEN Xy7zzy\n")
    with pytest.raises(InputError, match="variables, line 2, is not NAME=value") as refusal:
        hosts.deepspeed_env()
    assert "Xy7zzy" not in str(refusal.value)


@pytest.fixture
def fake_ssh(home, tmp_path, monkeypatch):
    """Makes `ssh` run a shell script, for a hostfile of one host."""

    def fake_ssh(script):
        (home / "ssh").write_text(f"#!/bin/sh\n{script}\n")
        (home / "ssh").chmod(0o755)

    monkeypatch.setenv("PATH", f"{home}:{os.environ['PATH']}")
    (tmp_path / "hosts").write_text("node1 slots=1")
    return fake_ssh


def test_a_login_banner_stays_out_of_the_output(fake_ssh, capfd):
    """The real agent runs on this host, after a banner that does not end its line."""
    banner = """echo Welcome >&2; echo '{"kind": broken'; printf Welcome"""
    fake_ssh(f'{banner}; for last; do :; done; exec sh -c "$last"')
    assert main(["doctor", "--json", "hardware=cpu", "launcher.hostfile=hosts"]) == 0
    shown = capfd.readouterr()
    assert json.loads(shown.out)["ok"]
    assert "Welcome" not in shown.err


def test_the_last_words_of_a_host_that_cannot_start_are_shown(fake_ssh, capsys):
    fake_ssh("printf 'no such file' >&2; exit 127")
    assert ssh.run(compose(["launcher.hostfile=hosts"]), "train") == 1
    assert re.search(r"Cannot start on node1.*\nno such file", capsys.readouterr().err)


def test_deepspeed_env_reaches_the_hosts(fake_ssh, tmp_path, monkeypatch, capsys):
    hello = json.dumps({"kind": "hello", "host": "node1", "port": 1, "reached_at": []})
    fake_ssh(f"echo '{hello}'; head -n 1 > job; sleep 0.2")
    monkeypatch.setenv("NCCL_DEBUG", "WARN")
    (tmp_path / ".deepspeed_env").write_text("NCCL_DEBUG=INFO\nFABRIC=efa")
    assert ssh.run(compose(["launcher.hostfile=hosts"]), "train") == 0
    passed = json.loads((tmp_path / "job").read_text())["environment"]
    assert (passed["NCCL_DEBUG"], passed["FABRIC"]) == ("INFO", "efa")
    assert "sets NCCL_DEBUG, FABRIC" in capsys.readouterr().err
