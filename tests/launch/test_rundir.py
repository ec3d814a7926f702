import errno
import fcntl
import json
import os
import subprocess
import sys
import threading
import time

import pytest

from trainer.errors import InputError
from trainer.runs import rundir


@pytest.fixture(autouse=True)
def quick_expiry(monkeypatch):
    monkeypatch.setattr(rundir, "RENEW_S", 0.05)
    monkeypatch.setattr(rundir, "EXPIRE_S", 1.0)


def sign_from_afar(folder):
    owner = {"host": "another-host", "pid": 7, "time": time.time()}
    with open(os.open(folder / rundir.LOCK_FILE, os.O_WRONLY | os.O_CREAT), "w") as file:
        file.write(json.dumps(owner).ljust(512))


def owner(folder):
    return json.loads((folder / rundir.LOCK_FILE).read_text())["pid"]


def test_a_live_job_is_named_and_a_dead_one_expires_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(rundir, "_await_expiry", None)
    hold = "import sys, pathlib, trainer.runs.rundir as r\n"
    hold += "with r.locked(pathlib.Path(sys.argv[1])): print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", hold, tmp_path], **pipes) as job:
        job.stdout.readline()
        with pytest.raises(InputError, match=f"process {job.pid} on"), rundir.locked(tmp_path):
            pass
        job.kill()
    with rundir.locked(tmp_path):
        assert owner(tmp_path) == os.getpid()


def test_a_job_on_another_host_holds_the_folder_while_it_renews(tmp_path):
    sign_from_afar(tmp_path)
    renewal = threading.Timer(0.2, sign_from_afar, [tmp_path])
    renewal.start()
    with pytest.raises(InputError, match="process 7 on another-host"), rundir.locked(tmp_path):
        pass
    renewal.join()
    assert owner(tmp_path) == 7
    with rundir.locked(tmp_path):
        assert owner(tmp_path) == os.getpid()


def test_a_file_system_without_locks(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    with (
        rundir.locked(tmp_path),
        pytest.raises(InputError, match="in use"),
        rundir.locked(tmp_path),
    ):
        pass
    with rundir.locked(tmp_path):
        assert owner(tmp_path) == os.getpid()


def test_a_file_in_place_of_the_folder(tmp_path):
    (tmp_path / "run").write_text("notes")
    with pytest.raises(InputError, match="Choose another run.dir"), rundir.locked(tmp_path / "run"):
        pass


def test_a_crashed_hosts_flock_expires_too(tmp_path):
    sign_from_afar(tmp_path)
    with open(tmp_path / rundir.LOCK_FILE) as kept_by_the_server:
        fcntl.flock(kept_by_the_server, fcntl.LOCK_EX)
        with rundir.locked(tmp_path):
            assert owner(tmp_path) == os.getpid()


def test_a_job_that_has_lost_its_lock_ends(tmp_path):
    hold = "import sys, time, pathlib, trainer.runs.rundir as r\nr.RENEW_S = 0.05\n"
    hold += "with r.locked(pathlib.Path(sys.argv[1])): print(flush=True); time.sleep(20)"
    with subprocess.Popen([sys.executable, "-c", hold, tmp_path], stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        (tmp_path / rundir.LOCK_FILE).unlink()
        sign_from_afar(tmp_path)
        assert job.wait() == 1
