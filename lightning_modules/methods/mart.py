"""Misclassification-aware adversarial training (Wang et al. 2020)."""

from typing import Any

from torch import nn

from lightning_modules.methods.attack_based import Regularized
from ra_blocks.attacks.losses import mart_loss


class MART(Regularized):
    """Boosted cross-entropy, plus `beta` times a KL term that favours misclassified images."""

    formula = mart_loss

    def __init__(self, model: nn.Module, *, beta: float = 5.0, **options: Any) -> None:
        super().__init__(model, beta=beta, **options)
