"""TRADES (Zhang et al. 2019)."""

from typing import Any

from torch import Tensor, nn

from lightning_modules.methods.attack_based import MultiStep
from lightning_modules.methods.awp import Network
from lightning_modules.methods.losses import trades_loss
from ra_blocks.arguments import check_number


class TRADES(MultiStep):
    """Clean cross-entropy, plus `beta` times the KL divergence that the attack maximises."""

    attack_loss = "kl"

    def __init__(
        self,
        model: nn.Module,
        *,
        beta: float = 6.0,
        start: str = "gaussian",
        batchnorm: str = "eval",
        **options: Any,
    ) -> None:
        super().__init__(model, start=start, batchnorm=batchnorm, **options)
        self.beta = check_number("beta", beta)

    def loss(
        self, model: Network, images: Tensor, adversarial: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        clean, logits = model(images), model(adversarial)
        return trades_loss(
            clean, logits, labels, beta=self.beta, label_smoothing=self.label_smoothing
        ), logits
