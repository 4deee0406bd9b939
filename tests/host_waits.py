"""Counts where the host would wait for a GPU, by following what depends on a network's weights."""

import contextlib

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

_NEED_VALUES = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "bincount"}


class _Operations(TorchDispatchMode):
    def __init__(self, weights):
        super().__init__()
        self.on_device, self.waits = WeakIdKeyDictionary(dict.fromkeys(weights)), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        found, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        if any(t in self.on_device for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)):
            indices = args[1] if name in ("index", "index_put_", "index_put") else ()
            self.waits += name in _NEED_VALUES or any(
                i is not None and i.dtype == torch.bool for i in indices
            )
            self.on_device.update({t: None for t in tree_leaves(found) if isinstance(t, torch.Tensor)})
        return found


class _Copies(TorchFunctionMode):
    def __init__(self, operations):
        super().__init__()
        self.operations = operations

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func not in (torch.Tensor.cpu, torch.Tensor.tolist) or args[0] not in self.operations.on_device:
            return func(*args, **kwargs or {})
        self.operations.waits += 1
        del self.operations.on_device[copy := args[0].clone()]
        return func(copy)


@contextlib.contextmanager
def counting_waits(model):
    """Gives an object whose `waits` is the count so far."""
    with _Operations(model.parameters()) as operations, _Copies(operations):
        yield operations
