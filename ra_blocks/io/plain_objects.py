"""Plain data that training scripts save beside their weights, and PyTorch's restricted loader refuses.

Each name in a file is answered with a class of ours that does nothing but hold values.
"""

from contextlib import AbstractContextManager
from typing import Any

import torch


class Attributes:
    """Stands for an `argparse.Namespace`. The loader fills in its attributes."""


class Ignored:
    """Stands for a value that loading has no use for, such as a NumPy scalar."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def _empty_dictionary(*_: object) -> dict[Any, Any]:
    return {}


_IGNORED = (
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *("numpy.dtype", "numpy.ndarray", "datetime.datetime", "datetime.timedelta"),
    *(f"pathlib{inner}.{kind}Path" for inner in ("", "._local") for kind in ("Posix", "Windows")),
    *(f"builtins.{name}" for name in ("dict", "list", "int", "float", "range", "slice")),
    *("dill._dill._load_type", "dill._dill._create_array"),
)
_STAND_INS: dict[str, Any] = {
    **dict.fromkeys(("argparse.Namespace", "types.SimpleNamespace"), Attributes),
    "collections.defaultdict": _empty_dictionary,
    **dict.fromkeys(_IGNORED, Ignored),
}


def plain_objects_allowed() -> AbstractContextManager[None]:
    return torch.serialization.safe_globals([(stand_in, name) for name, stand_in in _STAND_INS.items()])
