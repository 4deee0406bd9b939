"""Methods that attack with one step: Fast-AT (Wong et al. 2020) and N-FGSM (de Jorge et al. 2022)."""

from typing import Any

from torch import nn

from lightning_modules.methods.attack_based import AttackBased
from ra_blocks.attacks import PGD, Attack
from ra_blocks.attacks.pgd import NoisyFGSM
from ra_blocks.errors import InputError


class SingleStep(AttackBased):
    """Linf only. Such training can lose its multi-step robustness at once; see `CollapseGuard`."""

    def __init__(self, model: nn.Module, *, batchnorm: str = "train", **options: Any) -> None:
        super().__init__(model, batchnorm=batchnorm, **options)
        if self.norm != "Linf":
            raise InputError(
                f"{type(self).__name__} is defined for Linf only. For L2, use sat, trades or mart."
            )


class FastAT(SingleStep):
    """A uniform start and one projected step of 1.25·eps."""

    def __init__(self, model: nn.Module, *, step_ratio: float | None = 1.25, **options: Any) -> None:
        super().__init__(model, step_ratio=step_ratio, **options)
        self.adversary(self.eps)

    def adversary(self, eps: float) -> Attack:
        return PGD(eps, steps=1, step_size=self.step_at(eps), batchnorm=self.batchnorm)


class NFGSM(SingleStep):
    """Noise of `noise_ratio`·eps and one step of eps, with no projection."""

    def __init__(self, model: nn.Module, *, noise_ratio: float = 2.0, **options: Any) -> None:
        super().__init__(model, **options)
        self.noise_ratio = noise_ratio
        self.adversary(self.eps)

    def adversary(self, eps: float) -> Attack:
        step = self.step_at(eps) or eps
        return NoisyFGSM(eps, step_size=step, noise_ratio=self.noise_ratio, batchnorm=self.batchnorm)
