"""Hosts made of network namespaces, joined to each other and to nothing else."""

import contextlib
import ctypes
import itertools
import os
import shlex
import shutil
import signal
import socket
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from tests.launch.jobs import wait_for
from tests.needs import SSHD, require

_NEW_NETWORK = 0x40000000  # CLONE_NEWNET
_NEW_NAME = 0x04000000  # CLONE_NEWUTS


@dataclass
class Host:
    name: str
    address: str
    namespace: str
    private: Path | None = None  # a folder that is empty on this host, and that no other sees
    ssh_folder: Path | None = None
    servers: list[subprocess.Popen] = field(default_factory=list)
    cables: list[str] = field(default_factory=list)

    def command(self, *words):
        rename = f'hostname {self.name} && exec "$@"'
        enter = ["ip", "netns", "exec", self.namespace, "unshare", "--uts", "sh", "-c", rename]
        return [*enter, "sh", *map(str, words)]

    def enter(self):
        """Move the calling thread to this host."""
        libc = ctypes.CDLL(None, use_errno=True)
        with open(f"/run/netns/{self.namespace}") as namespace:
            if libc.setns(namespace.fileno(), _NEW_NETWORK) or libc.unshare(_NEW_NAME):
                raise OSError(ctypes.get_errno(), f"{self.namespace} cannot be entered")
        socket.sethostname(self.name)

    def throttle(self, bytes_per_s, burst_bytes=16384):
        """Limit what this host sends. Its queue is long enough to lose nothing."""
        limits = "rate", f"{bytes_per_s:.0f}bps", "burst", str(burst_bytes), "limit", "64mb"
        for cable in self.cables:
            change = "qdisc", "replace", "dev", cable, "root", "tbf", *limits
            subprocess.run(["tc", "-n", self.namespace, *change], check=True)

    def ip(self, *words):
        subprocess.run(["ip", "-n", self.namespace, *words], check=True)

    def set_links(self, state):
        for cable in self.cables:
            self.ip("link", "set", cable, state)

    def pids(self):
        listed = subprocess.check_output(["ip", "netns", "pids", self.namespace])
        return {int(pid) for pid in listed.split()}

    def programs(self):
        """What runs besides sshd, which keeps a process for a connection that was cut."""
        pids = self.pids()
        running = [p for p in psutil.process_iter(["name"]) if p.pid in pids]
        return [p.info["name"] for p in running if not p.info["name"].startswith("sshd")]

    def boot(self):
        """Start the ssh server. `ip netns exec` gives it mounts of its own."""
        log = self.ssh_folder / f"{self.name}.log"
        log.unlink(missing_ok=True)
        mounts = [f"mount -t tmpfs none {shlex.quote(str(p))}" for p in ("/run", self.private) if p]
        serve = " && ".join([*mounts, "mkdir /run/sshd", f'exec {SSHD} -D -f "$1" -E "$2"'])
        command = self.command("sh", "-c", serve, "sh", self.ssh_folder / "sshd_config", log)
        self.servers.append(subprocess.Popen(command))
        wait_for(lambda: log.exists() and "listening" in log.read_text(), 30)

    def kill(self):
        while pids := self.pids():
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        while self.servers:
            self.servers.pop().wait()


def two_hosts():
    return linked_hosts("alpha", "beta")


@contextlib.contextmanager
def linked_hosts(*names):
    """Each pair of hosts has a cable of its own. A host's interfaces are `cable`, `cable1`, ..."""
    with bare_hosts(*names) as hosts:
        for pair in itertools.combinations(hosts, 2):
            _connect(*pair)
        yield hosts


@contextlib.contextmanager
def bare_hosts(*names):
    hosts = [
        Host(name, f"10.77.0.{number}", f"stagewise-{os.getpid()}-{name}")
        for number, name in enumerate(names, 1)
    ]
    with contextlib.ExitStack() as stack:
        for host in hosts:
            subprocess.run(["ip", "netns", "add", host.namespace], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", host.namespace], check=True)
            stack.callback(host.kill)
            host.ip("link", "set", "lo", "up")
        yield hosts


def _connect(near, far):
    for host in (near, far):
        host.cables.append(f"cable{len(host.cables) or ''}")
    far_end = ("peer", "name", far.cables[-1], "netns", far.namespace)
    near.ip("link", "add", near.cables[-1], "type", "veth", *far_end)
    for host, peer in ((near, far), (far, near)):
        host.ip("address", "add", host.address, "peer", peer.address, "dev", host.cables[-1])
        host.ip("link", "set", host.cables[-1], "up")


@contextlib.contextmanager
def ssh_servers(hosts, folder):
    """Yields the environment in which `ssh NAME` reaches each host."""
    require("sshd")
    folder.mkdir()
    key = folder / "key"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    (folder / "sshd_config").write_text(
        f"HostKey {key}\nAuthorizedKeysFile {key}.pub\nPidFile none\nStrictModes no\n"
        f"PasswordAuthentication no\nPermitUserRC no\nUseDNS no\nSetEnv HOME={folder}\n"
    )
    (folder / "known_hosts").write_text("* " + (folder / "key.pub").read_text())
    (folder / "ssh_config").write_text(
        f"IdentityFile {key}\nIdentitiesOnly yes\nIdentityAgent none\n"
        f"UserKnownHostsFile {folder}/known_hosts\n"
        + "".join(f"Host {host.name}\n  HostName {host.address}\n" for host in hosts)
    )
    ssh = shlex.join([shutil.which("ssh"), "-F", f"{folder}/ssh_config"])
    (folder / "ssh").write_text(f'#!/bin/sh\nexec {ssh} "$@"\n')
    (folder / "ssh").chmod(0o755)
    with contextlib.ExitStack() as stack:
        for host in hosts:
            host.ssh_folder = folder
            stack.callback(host.kill)
            host.boot()
        yield {"PATH": f"{folder}:{os.environ['PATH']}"}
