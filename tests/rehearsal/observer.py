"""Watches every operation on fake tensors: their devices, the host's waits and the bytes held."""

import re
import weakref
from collections import Counter
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import DynamicOutputShapeException
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
_COPIES = (aten._to_copy.default, aten.copy_.default)
_OUTS = ("out", "grad_input")


def moved_bytes(*trees):
    return sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in _tensors(*trees))


def _tensors(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


class Observer(TorchDispatchMode):
    """`phase` and `doing()` say where the product is. Faults are counted under them."""

    def __init__(self, doing, control):
        super().__init__()
        self.phase, self.doing, self._control = "set-up", doing, control
        self.faults = Counter()
        self.held = self.peak = 0
        self.groups = set()  # those that work on the device
        self._connected = set()  # each group with each collective that set-up has run on it
        self.moved = Counter()  # the bytes that each operation has read and written
        self._storages, self._inside = set(), False

    @contextmanager
    def one_kernel(self):
        """What happens in here takes no memory and moves no bytes."""
        self._inside = True
        yield
        self._inside = False

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operation.namespace == "prim":
            return operation(*args, **kwargs)
        inputs = _tensors(args, kwargs)
        if operation is aten._local_scalar_dense.default:
            if inputs[0].is_cuda:
                self._wait("reads a value")
            return 1.0
        try:
            result = operation(*args, **kwargs)
        except DynamicOutputShapeException:
            self._wait(f"needs the size of {operation}'s result")
            raise
        outputs = _tensors(result)
        on_device = any(tensor.is_cuda for tensor in inputs + outputs)
        on_host = [tensor for tensor in inputs + outputs if not tensor.is_cuda]
        if operation.namespace == "c10d":
            self._collective(operation, args, on_device)
        elif operation in _COPIES and on_device and on_host:
            if not (kwargs.get("non_blocking") or args[2:] == (True,)):
                self._wait("copies between host and device")
        elif on_device and any(tensor.dim() for tensor in on_host):
            self.faults[f"wrong device: {operation} is given a tensor on the CPU"] += 1
        if not self._inside:
            self.hold(outputs)
            if not (operation.is_view or re.search("empty|_unsafe_view", operation.__name__)):
                # An operand that is given as `out` is only written.
                read = args, {k: v for k, v in kwargs.items() if k not in _OUTS}
                self.moved[operation.overloadpacket.__name__] += moved_bytes(read, outputs)
        return result

    def hold(self, tree):
        for tensor in _tensors(tree):
            if tensor.is_cuda:
                self._hold(tensor.untyped_storage())

    def _wait(self, why):
        if self.phase == "actions":
            self.faults[f"host sync: it {why} while {self.doing()}"] += 1

    def _collective(self, operation, args, on_device):
        boxed = next(arg for arg in args if isinstance(arg, torch.ScriptObject))
        group = dist.ProcessGroup.unbox(boxed)
        if on_device == (group is self._control):
            self.faults[f"wrong device: {operation} on a group of the other back end"] += 1
        if on_device:
            self.groups.add(group.group_name)
            if self.phase == "set-up":
                self._connected.add((group.group_name, operation))
            elif (group.group_name, operation) not in self._connected:
                self.faults[f"not connected: set-up has not run {operation} on its group"] += 1

    def _hold(self, storage):
        if (key := storage._cdata) not in self._storages:
            self._storages.add(key)
            self.held += storage.nbytes()
            self.peak = max(self.peak, self.held)
            weakref.finalize(storage, self._release, key, storage.nbytes())

    def _release(self, key, size):
        self._storages.remove(key)
        self.held -= size
