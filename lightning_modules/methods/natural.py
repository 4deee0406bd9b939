"""Training without an adversary."""

from lightning_modules.methods.inherited import shows_inherited
from lightning_modules.methods.method import Method


@shows_inherited
class Natural(Method):
    """Ordinary training, with cross-entropy on clean images. It is the baseline for the other methods.

    Batches have images (N, C, H, W) and labels (N,). `Method` has the details, and the logs. The best
    checkpoint is the one with the highest clean accuracy.

    Args:
        eps: The budget of the validation attack, as a number or as text such as `"8/255"`.

    Examples:
        >>> import lightning, timm, torch
        >>> from lightning_modules import Natural
        >>> method = Natural(timm.create_model("ra_wrn_tiny"), eps="8/255")
        >>> loader = torch.utils.data.DataLoader([(torch.rand(3, 8, 8), 1)] * 4, batch_size=4)
        >>> trainer = lightning.Trainer(max_epochs=1, enable_progress_bar=False, enable_model_summary=False)
        >>> trainer.fit(method, loader, loader)
        >>> method.monitor in trainer.callback_metrics
        True
    """

    monitor = "val_clean_accuracy"
