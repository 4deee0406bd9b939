"""TRADES (Zhang et al. 2019)."""

from typing import Any

from torch import nn

from lightning_modules.methods.attack_based import Regularized
from lightning_modules.methods.inherited import shows_inherited
from ra_blocks.attacks.losses import trades_loss


@shows_inherited
class TRADES(Regularized):
    """TRADES (Zhang et al. 2019): cross-entropy on clean images, plus a KL term that keeps outputs stable.

    PGD maximises the KL divergence between the outputs for the clean and the attacked image, and training
    minimises it. Batches have images (N, C, H, W) and labels (N,). `Method` has the details, and the logs.

    Args:
        beta: The weight of the KL term. A higher one trades clean accuracy for robustness.

    Examples:
        >>> import lightning, timm, torch
        >>> from lightning_modules import TRADES
        >>> method = TRADES(timm.create_model("ra_wrn_tiny"), eps="8/255", beta=6, steps=2)
        >>> loader = torch.utils.data.DataLoader([(torch.rand(3, 8, 8), 1)] * 4, batch_size=4)
        >>> trainer = lightning.Trainer(max_epochs=1, enable_progress_bar=False, enable_model_summary=False)
        >>> trainer.fit(method, loader, loader)
        >>> method.adversary(method.eps).loss
        'kl'
    """

    attack_loss = "kl"
    formula = trades_loss

    def __init__(self, model: nn.Module, *, beta: float = 6.0, **options: Any) -> None:
        super().__init__(model, beta=beta, **options)
