"""Methods that attack with one step: Fast-AT (Wong et al. 2020) and N-FGSM (de Jorge et al. 2022)."""

from typing import Any

from torch import nn

from lightning_modules.methods.attack_based import AttackBased
from lightning_modules.methods.inherited import shows_inherited
from ra_blocks.attacks import PGD, Attack
from ra_blocks.attacks.pgd import NoisyFGSM
from ra_blocks.core.errors import InputError


class SingleStep(AttackBased):
    """Linf only. Such training can lose its multi-step robustness at once; see `CollapseGuard`."""

    is_single_step = True

    def __init__(self, model: nn.Module, *, batchnorm: str = "train", **options: Any) -> None:
        super().__init__(model, batchnorm=batchnorm, **options)
        if self.norm != "Linf":
            raise InputError(
                f"{type(self).__name__} is defined for Linf only. For {self.norm}, use sat, trades or mart."
            )


@shows_inherited
class FastAT(SingleStep):
    """Fast adversarial training (Wong et al. 2020): a uniform random start and one projected step.

    It is defined for Linf only, and can lose its multi-step robustness at once; see `CollapseGuard`.
    Batches have images (N, C, H, W) and labels (N,). `Method` has the details, and the logs.

    Args:
        step_ratio: The step in multiples of `eps`.

    Examples:
        >>> import lightning, timm, torch
        >>> from lightning_modules import FastAT
        >>> method = FastAT(timm.create_model("ra_wrn_tiny"), eps="8/255")
        >>> loader = torch.utils.data.DataLoader([(torch.rand(3, 8, 8), 1)] * 4, batch_size=4)
        >>> trainer = lightning.Trainer(max_epochs=1, enable_progress_bar=False, enable_model_summary=False)
        >>> trainer.fit(method, loader, loader)
        >>> round(method.adversary(method.eps).step * 255)
        10
    """

    def __init__(self, model: nn.Module, *, step_ratio: float | None = 1.25, **options: Any) -> None:
        super().__init__(model, step_ratio=step_ratio, **options)
        self.adversary(self.eps)

    def adversary(self, eps: float) -> Attack:
        """The training attack at the budget `eps`."""
        return PGD(eps, steps=1, step_size=self.step_at(eps), batchnorm=self.batchnorm)


@shows_inherited
class NFGSM(SingleStep):
    """N-FGSM (de Jorge et al. 2022): strong uniform noise and one step, with no projection.

    It is defined for Linf only. Its training images can lie further than `eps` from the clean ones.
    Batches have images (N, C, H, W) and labels (N,). `Method` has the details, and the logs.

    Args:
        noise_ratio: The noise's half-width in multiples of `eps`.
        step_ratio: The step in multiples of `eps`. `None` means 1.

    Examples:
        >>> import lightning, timm, torch
        >>> from lightning_modules import NFGSM
        >>> method = NFGSM(timm.create_model("ra_wrn_tiny"), eps="8/255")
        >>> loader = torch.utils.data.DataLoader([(torch.rand(3, 8, 8), 1)] * 4, batch_size=4)
        >>> trainer = lightning.Trainer(max_epochs=1, enable_progress_bar=False, enable_model_summary=False)
        >>> trainer.fit(method, loader, loader)
        >>> method.adversary(method.eps).noise_ratio
        2.0
    """

    def __init__(self, model: nn.Module, *, noise_ratio: float = 2.0, **options: Any) -> None:
        super().__init__(model, **options)
        self.noise_ratio = noise_ratio
        self.adversary(self.eps)

    def adversary(self, eps: float) -> Attack:
        """The training attack at the budget `eps`."""
        step = self.step_at(eps) or eps
        return NoisyFGSM(eps, step_size=step, noise_ratio=self.noise_ratio, batchnorm=self.batchnorm)
