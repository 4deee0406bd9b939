"""Misclassification-aware adversarial training (Wang et al. 2020)."""

from typing import Any

from torch import nn

from lightning_modules.methods.attack_based import Regularized
from lightning_modules.methods.inherited import shows_inherited
from ra_blocks.attacks.losses import mart_loss


@shows_inherited
class MART(Regularized):
    """MART (Wang et al. 2020): adversarial training that gives misclassified images more weight.

    The loss is a boosted cross-entropy on attacked images, plus a KL term that is weighted by the doubt about
    the clean image. Batches have images (N, C, H, W) and labels (N,). `Method` has the details, and the logs.

    Args:
        beta: The weight of the KL term.

    Examples:
        >>> import lightning, timm, torch
        >>> from lightning_modules import MART
        >>> method = MART(timm.create_model("ra_wrn_tiny"), eps="8/255", beta=5, steps=2)
        >>> loader = torch.utils.data.DataLoader([(torch.rand(3, 8, 8), 1)] * 4, batch_size=4)
        >>> trainer = lightning.Trainer(max_epochs=1, enable_progress_bar=False, enable_model_summary=False)
        >>> trainer.fit(method, loader, loader)
        >>> method.adversary(method.eps).loss
        'ce'
    """

    formula = mart_loss

    def __init__(self, model: nn.Module, *, beta: float = 5.0, **options: Any) -> None:
        super().__init__(model, beta=beta, **options)
