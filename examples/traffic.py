"""The bytes that this process has written to its TCP sockets, as Linux counts them.

DDP's all-reduces never pass through Python, so wrapping `torch.distributed` would miss them. This sees
everything that gloo sends. NCCL mostly uses other transports.
"""

import os
import socket
import stat
import struct
from contextlib import suppress

_TCP_INFO = struct.Struct("144xI52xQQ")  # tcpi_notsent_bytes, tcpi_bytes_sent and tcpi_bytes_retrans


def bytes_sent() -> int:
    total = 0
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                continue
            with socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as connection:
                info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
            queued, sent, sent_again = _TCP_INFO.unpack(info)
            total += queued + sent - sent_again  # what waits for a slow peer must not count towards the next step
    return total
