"""Misclassification-aware adversarial training (Wang et al. 2020)."""

from typing import Any

from torch import Tensor, nn

from lightning_modules.methods.attack_based import MultiStep
from lightning_modules.methods.awp import Network
from lightning_modules.methods.losses import mart_loss
from ra_blocks.arguments import check_number


class MART(MultiStep):
    """Boosted cross-entropy, plus `beta` times a KL term that favours misclassified images."""

    def __init__(
        self,
        model: nn.Module,
        *,
        beta: float = 5.0,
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
        return mart_loss(clean, logits, labels, beta=self.beta, label_smoothing=self.label_smoothing), logits
