"""Two hosts on this machine: network and host-name namespaces, joined by a veth pair with a rate limit."""

import ctypes
import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import torch

from integration.ranks import _CONTEXT

LINK = "veth0"
ADDRESSES = "192.0.2.1", "192.0.2.2"  # Reserved for examples. The namespaces have no way out in any case.
_PORTS = itertools.count(29500)


class Hosts:
    """Each host's namespaces last as long as one idle process. Nothing changes in this process's own."""

    def __init__(self, rate):
        self.rate, self._holders, self._started = rate, [], []
        self._folder = tempfile.TemporaryDirectory()

    def __enter__(self):
        try:
            self._connect()
        except (OSError, subprocess.CalledProcessError) as error:
            self.__exit__()
            pytest.skip(f"needs root, util-linux and iproute2 to make network namespaces: {error}")
        return self

    def __exit__(self, *_):
        for process in self._started:
            process.kill()
            process.join()
        for holder in self._holders:
            holder.communicate()  # Closing its input ends it.
        self._folder.cleanup()

    def _connect(self):
        for host in range(2):
            command = ["unshare", "--net", "--uts", "sh", "-c", f"hostname host{host} && echo ready && exec cat"]
            self._holders.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            if not self._holders[-1].stdout.readline():
                raise OSError("unshare failed")
        self.run(0, f"ip link add {LINK} type veth peer name {LINK} netns {self._holders[1].pid}")
        for host, address in enumerate(ADDRESSES):
            self.run(host, f"ip address add {address}/24 dev {LINK}")
            self.run(host, "ip link set lo up")
            self.run(host, f"ip link set {LINK} up")
            self.run(host, f"tc qdisc add dev {LINK} root tbf rate {self.rate} burst 128kb latency 200ms")

    def on(self, host):
        """The start of a command line that runs on `host`."""
        return ["nsenter", "--target", str(self._holders[host].pid), "--net", "--uts"]

    def run(self, host, line):
        subprocess.run([*self.on(host), *line.split()], check=True, capture_output=True)

    def start(self, function, *arguments, per_host=2):
        """Ranks that call `function`, with the environment that torchrun would give them. It returns their status."""
        port, world, ranks = next(_PORTS), 2 * per_host, []
        for rank in range(world):
            host, local = divmod(rank, per_host)
            variables = {"RANK": rank, "LOCAL_RANK": local, "GROUP_RANK": host, "WORLD_SIZE": world}
            variables |= {"LOCAL_WORLD_SIZE": per_host, "MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": port}
            variables |= {"TORCHELASTIC_RUN_ID": "hosts", "GLOO_SOCKET_IFNAME": LINK, "CUDA_VISIBLE_DEVICES": ""}
            log = Path(self._folder.name, f"{port}-{rank}")
            call = self._holders[host].pid, variables, log, function, arguments
            ranks.append((_CONTEXT.Process(target=_rank, args=call), log))
            ranks[-1][0].start()
            self._started.append(ranks[-1][0])
        return ranks


def outcomes(ranks, timeout=300):
    """Each rank's exit status and what it wrote to stderr."""
    deadline = time.monotonic() + timeout
    for process, _ in ranks:
        process.join(max(deadline - time.monotonic(), 0))
    return [(process.exitcode, log.read_text()) for process, log in ranks]


def finish(ranks):
    for status, errors in outcomes(ranks):
        assert status == 0, errors


def bytes_sent():
    """By this rank's host, as its kernel has counted them."""
    (line,) = (line for line in Path("/proc/thread-self/net/dev").read_text().splitlines() if LINK in line)
    return int(line.partition(":")[2].split()[8])


def _rank(holder, variables, log, function, arguments):
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
    for kind in ("net", "uts"):
        with open(f"/proc/{holder}/ns/{kind}") as namespace:
            # Python has os.setns only from 3.12 on.
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0, f"cannot enter the host's {kind} namespace"
    os.environ.update({name: str(value) for name, value in variables.items()})
    torch.set_num_threads(1)
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    sys.exit(function(*arguments))
