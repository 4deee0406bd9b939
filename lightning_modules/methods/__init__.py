"""One LightningModule for each training method, with the optimiser and schedules that they take."""

from lightning_modules.methods.distillation import Distill
from lightning_modules.methods.fgsm_pgi import FGSMPGI
from lightning_modules.methods.method import Method, Natural
from lightning_modules.methods.multi_step import MART, SAT, TRADES
from lightning_modules.methods.optimizers import Optimizer
from lightning_modules.methods.schedules import CosineSchedule, CyclicSchedule, StepSchedule
from lightning_modules.methods.single_step import NFGSM, FastAT

__all__ = [
    "FGSMPGI",
    "MART",
    "NFGSM",
    "SAT",
    "TRADES",
    "CosineSchedule",
    "CyclicSchedule",
    "Distill",
    "FastAT",
    "Method",
    "Natural",
    "Optimizer",
    "StepSchedule",
]
