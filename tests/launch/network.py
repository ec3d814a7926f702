"""Two hosts made of network namespaces, joined by one cable and to nothing else."""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
from dataclasses import dataclass

from tests.launch.jobs import wait_for
from tests.needs import SSHD, require


@dataclass
class Host:
    name: str
    address: str
    namespace: str

    def command(self, *words):
        rename = f'hostname {self.name} && exec "$@"'
        enter = ["ip", "netns", "exec", self.namespace, "unshare", "--uts", "sh", "-c", rename]
        return [*enter, "sh", *map(str, words)]

    def ip(self, *words):
        subprocess.run(["ip", "-n", self.namespace, *words], check=True)

    def pids(self):
        listed = subprocess.check_output(["ip", "netns", "pids", self.namespace])
        return {int(pid) for pid in listed.split()}


@contextlib.contextmanager
def two_hosts():
    hosts = [
        Host(name, f"10.77.0.{number}", f"stagewise-{os.getpid()}-{name}")
        for number, name in enumerate(("alpha", "beta"), 1)
    ]
    with contextlib.ExitStack() as stack:
        for host in hosts:
            subprocess.run(["ip", "netns", "add", host.namespace], check=True)
            stack.callback(_remove, host)
        far_end = ("peer", "name", "cable", "netns", hosts[1].namespace)
        hosts[0].ip("link", "add", "cable", "type", "veth", *far_end)
        for host in hosts:
            host.ip("address", "add", f"{host.address}/24", "dev", "cable")
            host.ip("link", "set", "cable", "up")
            host.ip("link", "set", "lo", "up")
        yield hosts


def _remove(host):
    for pid in host.pids():
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    subprocess.run(["ip", "netns", "delete", host.namespace], check=True)


@contextlib.contextmanager
def ssh_servers(hosts, folder):
    """Yields the environment in which `ssh alpha` and `ssh beta` work."""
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
    # `ip netns exec` gives the server mounts of its own, so /run stays as it is for others.
    serve = f'mount -t tmpfs none /run && mkdir /run/sshd && exec {SSHD} -D -f "$1" -E "$2"'
    with contextlib.ExitStack() as stack:
        for host in hosts:
            log = folder / f"{host.name}.log"
            command = host.command("sh", "-c", serve, "sh", folder / "sshd_config", log)
            server = stack.enter_context(subprocess.Popen(command))
            stack.callback(server.kill)
            wait_for(lambda log=log: log.exists() and "listening" in log.read_text(), 30)
        yield {"PATH": f"{folder}:{os.environ['PATH']}"}
