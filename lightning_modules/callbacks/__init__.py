"""Callbacks for any `Method`, under `ra train` or a `Trainer` of your own."""

from lightning_modules.callbacks.averaging import WeightAveraging
from lightning_modules.callbacks.checkpoints import BestAndLast
from lightning_modules.callbacks.collapse import CollapseGuard

__all__ = ["BestAndLast", "CollapseGuard", "WeightAveraging"]
