"""For work in a child process, which can be killed when it hangs."""

import ctypes
import signal
import socket
import struct

_PR_SET_PDEATHSIG = 1


def socket_pair(timeout: float) -> tuple[socket.socket, socket.socket]:
    """Reads and writes on the first end fail after `timeout`, so a frozen process cannot hold a thread for ever."""
    ours, theirs = socket.socketpair()
    timeval = struct.pack("ll", *divmod(int(timeout * 1e6), 1_000_000))
    ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, timeval)
    ours.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeval)
    return ours, theirs


def die_with_parent() -> None:
    """Or rather with the thread that started this process, unless that has ended already."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
