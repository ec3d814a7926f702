"""Secrets stay out of job scripts and off the network, and strangers stay out of a job."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tests.launch.jobs import SMALL, STAGEWISE, wait_for
from trainer.config import stored
from trainer.config.compose import compose
from trainer.errors import InputError
from trainer.launch import handover, rendezvous
from trainer.launch.place import Place
from trainer.launch.wire import LOOPBACK, reserved_port

SECRET = "c0rrect-horse-42"
MODEL = f"""
from tests.users_models import awkward

def build(api_key):
    assert api_key == {SECRET!r}
    return awkward()
"""
JOB = ["model._target_=mine.build", f"model.args.api_key={SECRET}", "run.dir=run", "train.steps=1"]
JOB += [word for word in SMALL if not word.startswith("model.")]


def rank_variables(rank, port, root):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    place |= {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": port, "PYTHONPATH": root}
    return {name: str(value) for name, value in place.items()}


def connected(port):
    connection = socket.socket()
    wait_for(lambda: connection.connect_ex((LOOPBACK, port)) == 0)
    return connection


def relay(source, target):
    """Pass on one direction of a connection, and return all that went by."""
    heard = b""
    try:
        while data := source.recv(1 << 16):
            heard += data
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)
    except OSError:  # the other end has left
        pass
    return heard


def test_every_rank_gets_a_secret_that_never_crosses_the_network(launch, tmp_path, pytestconfig):
    (tmp_path / "mine.py").write_text(MODEL)
    with reserved_port() as port, socket.create_server((LOOPBACK, 0)) as between:
        between.settimeout(150)
        ports = [port, between.getsockname()[1]]
        jobs = [
            launch([*STAGEWISE, *JOB], rank_variables(rank, ports[rank], pytestconfig.rootpath))
            for rank in range(2)
        ]
        with between.accept()[0] as second, connected(port) as first, ThreadPoolExecutor() as pool:
            heard = [pool.submit(relay, first, second), pool.submit(relay, second, first)]
            for job in jobs:
                job.finish(0)
    for direction in heard:
        assert b"api_key" in direction.result()
        assert SECRET.encode() not in direction.result()


@pytest.mark.parametrize("token", ["", "that of another job"])
def test_rank_0_turns_away_whoever_lacks_the_jobs_token(token):
    config = compose([])
    peers = []
    with reserved_port() as port, ThreadPoolExecutor() as pool:
        first = Place("srun", 0, 2, 0, 2, LOOPBACK, port, one_host=True, token="ours")
        gathering = pool.submit(rendezvous.gather, config, first, peers, 30)
        stranger = rendezvous.join(config, replace(first, rank=1, token=token), 30)
        assert "Another job" in stranger.receive(30)["cause"]
        assert not peers
        member = rendezvous.join(config, replace(first, rank=1), 30)
        gathering.result()
    peers[0].channel.send("welcome")
    assert member.receive(30) == {"kind": "welcome"}


def test_each_job_has_a_token_of_its_own():
    tokens = {handover.secret_variables(compose([]))[handover.TOKEN_VARIABLE] for _ in range(2)}
    assert len(tokens) == 2


def test_a_worker_puts_the_config_together_or_says_that_a_secret_is_missing(monkeypatch):
    config = compose(JOB)
    variables = handover.secret_variables(config)
    assert list(json.loads(variables[handover.SECRETS_VARIABLE])) == ["model.args"]
    for name, value in (variables | {handover.CONFIG_VARIABLE: stored.dump(config)}).items():
        monkeypatch.setenv(name, value)
    assert handover.take() == (config, variables[handover.TOKEN_VARIABLE])
    monkeypatch.setenv(handover.CONFIG_VARIABLE, stored.dump(config))
    with pytest.raises(InputError, match="model.args holds a secret"):
        handover.take()
