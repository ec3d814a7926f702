"""Delays the frames between two cables, for kernels that have no netem.

Its arguments are the file that holds the delay, and the two cables. It runs until it is killed.
"""

import mmap
import queue
import socket
import sys
import threading
import time

_ALL_PROTOCOLS = 3
_SOL_PACKET = 263
_PACKET_VNET_HDR = 15  # frames keep their offloaded checksums and segmentation
_PACKET_IGNORE_OUTGOING = 23
_SO_RCVBUFFORCE = 33
_BUFFER_BYTES = 2**26
_LARGEST_FRAME = 2**17


def delay_in(path: str) -> memoryview:
    """One number of seconds, which all processes that open this file share."""
    with open(path, "r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 8)).cast("d")


class Relay:
    def __init__(self, path: str, *cables: str) -> None:
        self._delay_s = delay_in(path)
        ends = [_open(cable) for cable in cables]
        for source, target in (ends, ends[::-1]):
            frames: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()
            threading.Thread(target=self._take, args=(source, frames), daemon=True).start()
            threading.Thread(target=self._give, args=(target, frames), daemon=True).start()

    def _take(self, source: socket.socket, frames: queue.SimpleQueue[tuple[float, bytes]]) -> None:
        while True:
            frame = source.recv(_LARGEST_FRAME)
            frames.put((time.monotonic() + self._delay_s[0], frame))

    def _give(self, target: socket.socket, frames: queue.SimpleQueue[tuple[float, bytes]]) -> None:
        while True:
            due, frame = frames.get()
            time.sleep(max(0.0, due - time.monotonic()))
            target.send(frame)


def _open(cable: str) -> socket.socket:
    end = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
    end.setsockopt(_SOL_PACKET, _PACKET_VNET_HDR, 1)
    end.setsockopt(_SOL_PACKET, _PACKET_IGNORE_OUTGOING, 1)
    end.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _BUFFER_BYTES)
    end.bind((cable, _ALL_PROTOCOLS))
    return end


if __name__ == "__main__":
    Relay(*sys.argv[1:])
    threading.Event().wait()
