"""The bytes that this process has put on the network, as Linux counts them for its TCP sockets.

DDP's all-reduces never pass through Python, so wrapping `torch.distributed` would miss them. This sees
everything that gloo sends. NCCL mostly uses other transports.
"""

import os
import socket
import stat
import struct
from contextlib import suppress

_BYTES_SENT_AT = 200  # tcpi_bytes_sent and tcpi_bytes_retrans, in Linux's struct tcp_info


def bytes_sent() -> int:
    total = 0
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                continue
            with socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as connection:
                info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_SENT_AT + 16)
            sent, sent_again = struct.unpack_from("QQ", info, _BYTES_SENT_AT)
            total += sent - sent_again
    return total
