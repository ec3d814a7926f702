"""Carries a rank's file to rank 0, one block at a time.

Rank 0 asks for each block, so it never holds more than one, and a failure on its disk ends the
transfer at once.
"""

import errno
import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from trainer.hub.tensor_files import write_blocks
from trainer.parallel.world import World
from trainer.planning.memory.hosts import SENT_BLOCK_BYTES

BLOCK_BYTES = SENT_BLOCK_BYTES


def send_file(world: World, blocks: Iterable[memoryview]) -> None:
    """Send the blocks to rank 0, which calls `receive_file`. The checksum follows the last one."""
    digest = hashlib.sha256()
    for block in _bounded(blocks):
        if not _receive_number(world, 0):
            return
        world.doing("sending its part of a checkpoint to the first host")
        digest.update(block)
        _send_number(world, len(block), 0)
        dist.send(torch.frombuffer(block, dtype=torch.uint8), 0, world.control)
    if _receive_number(world, 0):
        _send_number(world, 0, 0)
        dist.send_object_list([digest.hexdigest()], 0, world.control)


def receive_file(world: World, sender: int, path: Path) -> dict[str, Any]:
    """Write what `sender` sends, and return the file's size and checksum."""
    sent_digest: list[Any] = [None]

    def blocks() -> Iterator[memoryview]:
        while True:
            _send_number(world, 1, sender)
            if not (size := _receive_number(world, sender)):
                break
            block = torch.empty(size, dtype=torch.uint8)
            dist.recv(block, sender, world.control)
            world.doing(f"writing {path}")
            yield block.numpy().data
        dist.recv_object_list(sent_digest, sender, world.control)

    try:
        written = write_blocks(path, blocks())
    except OSError:
        if not sent_digest[0]:
            decline_file(world, sender)
        raise
    if written["sha256"] != sent_digest[0]:
        raise OSError(errno.EIO, f"{os.strerror(errno.EIO)} on the way from rank {sender}")
    return written


def decline_file(world: World, sender: int) -> None:
    """Let `sender` return without sending the rest."""
    _send_number(world, 0, sender)


def _bounded(blocks: Iterable[memoryview]) -> Iterator[memoryview]:
    for block in blocks:
        for start in range(0, len(block), BLOCK_BYTES):
            yield block[start : start + BLOCK_BYTES]


def _send_number(world: World, number: int, peer: int) -> None:
    dist.send(torch.tensor([number]), peer, world.control)


def _receive_number(world: World, peer: int) -> int:
    box = torch.zeros(1, dtype=torch.int64)
    dist.recv(box, peer, world.control)
    return int(box)
