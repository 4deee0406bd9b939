"""Methods that attack with several steps, under any norm: SAT, TRADES and MART."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_modules.methods.awp import Network
from lightning_modules.methods.method import Method, parse_step_ratio
from lightning_modules.methods.optimizers import OptimizerChoice
from lightning_modules.methods.schedules import ScheduleChoice
from ra_blocks.attacks import APGD, PGD, Attack, TorchAttack, mart_loss, trades_loss
from ra_blocks.attacks.classifier import forward_logits
from ra_blocks.attacks.norms import Threat, parse_pixels
from ra_blocks.core.arguments import check_choice, check_mapping, check_number
from ra_blocks.core.errors import InputError


def _pgd(method: Any, eps: float, *, loss: str) -> PGD:
    """The attack of a `method` that keeps these settings as attributes."""
    return PGD(
        eps,
        norm=method.norm,
        batchnorm=method.batchnorm,
        steps=method.steps,
        step_size=method.step_ratio and method.step_ratio * eps,
        loss=loss,
        start=method.start,
        start_std=method.start_std,
    )


class SAT(Method):
    """Standard adversarial training (Madry et al. 2018): cross-entropy on attacked images.

    Batches have images (N, C, H, W) and labels (N,). `Method` has the details, and the logs.

    Args:
        attack: `"pgd"`, `"apgd"`, or a torchattacks class as in `"torchattacks.MIFGSM"`.
        attack_args: A torchattacks attack's own arguments, its steps among them.
        steps: The number of gradient steps of the training attack.
        step_size: The step in pixel units. Unless it is set, the step follows `eps`.
        step_ratio: The step in multiples of `eps`. `None` takes the attack's default.
        start: Where the training attack starts: `"uniform"` in the ball, `"gaussian"` or `"clean"`.
        start_std: The deviation of a Gaussian start, in pixel units.
        batchnorm: The network's mode under attack: `"eval"`, `"batch"` (batch statistics, running
            ones kept) or `"train"` (running statistics updated).
        model, eps, norm, optimizer, schedule, validation_attack, label_smoothing: See `Method`.
        eps_warmup_epochs, awp_gamma, awp_start_epoch, seed, lr, mean, std: See `Method`.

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
        steps: int = 10,
        step_size: float | str | None = None,
        step_ratio: float | None = None,
        start: str = "uniform",
        start_std: float | str = 0.001,
        batchnorm: str = "train",
        eps: float | str | None = None,
        norm: str = "Linf",
        optimizer: OptimizerChoice | None = None,
        schedule: ScheduleChoice | None = None,
        validation_attack: Attack | None = None,
        label_smoothing: float = 0.0,
        eps_warmup_epochs: float | str | None = None,
        awp_gamma: float = 0.0,
        awp_start_epoch: int = 0,
        seed: int | None = None,
        lr: float | None = None,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
    ) -> None:
        super().__init__(
            model,
            eps=eps,
            norm=norm,
            optimizer=optimizer,
            schedule=schedule,
            validation_attack=validation_attack,
            label_smoothing=label_smoothing,
            eps_warmup_epochs=eps_warmup_epochs,
            awp_gamma=awp_gamma,
            awp_start_epoch=awp_start_epoch,
            seed=seed,
            lr=lr,
            mean=mean,
            std=std,
        )
        self.attack, self.attack_args = str(attack), check_mapping("attack_args", attack_args or {})
        self.steps, self.step_ratio = steps, parse_step_ratio(step_size, step_ratio, self.eps, norm)
        self.start, self.start_std, self.batchnorm = start, parse_pixels("start_std", start_std), batchnorm
        self._check_attack()

    @property
    def has_foreign_attack(self) -> bool:
        return self.attack.startswith("torchattacks.")

    def _check_attack(self) -> None:
        """Refuse bad settings, and those that the attack would ignore, before the first batch."""
        _pgd(self, self.eps, loss="ce")
        if not self.has_foreign_attack:
            check_choice("attack", self.attack, ("pgd", "apgd", "torchattacks.NAME"))
            if self.attack_args:
                raise InputError(
                    f"attack_args are for torchattacks, and attack={self.attack!r} would ignore them."
                )
        elif self.steps != 10:
            raise InputError("A torchattacks attack takes its steps from attack_args, not from steps.")
        if self.attack != "pgd" and self.step_ratio is not None:
            raise InputError(
                f"attack={self.attack!r} sets its own step. Leave step_size and step_ratio at null."
            )
        SAT.adversary(self, self.eps)

    def check_run(self, epochs: float) -> None:
        """Also refuse a `start` that the attack would ignore, whatever the number of `epochs`."""
        super().check_run(epochs)
        if self.has_foreign_attack and self.start != "uniform":
            raise InputError(
                f"A torchattacks attack chooses its own start, so start={self.start} would go unused. "
                "Set start=uniform, which is the default."
            )

    def adversary(self, eps: float) -> Attack:
        """The training attack at the budget `eps`."""
        shared: dict[str, Any] = {"norm": self.norm, "batchnorm": self.batchnorm}
        if self.attack == "pgd":
            return _pgd(self, eps, loss="ce")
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


class TRADES(Method):
    """TRADES (Zhang et al. 2019): cross-entropy on clean images, plus a KL term that keeps outputs stable.

    PGD maximises the KL divergence between the outputs for the clean and the attacked image, and training
    minimises it. Batches have images (N, C, H, W) and labels (N,). `Method` has the details, and the logs.

    Args:
        beta: The weight of the KL term. A higher one trades clean accuracy for robustness.
        steps, step_size, step_ratio, start, start_std, batchnorm: Of the training attack. See `SAT`.
        model, eps, norm, optimizer, schedule, validation_attack, label_smoothing: See `Method`.
        eps_warmup_epochs, awp_gamma, awp_start_epoch, seed, lr, mean, std: See `Method`.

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

    def __init__(
        self,
        model: nn.Module,
        *,
        beta: float = 6.0,
        steps: int = 10,
        step_size: float | str | None = None,
        step_ratio: float | None = None,
        start: str = "gaussian",
        start_std: float | str = 0.001,
        batchnorm: str = "eval",
        eps: float | str | None = None,
        norm: str = "Linf",
        optimizer: OptimizerChoice | None = None,
        schedule: ScheduleChoice | None = None,
        validation_attack: Attack | None = None,
        label_smoothing: float = 0.0,
        eps_warmup_epochs: float | str | None = None,
        awp_gamma: float = 0.0,
        awp_start_epoch: int = 0,
        seed: int | None = None,
        lr: float | None = None,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
    ) -> None:
        super().__init__(
            model,
            eps=eps,
            norm=norm,
            optimizer=optimizer,
            schedule=schedule,
            validation_attack=validation_attack,
            label_smoothing=label_smoothing,
            eps_warmup_epochs=eps_warmup_epochs,
            awp_gamma=awp_gamma,
            awp_start_epoch=awp_start_epoch,
            seed=seed,
            lr=lr,
            mean=mean,
            std=std,
        )
        self.beta = check_number("beta", beta)
        self.steps, self.step_ratio = steps, parse_step_ratio(step_size, step_ratio, self.eps, norm)
        self.start, self.start_std, self.batchnorm = start, parse_pixels("start_std", start_std), batchnorm
        TRADES.adversary(self, self.eps)  # Refuse bad settings now, not at the first batch.

    def adversary(self, eps: float) -> Attack:
        """The training attack at the budget `eps`."""
        return _pgd(self, eps, loss="kl")

    def loss(
        self, model: Network, images: Tensor, adversarial: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The mean loss of `model` on `images` and `adversarial` for `labels`, and the attacked logits."""
        clean = forward_logits(model, images)
        logits, auxiliary = self._heads(model, adversarial, labels)
        loss = trades_loss(clean, logits, labels, beta=self.beta, label_smoothing=self.label_smoothing)
        return loss + auxiliary, logits


class MART(Method):
    """MART (Wang et al. 2020): adversarial training that gives misclassified images more weight.

    The loss is a boosted cross-entropy on attacked images, plus a KL term that is weighted by the doubt about
    the clean image. Batches have images (N, C, H, W) and labels (N,). `Method` has the details, and the logs.

    Args:
        beta: The weight of the KL term.
        steps, step_size, step_ratio, start, start_std, batchnorm: Of the training attack. See `SAT`.
        model, eps, norm, optimizer, schedule, validation_attack, label_smoothing: See `Method`.
        eps_warmup_epochs, awp_gamma, awp_start_epoch, seed, lr, mean, std: See `Method`.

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

    def __init__(
        self,
        model: nn.Module,
        *,
        beta: float = 5.0,
        steps: int = 10,
        step_size: float | str | None = None,
        step_ratio: float | None = None,
        start: str = "gaussian",
        start_std: float | str = 0.001,
        batchnorm: str = "eval",
        eps: float | str | None = None,
        norm: str = "Linf",
        optimizer: OptimizerChoice | None = None,
        schedule: ScheduleChoice | None = None,
        validation_attack: Attack | None = None,
        label_smoothing: float = 0.0,
        eps_warmup_epochs: float | str | None = None,
        awp_gamma: float = 0.0,
        awp_start_epoch: int = 0,
        seed: int | None = None,
        lr: float | None = None,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
    ) -> None:
        super().__init__(
            model,
            eps=eps,
            norm=norm,
            optimizer=optimizer,
            schedule=schedule,
            validation_attack=validation_attack,
            label_smoothing=label_smoothing,
            eps_warmup_epochs=eps_warmup_epochs,
            awp_gamma=awp_gamma,
            awp_start_epoch=awp_start_epoch,
            seed=seed,
            lr=lr,
            mean=mean,
            std=std,
        )
        self.beta = check_number("beta", beta)
        self.steps, self.step_ratio = steps, parse_step_ratio(step_size, step_ratio, self.eps, norm)
        self.start, self.start_std, self.batchnorm = start, parse_pixels("start_std", start_std), batchnorm
        MART.adversary(self, self.eps)  # Refuse bad settings now, not at the first batch.

    def adversary(self, eps: float) -> Attack:
        """The training attack at the budget `eps`."""
        return _pgd(self, eps, loss="ce")

    def loss(
        self, model: Network, images: Tensor, adversarial: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The mean loss of `model` on `images` and `adversarial` for `labels`, and the attacked logits."""
        clean = forward_logits(model, images)
        logits, auxiliary = self._heads(model, adversarial, labels)
        loss = mart_loss(clean, logits, labels, beta=self.beta, label_smoothing=self.label_smoothing)
        return loss + auxiliary, logits
