"""Callbacks for any `Method`, under `ra train` or a `Trainer` of your own."""

from lightning_modules.callbacks.averaging import WeightAveraging
from lightning_modules.callbacks.checkpoints import BestAndLast
from lightning_modules.callbacks.collapse import CollapseGuard
from lightning_modules.callbacks.speed import Speed

__all__ = ["BestAndLast", "CollapseGuard", "Speed", "WeightAveraging"]
