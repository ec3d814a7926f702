"""What some tests need of the machine. Without it they skip for users, and fail in CI."""

import os
import shutil
import subprocess

import pytest

SSHD = "/usr/sbin/sshd"


def _no_hub():
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download("distilbert/distilgpt2", "config.json")
    except Exception as error:
        return f"needs the Hugging Face hub: {type(error).__name__}"
    return None


def _missing(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return f"needs {' and '.join(missing)}" if missing else None


def _no_namespaces():
    if os.geteuid():
        return "needs root"
    if reason := _missing("ip", "tc", "unshare", "hostname"):
        return reason
    if subprocess.run(["unshare", "--net", "--uts", "--mount", "true"]).returncode:
        return "needs the right to make namespaces, which a container may lack"
    return None


NEEDS = {
    "root": _no_namespaces,
    "sshd": lambda: _missing(SSHD, "ssh", "ssh-keygen"),
    "browser": lambda: _missing("chromium"),
    "download": _no_hub,
    "compiler": lambda: _missing("g++"),
}


def require(need):
    if reason := NEEDS[need]():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
