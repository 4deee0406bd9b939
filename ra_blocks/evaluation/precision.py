"""Verdicts in float32, while attacks keep the tensor cores that PyTorch was set to use."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch


class TF32(NamedTuple):
    """Where CUDA may round float32 to TensorFloat-32."""

    convolutions: bool
    matmul: bool


_outside: ContextVar[TF32] = ContextVar("outside", default=TF32(False, False))  # noqa: B039  It is immutable.


def _newer_switches() -> list[Any]:
    """The precision switches of PyTorch 2.9 and later. Reading an older switch raises if these disagree."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    return [cudnn.conv, cudnn.rnn, matmul] if hasattr(cudnn, "conv") else []


def _allowed() -> TF32:
    if switches := _newer_switches():
        return TF32(switches[0].fp32_precision == "tf32", switches[2].fp32_precision == "tf32")
    return TF32(torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32)


@contextmanager
def _allowing(tf32: TF32) -> Iterator[None]:
    """Set both generations of switches alike, so that the user's code can read either."""
    cudnn, switches = torch.backends.cudnn, _newer_switches()
    with ExitStack() as restore:
        for switch in [*switches, torch.backends.mkldnn.matmul] if switches else ():  # type: ignore[attr-defined]
            restore.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
        convolutions, matmul = True, "highest"  # The defaults, which a user of the newer ones has left alone.
        with suppress(RuntimeError):
            convolutions = cudnn.allow_tf32
        with suppress(RuntimeError):
            matmul = torch.get_float32_matmul_precision()
        restore.callback(setattr, cudnn, "allow_tf32", convolutions)
        restore.callback(torch.set_float32_matmul_precision, matmul)
        cudnn.allow_tf32 = tf32.convolutions
        torch.set_float32_matmul_precision("high" if tf32.matmul else "highest")
        for switch in switches[:2]:
            switch.fp32_precision = "tf32" if tf32.convolutions else "ieee"
        yield


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Switch off autocast and TensorFloat-32, and cuDNN's tuning, which each new batch size would repeat."""
    with ExitStack() as stack:
        if device.type == "cuda":
            stack.callback(_outside.reset, _outside.set(_allowed()))
            stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
            stack.enter_context(_allowing(TF32(False, False)))
            torch.backends.cudnn.benchmark = False
        stack.enter_context(torch.autocast(device.type, enabled=False))
        yield


def attacks_use_tf32() -> bool:
    """Whether `attack_precision` allows TensorFloat-32, which the verdicts never use."""
    return any(_outside.get())


def attack_precision() -> AbstractContextManager[None]:
    """Within `full_precision`, allow TensorFloat-32 again wherever it was allowed outside."""
    return _allowing(_outside.get()) if attacks_use_tf32() else nullcontext()
