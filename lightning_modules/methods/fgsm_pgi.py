"""FGSM-PGI (Jia et al. 2022): one attack step, from the perturbation that was kept for each image."""

import logging
import math
from collections.abc import Sequence, Sized
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import Subset

from lightning_modules.data import ImageData
from lightning_modules.methods.awp import Network
from lightning_modules.methods.method import Method, parse_step_ratio
from lightning_modules.methods.optimizers import OptimizerChoice
from lightning_modules.methods.schedules import ScheduleChoice
from lightning_modules.methods.single_step import check_linf
from lightning_modules.runtime.lightning_internals import is_fitting
from ra_blocks.attacks import Attack
from ra_blocks.attacks.classifier import forward_logits
from ra_blocks.attacks.objectives import input_gradient
from ra_blocks.core.arguments import check_choice, check_int, check_number
from ra_blocks.core.errors import InputError
from ra_blocks.core.guard import BATCHNORM_MODES, untouched
from ra_blocks.evaluation.inputs import indices_in

_KEY = "kept_perturbations"
_FEWEST_DISTINCT = 0.55  # Of an epoch's images. Drawing with replacement gives 63%.
_LEVELS = 120
"""A perturbation is kept in this many steps of the budget, which holds whole 255ths exactly at 8/255."""

_MOST_BYTES = 32 * 2**30


def _dataset_size(loader: object) -> int:
    """How many images the indices of a loader's batches can stand for."""
    dataset, size = getattr(loader, "dataset", None), 0
    while isinstance(dataset, Sized):  # A subset hands on the indices of the whole.
        size = max(size, len(dataset))
        dataset = dataset.dataset if isinstance(dataset, Subset) else None
    if not size:
        raise InputError("FGSM-PGI needs one training loader, whose dataset has a length. Or use n_fgsm.")
    return size


def _check_room(shape: Sequence[int]) -> None:
    """Refuse a training set of the shape (images, C, H, W) whose perturbations no device could hold."""
    if (needed := 3 * math.prod(shape)) > _MOST_BYTES:
        raise InputError(
            f"FGSM-PGI would keep {needed / 2**30:.0f} GiB of perturbations for {shape[0]:,} images. "
            "Use n_fgsm or fast_at, which keep none."
        )


class Prior(NamedTuple):
    """What FGSM-PGI keeps. Every process holds all of it, since each gets other images in each epoch.

    Attributes:
        perturbations: int8 (images, C, H, W), in `_LEVELS` steps of the budget.
        momenta: bfloat16, of the same shape.
        is_known: Which images have been seen within `span`.
        span: How often the perturbations have been drawn afresh.
    """

    perturbations: Tensor
    momenta: Tensor
    is_known: Tensor
    span: int = 0

    @classmethod
    def empty(cls, size: int, like: Tensor) -> "Prior":
        shape = (size, *like.shape[1:])
        _check_room(shape)
        dtypes = (torch.int8, torch.bfloat16)
        perturbations, momenta = (like.new_zeros(shape, dtype=dtype) for dtype in dtypes)
        return cls(perturbations, momenta, like.new_zeros(size, dtype=torch.bool))

    def ready_for(self, images: Tensor, span: int) -> "Prior":
        """On the device of `images`, and with nothing known from an earlier span."""
        if images.shape[1:] != self.perturbations.shape[1:]:
            raise InputError(
                f"FGSM-PGI has kept perturbations of the shape {list(self.perturbations.shape[1:])}, and "
                f"these images have {list(images.shape[1:])}. Train at one size, or use n_fgsm."
            )
        perturbations, momenta, is_known = (tensor.to(images.device) for tensor in self[:3])
        if span != self.span:
            is_known = torch.zeros_like(is_known)
        return Prior(perturbations, momenta, is_known, span)

    def check(self, indices: Tensor) -> None:
        """Refuse indices outside the training set. This makes the host wait for a GPU."""
        low, high = map(int, torch.aminmax(indices))
        if low < 0 or high >= len(self.is_known):
            raise InputError(
                f"A batch has indices from {low} to {high}, and the training set has {len(self.is_known)} "
                "images. Wrap the whole dataset in Indexed, as the last step before the DataLoader."
            )

    def look_up(self, indices: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """The perturbations in units of the budget, and the momenta. An unknown image gets random signs."""
        kept, is_known = self.perturbations[indices] / _LEVELS, self.is_known[indices]
        is_known = is_known.view(-1, *[1] * (kept.dim() - 1))
        coins = torch.randint(2, kept.shape, generator=generator, device=generator.device).to(kept.device)
        return kept.where(is_known, 2 * coins - 1), self.momenta[indices].float() * is_known

    def keep(self, indices: Tensor, perturbations: Tensor, momenta: Tensor, *, is_shared: bool) -> None:
        """With `is_shared`, every process must call this, with a batch of the same size."""
        parts = [indices, (perturbations * _LEVELS).round().to(torch.int8), momenta.to(torch.bfloat16)]
        indices, perturbations, momenta = map(_from_all, parts) if is_shared else parts
        # Where an image comes twice, the order of the writes must not decide which is kept.
        last = ((indices[:, None] == indices) * torch.arange(len(indices), device=indices.device)).amax(1)
        self.perturbations[indices], self.momenta[indices] = perturbations[last], momenta[last]
        self.is_known.index_fill_(0, indices, True)


def _from_all(part: Tensor) -> Tensor:
    parts = [
        torch.empty_like(part, memory_format=torch.contiguous_format) for _ in range(dist.get_world_size())
    ]
    dist.all_gather(parts, part.contiguous())
    return torch.cat(parts)


class FGSMPGI(Method):
    """FGSM with a prior-guided initialisation (Jia et al. 2022), in the form that they call FGSM-MEP.

    Each image's attack starts from a perturbation that was kept from its earlier epochs, and takes one step.
    The loss is the cross-entropy, plus the mean squared difference between the logits before and after that
    step. It is defined for Linf only, and makes 8 passes for each image.

    It has to know which images a batch holds, so a batch is (images, labels, indices), or a dictionary with
    the key `index`. `ImageData` gives those by itself, and `Indexed` adds them to a dataset of your own.
    The kept perturbations take 3 bytes for each pixel value of the training set, on each device and in each
    checkpoint. `Method` has the other details, and the logs.

    Args:
        consistency: The weight of the difference between the logits.
        momentum: The share of an image's earlier gradients that is kept from one epoch to the next.
        reset_epochs: All perturbations are drawn afresh after each span of this many epochs.
        step_ratio: The step in multiples of `eps`. `None` means 1.
        step_size: The step in pixel units, in place of `step_ratio`.
        batchnorm: The network's mode under attack. See `SAT`.
        model, eps, norm, optimizer, schedule, validation_attack, label_smoothing: See `Method`.
        eps_warmup_epochs, awp_gamma, awp_start_epoch, seed, lr, mean, std: See `Method`.

    Examples:
        >>> import lightning, timm, torch
        >>> from lightning_modules import FGSMPGI
        >>> from lightning_modules.data import Indexed
        >>> method = FGSMPGI(timm.create_model("ra_wrn_tiny"), eps="8/255")
        >>> loader = torch.utils.data.DataLoader(Indexed([(torch.rand(3, 8, 8), 1)] * 4), batch_size=4)
        >>> trainer = lightning.Trainer(max_epochs=2, enable_progress_bar=False, enable_model_summary=False)
        >>> trainer.fit(method, loader, loader)
        >>> method.prior.perturbations.shape
        torch.Size([4, 3, 8, 8])
    """

    is_single_step = needs_indices = True

    def __init__(
        self,
        model: nn.Module,
        *,
        consistency: float = 10.0,
        momentum: float = 0.3,
        reset_epochs: int = 40,
        step_ratio: float | None = None,
        step_size: float | str | None = None,
        batchnorm: str = "batch",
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
        self.step_ratio = parse_step_ratio(step_size, step_ratio, self.eps, norm)
        self.batchnorm = check_choice("batchnorm", batchnorm, BATCHNORM_MODES)
        self.consistency = check_number("consistency", consistency)
        self.momentum = check_number("momentum", momentum, 0, 1)
        self.reset_epochs = check_int("reset_epochs", reset_epochs)
        self.prior: Prior | None = None
        """What is kept for each image, once training has begun."""
        self._indices: Tensor | None = None
        self._start: Tensor | None = None
        self._seen: int | None = None  # Counts the images, during the first epoch only.

    def check_training_data(self, data: ImageData) -> None:
        """Also refuse `data` that has too many or too large images to keep a perturbation for each."""
        super().check_training_data(data)
        _check_room((len(data.train_split), *data.train_split.image_shape))

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit" and not self.trainer.global_step:  # A new run may have other images.
            self.prior = None

    def _training_batch(self, batch: Any, *, may_wait: bool) -> tuple[Tensor, Tensor]:
        images, labels = super()._training_batch(batch, may_wait=may_wait)
        self._indices = self.indices_in(batch).to(images.device)
        if self.prior is None:
            self.prior, self._seen = Prior.empty(_dataset_size(self.trainer.train_dataloader), images), 0
        if self._seen is not None:
            self._seen += len(images) * self.trainer.world_size
        self.prior = self.prior.ready_for(images, span=self.current_epoch // self.reset_epochs)
        if may_wait:
            self.prior.check(self._indices)
        return images, labels

    def indices_in(self, batch: Any) -> Tensor:
        """Each image's place in the training set, of shape (N,). Override it for a batch of another form."""
        return indices_in(batch)

    def perturb(self, images: Tensor, labels: Tensor, eps: float, generator: torch.Generator) -> Tensor:
        """Attack `images` with `labels` at `eps`, and keep what their next attack will start from.

        An image that is new, or is attacked outside a training step, gets a random start from `generator`.
        """
        if self.recovery_steps:
            self._start = self._indices = None
            return super().perturb(images, labels, eps, generator)
        if self.prior is None or self._indices is None:  # Outside a training step, nothing is kept for long.
            prior, indices = Prior.empty(len(images), images), torch.arange(len(images), device=images.device)
        else:
            prior, indices = self.prior, self._indices
        self._indices = None
        kept, momenta = prior.look_up(indices, generator)
        images, change, step = images.detach(), eps * kept, (self.step_ratio or 1) * eps

        def stepped(direction: Tensor) -> Tensor:
            return (images + (change + step * direction.sign()).clamp(-eps, eps)).clamp(0, 1)

        def objective(logits: Tensor) -> Tensor:
            return F.cross_entropy(logits, labels, reduction="none", label_smoothing=self.label_smoothing)

        self._start = (images + change).clamp(0, 1)
        with untouched(network := self._on_pixels(self.training_network), self.batchnorm):
            gradient = input_gradient(network, self._start, objective)[2].nan_to_num(0, 0, 0)
        # The authors divide by the batch's sum. Its mean does the same, whatever the size of the batch.
        momenta = gradient / gradient.abs().mean().clamp_min(1e-30) + self.momentum * momenta
        is_shared = prior is self.prior and self.trainer.world_size > 1
        prior.keep(indices, (stepped(momenta) - images) / (eps or 1), momenta, is_shared=is_shared)
        return stepped(gradient)

    def loss(
        self, model: Network, images: Tensor, adversarial: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The batch's mean loss for `labels`, and the logits that `model` gives for `adversarial`.

        `perturb` must just have made `adversarial` from `images`.
        """
        before = forward_logits(model, images if self._start is None else self._start)
        loss, logits = super().loss(model, images, adversarial, labels)
        return loss + self.consistency * F.mse_loss(logits.float(), before.float()), logits

    def on_train_epoch_end(self) -> None:
        super().on_train_epoch_end()
        seen, self._seen = self._seen, None
        if seen and self.prior is not None and self.trainer.is_global_zero:
            known = int(self.prior.is_known.sum())
            if known < _FEWEST_DISTINCT * min(seen, len(self.prior.is_known)):
                logging.getLogger("ra_blocks").warning(
                    "The epoch's %d images had only %d different indices, so they may share their "
                    "perturbations. Wrap the whole dataset in lightning_modules.data.Indexed.",
                    seen,
                    known,
                )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if self.prior is not None and "optimizer_states" in checkpoint:
            checkpoint[_KEY] = self.prior._asdict()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if is_fitting(self):
            self.prior = Prior(**checkpoint[_KEY]) if _KEY in checkpoint else None
