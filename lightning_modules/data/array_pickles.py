"""Read CIFAR's pickles without running anything that they name."""

import io
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np

_NUMPY_NAMES = ("_reconstruct", "_frombuffer", "ndarray", "dtype")


class _Recorded:
    """Stands in for a NumPy object, and only remembers how the pickle would have built it."""

    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def to_array(self) -> np.ndarray:
        if self.state is None:  # Protocol 5 passes the buffer as an argument.
            data, dtype, shape, order = self.arguments
        else:
            _, shape, dtype, fortran, data = self.state
            order = "F" if fortran else "C"
        kind = np.dtype(dtype.arguments[0])
        if kind.kind not in "ui":
            raise pickle.UnpicklingError(f"it holds an array of {kind}")
        data = data.encode("latin1") if isinstance(data, str) else data
        return np.frombuffer(data, kind).reshape(shape, order=order)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Callable[..., object]:
        if module.partition(".")[0] == "numpy" and name in _NUMPY_NAMES:
            return _Recorded
        if (module, name) == ("_codecs", "encode"):  # How Python 3 writes bytes in protocol 2.
            return lambda text, _: text.encode("latin1")
        raise pickle.UnpicklingError(f"it would run {module}.{name}")


def read_array_pickle(data: bytes) -> dict[str, Any]:
    """A pickled dictionary of integer arrays and plain values, with text keys."""
    content = _Unpickler(io.BytesIO(data), encoding="latin1").load()
    content = {key.decode() if isinstance(key, bytes) else key: value for key, value in content.items()}
    return content | {key: value.to_array() for key, value in content.items() if isinstance(value, _Recorded)}
