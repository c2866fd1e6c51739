"""A long, narrow link between two network namespaces. Needs root and iproute2.

Each end is a TUN device with a token bucket. Threads carry the packets across after a delay, since
not every kernel has netem. So TCP sees the whole round trip, handshakes and slow start included.
"""

import contextlib
import fcntl
import os
import queue
import struct
import subprocess
import threading
import time

NEAR, FAR = "10.77.0.1", "10.77.0.2"
BURSTS = {"100mbit": "128kb", "1gbit": "1mb"}

_TUNSETIFF, _TUNSETOFFLOAD = 0x400454CA, 0x400454D0
_TUN_WITH_HEADERS = 0x0001 | 0x1000 | 0x4000  # IFF_TUN, IFF_NO_PI and IFF_VNET_HDR.
_WHOLE_SEGMENTS = 0x1 | 0x2  # TUN_F_CSUM and TUN_F_TSO4: up to 64 KiB cross at once.


def sh(command):
    subprocess.run(command.split(), check=True)


@contextlib.contextmanager
def link(round_trip):
    """Yields the names of the near and far namespaces. The threads last as long as the process."""
    spaces = [f"jdelta-{side}-{os.getpid()}" for side in ("near", "far")]
    with contextlib.ExitStack() as stack:
        ends = []
        for space, address in zip(spaces, (NEAR, FAR), strict=True):
            sh(f"ip netns add {space}")
            stack.callback(sh, f"ip netns del {space}")
            ends.append(_end(space, address))
        for source, sink in (ends, ends[::-1]):
            on_the_way = queue.SimpleQueue()
            for job in ((_send, source, on_the_way, round_trip / 2), (_deliver, on_the_way, sink)):
                threading.Thread(target=job[0], args=job[1:], daemon=True).start()
        yield spaces


def limit(spaces, rate):
    for space in spaces:
        bucket = f"tbf rate {rate} burst {BURSTS[rate]} latency 50ms"
        sh(f"tc -n {space} qdisc replace dev wan root {bucket}")


def _end(space, address):
    end, name = os.open("/dev/net/tun", os.O_RDWR), f"jdelta{os.getpid()}"
    fcntl.ioctl(end, _TUNSETIFF, struct.pack("16sH", name.encode(), _TUN_WITH_HEADERS))
    fcntl.ioctl(end, _TUNSETOFFLOAD, _WHOLE_SEGMENTS)
    sh(f"ip link set {name} netns {space} name wan")
    for command in (f"addr add {address}/30 dev wan", "link set wan up", "link set lo up"):
        sh(f"ip -n {space} {command}")
    return end


def _send(source, on_the_way, delay):
    with contextlib.suppress(OSError):  # The device goes with its namespace.
        while packet := os.read(source, 1 << 17):
            on_the_way.put((time.monotonic() + delay, packet))


def _deliver(on_the_way, sink):
    while True:
        due, packet = on_the_way.get()
        if (early := due - time.monotonic()) > 0:
            time.sleep(early)
        with contextlib.suppress(OSError):  # The other end is not up yet, or is gone.
            os.write(sink, packet)
