"""Two hosts that ssh can reach: alpha and beta. Their keys, settings and home folder are made for the occasion."""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import hosts
import needs
from processes import LAUNCH, environment

NAMES = ("alpha", "beta")
OTHER_PORT = 2222

# Runs in mount and host-name namespaces of its own, so none of this is seen outside.
_BOOT = """
hostname "$1" && mount --bind "$2" /etc/hosts && mount -t tmpfs tmpfs /run && mkdir /run/sshd && exec "$3" -D -e -f "$4"
"""


def wait_until(condition):
    while not condition():
        time.sleep(0.02)


@dataclass(frozen=True)
class Cluster:
    hosts: list[hosts.Host]
    servers: list[subprocess.Popen]
    folder: Path

    def start(self, *words, cwd, on=0, **variables):
        """Starts a launcher on one of the hosts, by default with a hostfile that gives alpha one slot and beta two."""
        enter = ["nsenter", f"--target={self.servers[on].pid}", "--net", "--mount", "--uts", f"--wd={cwd}"]
        command = [*enter, "env", "--default-signal=INT", *LAUNCH, "-H", self.folder / "hostfile", *words]
        own = {"PATH": f"{self.folder / 'bin'}{os.pathsep}{os.environ['PATH']}", "HOME": self.folder / "home"}
        variables = environment(**{**own, "DS_ACCELERATOR": "cpu", **variables})
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "errors": "surrogateescape"}
        return subprocess.Popen(list(map(str, command)), env=variables, stdin=subprocess.DEVNULL, **pipes)

    def run(self, *words, **options):
        return finish(self.start(*words, **options))

    def processes(self):
        """The command line of each process on either host, but for sshd's own."""
        found = {}
        for process in (process for host in self.hosts for process in host.processes()):
            with contextlib.suppress(OSError):
                if not Path(f"/proc/{process}/comm").read_text().startswith("sshd"):
                    found[process] = os.fsdecode(Path(f"/proc/{process}/cmdline").read_bytes())
        return found

    def kill_processes(self):
        for process in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)


def finish(launcher):
    output, errors = launcher.communicate(timeout=240)
    return subprocess.CompletedProcess(launcher.args, launcher.returncode, output, errors)


def _write_settings(folder):
    for name in ("bin", "home", "tmp"):
        (folder / name).mkdir()
    for name in ("host_key", "user_key"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name], check=True)
    (folder / "known_hosts").write_text(f"cluster {(folder / 'host_key.pub').read_text()}")
    (folder / "sshd_config").write_text(f"""
Port 22
Port {OTHER_PORT}
HostKey "{folder}/host_key"
AuthorizedKeysFile "{folder}/user_key.pub"
AuthenticationMethods publickey
StrictModes no
PermitUserRC no
PidFile none
SetEnv "HOME={folder}/home" "TMPDIR={folder}/tmp"
""")
    (folder / "ssh_config").write_text(f"""
Host alias-of-alpha
HostName alpha
Host *
HostKeyAlias cluster
UserKnownHostsFile "{folder}/known_hosts"
IdentityFile "{folder}/user_key"
IdentityAgent none
KexAlgorithms curve25519-sha256
""")
    real_ssh = shlex.join([shutil.which("ssh"), "-F", str(folder / "ssh_config")])
    (folder / "bin" / "ssh").write_text(f'#!/bin/sh\nexec {real_ssh} "$@"\n')
    (folder / "bin" / "ssh").chmod(0o755)
    (folder / "hostfile").write_bytes(
        "\ufeff# Ours\r\nalpha slots=1\r\n\r\n  beta\tslots=2  # The big one\r\n".encode()
    )


def _shut_down(host, server):
    for process in host.processes():  # The namespace is ours, and so is all that runs in it.
        with contextlib.suppress(ProcessLookupError):
            os.kill(process, signal.SIGKILL)
    server.wait()


@contextlib.contextmanager
def two_ssh_hosts(folder):
    """Skips the test where they cannot be made."""
    sshd = shutil.which("sshd", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
    if not (sshd and all(map(shutil.which, ("ssh", "unshare", "nsenter")))):
        needs.skip("hosts", "hosts that ssh can reach need OpenSSH's server and client, and util-linux")
    with hosts.two_hosts() as both, contextlib.ExitStack() as stack:
        _write_settings(folder)
        servers = []
        for name, host in zip(NAMES, both, strict=True):
            # As on Debian, a host's own name means loopback there.
            known = {other: "127.0.1.1" if other == name else it.address for other, it in zip(NAMES, both, strict=True)}
            names, log = folder / f"{name}.hosts", folder / f"{name}.log"
            lines = [f"{at} {other}" for other, at in known.items()]
            lines += [f"::ffff:{it.address} host{number}" for number, it in enumerate(both)]  # Or PyTorch warns.
            names.write_text("\n".join(["127.0.0.1 localhost", *lines, ""]))
            boot = ["unshare", "--uts", "--mount", "sh", "-c", _BOOT, "sh", name, names, sshd, folder / "sshd_config"]
            with log.open("w") as errors:
                server = subprocess.Popen(host.command(*boot), stdin=subprocess.DEVNULL, stdout=errors, stderr=errors)
            stack.callback(_shut_down, host, server)
            wait_until(lambda server=server, log=log: server.poll() is not None or "port 22." in log.read_text())
            if server.poll() is not None:
                needs.skip("hosts", f"cannot start sshd in a namespace: {log.read_text().strip()}")
            servers.append(server)
        yield Cluster(both, servers, folder)
