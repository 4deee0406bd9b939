"""Callbacks for `ra train` or a `Trainer` of your own. `CollapseGuard` and `Speed` need a `Method`."""

from lightning_modules.callbacks.averaging import WeightAveraging
from lightning_modules.callbacks.checkpoints import BestAndLast
from lightning_modules.callbacks.collapse import CollapseGuard
from lightning_modules.callbacks.cost import TrainingCost
from lightning_modules.callbacks.speed import Speed
from lightning_modules.callbacks.validation import RobustValidation
from lightning_modules.methods.progress import Relax

__all__ = [
    "BestAndLast",
    "CollapseGuard",
    "Relax",
    "RobustValidation",
    "Speed",
    "TrainingCost",
    "WeightAveraging",
]
