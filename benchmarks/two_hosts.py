"""Two network namespaces with a limited link between them. Making them needs root and iproute2."""

import ctypes
import fcntl
import os
import select
import struct
import subprocess
import threading
import time
import uuid
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any
from unittest import mock

import torch.distributed as dist

from specfx.ir.comm.channel import channel_of
from specfx.ir.comm.groups import Group

_INTERFACE, _MTU = "link0", 60000
_TUNSETIFF, _TUN_WITHOUT_HEADERS = 0x400454CA, 0x1001


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True, capture_output=True)


@contextmanager
def inside(host: str) -> Iterator[None]:
    """For this thread, and for the threads and sockets that it makes meanwhile."""

    def enter(file: Any) -> None:
        if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), 0):
            raise OSError(ctypes.get_errno(), "setns")

    with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{host}") as away:
        enter(away)
        try:
            yield
        finally:
            enter(home)


@contextmanager
def two_hosts(megabits: int, delay: float = 0) -> Iterator[list[str]]:
    """Their names. Each packet takes `delay` seconds more."""
    hosts = [f"specfx-{uuid.uuid4().hex[:8]}" for _ in range(2)]
    with ExitStack() as cleanup:
        for host in hosts:
            _run(f"ip netns add {host}")
            cleanup.callback(_run, f"ip netns delete {host}")
        if delay:
            cleanup.enter_context(_delaying(hosts, delay))
        else:
            ends = [f"name {_INTERFACE} netns {host}" for host in hosts]
            _run(f"ip link add {ends[0]} type veth peer {ends[1]}")
        for number, host in enumerate(hosts, 1):
            _run(f"ip -n {host} address add 192.0.2.{number}/24 dev {_INTERFACE}")
            _run(f"ip -n {host} link set {_INTERFACE} mtu {_MTU} up")
            _run(f"ip -n {host} link set lo up")
            limit = f"tbf rate {megabits}mbit burst {2 * _MTU} latency 200ms"
            _run(f"tc -n {host} qdisc add dev {_INTERFACE} root {limit}")
        yield hosts


@contextmanager
def _delaying(hosts: Sequence[str], delay: float) -> Iterator[None]:
    """A thread holds each packet back, since not every kernel has netem."""
    ends, is_over = [], threading.Event()
    for host in hosts:
        with inside(host):
            ends.append(os.open("/dev/net/tun", os.O_RDWR))
            request = struct.pack("16sH22x", _INTERFACE.encode(), _TUN_WITHOUT_HEADERS)
            fcntl.ioctl(ends[-1], _TUNSETIFF, request)

    def relay() -> None:
        held = deque[tuple[float, int, bytes]]()
        while not is_over.is_set():
            patience = max(0, held[0][0] - time.monotonic()) if held else 0.1
            for end in select.select(ends, [], [], patience)[0]:
                packet = os.read(end, 2 * _MTU)
                held.append((time.monotonic() + delay, sum(ends) - end, packet))
            while held and held[0][0] <= time.monotonic():
                with suppress(OSError):  # the other end is not up yet
                    os.write(*held.popleft()[1:])

    (thread := threading.Thread(target=relay)).start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()
        for end in ends:
            os.close(end)


def group_across(hosts: Sequence[str], timeout: float = 120) -> Group:
    """A group of both ranks of the world, whose sockets are on one host each."""
    with inside(hosts[dist.get_rank()]), mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME=_INTERFACE):
        group = Group(dist.new_group(timeout=timedelta(seconds=timeout)).group_name)
        channel_of(group).barrier("the start")  # where the ranks compare their hosts
    return group
