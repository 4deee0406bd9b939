"""Running a model while its torch functions are intercepted, which changes nothing in the model."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

is_watched: ContextVar[bool] = ContextVar("is_watched", default=False)
"""While it is set, the model itself must run, and no faster copy of it."""


@contextmanager
def watching(mode: TorchFunctionMode) -> Iterator[None]:
    token = is_watched.set(True)
    try:
        # Asking for a stance would import the compiler, which takes seconds.
        with (
            torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext(),
            mode,
        ):
            yield
    finally:
        is_watched.reset(token)


def function_name(function: Any) -> tuple[str, bool]:
    """One name for a function, its method, its operator and its ATen form, and whether it works in place."""
    name = getattr(function, "__name__", "").partition(".")[0]
    if name == "__get__":  # A property, such as `data`.
        name = getattr(function.__self__, "__name__", "")
    if name in ("__imul__", "__iadd__", "__isub__", "__idiv__", "__itruediv__", "__ifloordiv__"):
        return name[3:-2], True
    return name.strip("_").removeprefix("special_"), name.endswith("_") and not name.endswith("__")
