"""Adversarial training under Lightning. Each name is imported on first use, so `ra --help` stays quick."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_modules.commands import evaluate_saved, search, sweep, train
    from lightning_modules.methods import FGSMPGI, MART, NFGSM, SAT, TRADES, Distill, FastAT, Method, Natural

__all__ = [
    "FGSMPGI",
    "MART",
    "NFGSM",
    "SAT",
    "TRADES",
    "Distill",
    "FastAT",
    "Method",
    "Natural",
    "evaluate_saved",
    "search",
    "sweep",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = "commands" if name.islower() else "methods"
    return getattr(importlib.import_module(f"lightning_modules.{home}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
