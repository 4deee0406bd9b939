"""One LightningModule for each training method, with the optimiser and schedules that they take."""

from lightning_modules.methods.fgsm_pgi import FGSMPGI
from lightning_modules.methods.mart import MART
from lightning_modules.methods.method import Method
from lightning_modules.methods.natural import Natural
from lightning_modules.methods.optimizers import Optimizer
from lightning_modules.methods.sat import SAT
from lightning_modules.methods.schedules import CosineSchedule, CyclicSchedule, StepSchedule
from lightning_modules.methods.single_step import NFGSM, FastAT
from lightning_modules.methods.trades import TRADES

__all__ = [
    "FGSMPGI",
    "MART",
    "NFGSM",
    "SAT",
    "TRADES",
    "CosineSchedule",
    "CyclicSchedule",
    "FastAT",
    "Method",
    "Natural",
    "Optimizer",
    "StepSchedule",
]
