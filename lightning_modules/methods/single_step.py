"""Methods that attack with one step: Fast-AT (Wong et al. 2020) and N-FGSM (de Jorge et al. 2022)."""

from collections.abc import Sequence

from torch import nn

from lightning_modules.methods.method import Method, parse_step_ratio
from lightning_modules.methods.optimizers import OptimizerChoice
from lightning_modules.methods.schedules import ScheduleChoice
from ra_blocks.attacks import PGD, Attack
from ra_blocks.attacks.pgd import NoisyFGSM
from ra_blocks.core.errors import InputError


def check_linf(method: Method) -> None:
    if method.norm != "Linf":
        raise InputError(
            f"{type(method).__name__} is defined for Linf only. For {method.norm}, use sat, trades or mart."
        )


class FastAT(Method):
    """Fast adversarial training (Wong et al. 2020): a uniform random start and one projected step.

    It is defined for Linf only, and can lose its multi-step robustness at once; see `CollapseGuard`.
    Batches have images (N, C, H, W) and labels (N,). `Method` has the details, and the logs.

    Args:
        step_ratio: The step in multiples of `eps`.
        step_size: The step in pixel units, in place of `step_ratio`.
        start: That of `PGD`. The authors' is `"uniform"` on CIFAR-10, and `"unclipped"` on MNIST.
        batchnorm: The network's mode under attack. See `SAT`.
        model, eps, norm, optimizer, schedule, validation_attack, label_smoothing: See `Method`.
        eps_warmup_epochs, awp_gamma, awp_start_epoch, seed, lr, mean, std: See `Method`.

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

    is_single_step = True

    def __init__(
        self,
        model: nn.Module,
        *,
        step_ratio: float | None = 1.25,
        step_size: float | str | None = None,
        start: str = "uniform",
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
        check_linf(self)
        self.step_ratio, self.batchnorm = parse_step_ratio(step_size, step_ratio, self.eps, norm), batchnorm
        self.start = start
        FastAT.adversary(self, self.eps)  # Refuse bad settings now, not at the first batch.

    def adversary(self, eps: float) -> Attack:
        """The training attack at the budget `eps`."""
        step = self.step_ratio and self.step_ratio * eps
        return PGD(eps, steps=1, step_size=step, start=self.start, batchnorm=self.batchnorm)


class NFGSM(Method):
    """N-FGSM (de Jorge et al. 2022): strong uniform noise and one step, with no projection.

    It is defined for Linf only. Its training images can lie further than `eps` from the clean ones.
    Batches have images (N, C, H, W) and labels (N,). `Method` has the details, and the logs.

    Args:
        noise_ratio: The noise's half-width in multiples of `eps`.
        step_ratio: The step in multiples of `eps`. `None` means 1.
        step_size: The step in pixel units, in place of `step_ratio`.
        batchnorm: The network's mode under attack. See `SAT`.
        model, eps, norm, optimizer, schedule, validation_attack, label_smoothing: See `Method`.
        eps_warmup_epochs, awp_gamma, awp_start_epoch, seed, lr, mean, std: See `Method`.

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

    is_single_step = True

    def __init__(
        self,
        model: nn.Module,
        *,
        noise_ratio: float = 2.0,
        step_ratio: float | None = None,
        step_size: float | str | None = None,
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
        check_linf(self)
        self.step_ratio, self.batchnorm = parse_step_ratio(step_size, step_ratio, self.eps, norm), batchnorm
        self.noise_ratio = noise_ratio
        NFGSM.adversary(self, self.eps)  # Refuse bad settings now, not at the first batch.

    def adversary(self, eps: float) -> Attack:
        """The training attack at the budget `eps`."""
        step = (self.step_ratio or 1) * eps
        return NoisyFGSM(eps, step_size=step, noise_ratio=self.noise_ratio, batchnorm=self.batchnorm)
