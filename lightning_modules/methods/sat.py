"""Standard adversarial training (Madry et al. 2018)."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_modules.methods.attack_based import MultiStep
from lightning_modules.methods.inherited import shows_inherited
from ra_blocks.attacks import APGD, Attack, TorchAttack
from ra_blocks.attacks.norms import Threat
from ra_blocks.core.arguments import check_choice, check_mapping
from ra_blocks.core.errors import InputError

logger = logging.getLogger("ra_blocks")


@shows_inherited
class SAT(MultiStep):
    """Standard adversarial training (Madry et al. 2018): cross-entropy on attacked images.

    Batches have images (N, C, H, W) and labels (N,). `Method` has the details, and the logs.

    Args:
        attack: `"pgd"`, `"apgd"`, or a torchattacks class as in `"torchattacks.MIFGSM"`.
        attack_args: A torchattacks attack's own arguments, its steps among them.

    Examples:
        >>> import lightning, timm, torch
        >>> from lightning_modules import SAT
        >>> method = SAT(timm.create_model("ra_wrn_tiny"), eps="8/255", steps=2)
        >>> loader = torch.utils.data.DataLoader([(torch.rand(3, 8, 8), 1)] * 4, batch_size=4)
        >>> trainer = lightning.Trainer(max_epochs=1, enable_progress_bar=False, enable_model_summary=False)
        >>> trainer.fit(method, loader, loader)
        >>> round(method.adversary(method.eps).step * 255)
        8
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        attack: str = "pgd",
        attack_args: Mapping[str, Any] | None = None,
        start: str = "uniform",
        batchnorm: str = "train",
        **options: Any,
    ) -> None:
        super().__init__(model, start=start, batchnorm=batchnorm, **options)
        self.attack, self.attack_args = str(attack), check_mapping("attack_args", attack_args or {})
        self.has_foreign_attack = self.attack.startswith("torchattacks.")
        if not self.has_foreign_attack:
            check_choice("attack", attack, ("pgd", "apgd", "torchattacks.NAME"))
            if self.attack_args:
                raise InputError(
                    f"attack_args are for torchattacks, and attack={attack!r} would ignore them."
                )
        elif self.steps != 10:
            raise InputError("A torchattacks attack takes its steps from attack_args, not from steps.")
        elif self.start != "uniform":
            logger.warning(
                "A torchattacks attack chooses its own start, so start=%s is not used.", self.start
            )
        if self.attack != "pgd" and self.step_ratio is not None:
            raise InputError(f"attack={attack!r} sets its own step. Leave step_size and step_ratio at null.")
        self.adversary(self.eps)

    def adversary(self, eps: float) -> Attack:
        """The training attack at the budget `eps`."""
        shared: dict[str, Any] = {"norm": self.norm, "batchnorm": self.batchnorm}
        if self.attack == "pgd":
            return self.pgd(eps)
        if self.attack == "apgd":
            start = "random" if self.start == "uniform" else self.start
            return APGD(
                eps, steps=self.steps, start=start, start_std=self.start_std, early_stop=False, **shared
            )
        return TorchAttack(
            eps, name=self.attack.removeprefix("torchattacks."), args=self.attack_args, **shared
        )

    def perturb(self, images: Tensor, labels: Tensor, eps: float, generator: torch.Generator) -> Tensor:
        """Attack `images` with `labels` at `eps`, drawing from `generator`. The result is in the budget."""
        adversarial = super().perturb(images, labels, eps, generator)
        return Threat(eps, self.norm).project(adversarial, images) if self.has_foreign_attack else adversarial
