"""Two hosts on this machine: network namespaces, joined by a cable and by nothing else."""

import contextlib
import secrets
import shutil
import subprocess
from dataclasses import dataclass

import needs

CABLE = "cable"  # The interface's name on both hosts.


def _ip(*words):
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str

    def command(self, *words):
        """A command line that runs on this host."""
        return ["ip", "netns", "exec", self.namespace, *map(str, words)]

    def processes(self):
        return [int(word) for word in _ip("netns", "pids", self.namespace).split()]

    def plug(self, plugged):
        """Unplugged, it loses every packet, and nobody is told."""
        loss = ["blackhole", "10.77.0.0/25"]
        _ip("-n", self.namespace, "route", "del" if plugged else "add", *loss)


@contextlib.contextmanager
def two_hosts():
    """Skips the test where they cannot be made."""
    if not shutil.which("ip"):
        needs.skip("hosts", "making hosts needs iproute2")
    hosts = [Host(f"shardwise-{secrets.token_hex(4)}", f"10.77.0.{number}") for number in (1, 2)]
    with contextlib.ExitStack() as stack:
        try:
            for host in hosts:
                _ip("netns", "add", host.namespace)
                stack.callback(_ip, "netns", "delete", host.namespace)
            first, second = (host.namespace for host in hosts)
            _ip("-n", first, "link", "add", CABLE, "type", "veth", "peer", "name", CABLE, "netns", second)
            for host in hosts:
                _ip("-n", host.namespace, "address", "add", f"{host.address}/24", "dev", CABLE)
                for interface in ("lo", CABLE):
                    _ip("-n", host.namespace, "link", "set", interface, "up")
        except subprocess.CalledProcessError as error:
            needs.skip("hosts", f"cannot make network namespaces: {error.stderr.strip()}")
        yield hosts
