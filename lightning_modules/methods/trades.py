"""TRADES (Zhang et al. 2019)."""

from typing import Any

from torch import nn

from lightning_modules.methods.attack_based import Regularized
from ra_blocks.attacks.losses import trades_loss


class TRADES(Regularized):
    """Clean cross-entropy, plus `beta` times the KL divergence that the attack maximises."""

    attack_loss = "kl"
    formula = trades_loss

    def __init__(self, model: nn.Module, *, beta: float = 6.0, **options: Any) -> None:
        super().__init__(model, beta=beta, **options)
