"""FGSM-PGI (Jia et al. 2022): one attack step, from the perturbation that was kept for each image."""

import logging
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor, nn

from lightning_modules.methods.awp import Network
from lightning_modules.methods.inherited import shows_inherited
from lightning_modules.methods.prior import Prior, check_room, dataset_size
from lightning_modules.methods.single_step import SingleStep
from ra_blocks.attacks.classifier import forward_logits
from ra_blocks.attacks.guard import BATCHNORM_MODES, untouched
from ra_blocks.attacks.objectives import input_gradient
from ra_blocks.core.arguments import check_choice, check_int, check_number
from ra_blocks.evaluation import inputs as batches

if TYPE_CHECKING:
    from lightning_modules.data import ImageData

_KEY = "kept_perturbations"
_FEWEST_DISTINCT = 0.55  # Of an epoch's images. Drawing with replacement gives 63%.


@shows_inherited
class FGSMPGI(SingleStep):
    """FGSM with a prior-guided initialisation (Jia et al. 2022), in the form that they call FGSM-MEP.

    Each image's attack starts from a perturbation that was kept from its earlier epochs, and takes one step.
    The loss is the cross-entropy, plus the mean squared difference between the logits before and after that
    step. It is defined for Linf only, and makes 8 passes for each image.

    It has to know which images a batch holds, so a batch is (images, labels, indices), or a dictionary with
    the key `index`. `ImageData` gives those by itself, and `Indexed` adds them to a dataset of your own.
    The kept perturbations take 3 bytes for each pixel value of the training set, on each device and in each
    checkpoint. `Method` has the other details, and the logs.

    Args:
        step_ratio: The step in multiples of `eps`. `None` means 1.
        consistency: The weight of the difference between the logits.
        momentum: The share of an image's earlier gradients that is kept from one epoch to the next.
        reset_epochs: All perturbations are drawn afresh after each span of this many epochs.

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

    needs_indices = True

    def __init__(
        self,
        model: nn.Module,
        *,
        consistency: float = 10.0,
        momentum: float = 0.3,
        reset_epochs: int = 40,
        batchnorm: str = "batch",
        **options: Any,
    ) -> None:
        super().__init__(model, batchnorm=check_choice("batchnorm", batchnorm, BATCHNORM_MODES), **options)
        self.consistency = check_number("consistency", consistency)
        self.momentum = check_number("momentum", momentum, 0, 1)
        self.reset_epochs = check_int("reset_epochs", reset_epochs)
        self.prior: Prior | None = None
        """What is kept for each image, once training has begun."""
        self._indices: Tensor | None = None
        self._start: Tensor | None = None
        self._seen: int | None = None  # Counts the images, during the first epoch only.

    def check_training_data(self, data: "ImageData") -> None:
        """Also refuse `data` that has too many or too large images to keep a perturbation for each."""
        super().check_training_data(data)
        check_room((len(data.train_split), *data.train_split.image_shape))

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == TrainerFn.FITTING and not self.trainer.global_step:  # A new run may have other images.
            self.prior = None

    def _training_batch(self, batch: Any, *, may_wait: bool) -> tuple[Tensor, Tensor]:
        images, labels = super()._training_batch(batch, may_wait=may_wait)
        self._indices = self.indices_in(batch).to(images.device)
        if self.prior is None:
            self.prior, self._seen = Prior.empty(dataset_size(self.trainer.train_dataloader), images), 0
        if self._seen is not None:
            self._seen += len(images) * self.trainer.world_size
        self.prior = self.prior.ready_for(images, span=self.current_epoch // self.reset_epochs)
        if may_wait:
            self.prior.check(self._indices)
        return images, labels

    def indices_in(self, batch: Any) -> Tensor:
        """Each image's place in the training set, of shape (N,). Override it for a batch of another form."""
        return batches.indices_in(batch)

    def perturb(self, images: Tensor, labels: Tensor, eps: float, generator: torch.Generator) -> Tensor:
        """Attack `images` with `labels` at `eps`, and keep what their next attack will start from.

        An image that is new, or is attacked outside a training step, gets a random start from `generator`.
        """
        if self.prior is None or self._indices is None:  # Outside a training step, nothing is kept for long.
            prior, indices = Prior.empty(len(images), images), torch.arange(len(images), device=images.device)
        else:
            prior, indices = self.prior, self._indices
        self._indices = None
        kept, momenta = prior.look_up(indices, generator)
        images, change, step = images.detach(), eps * kept, self.step_at(eps) or eps

        def stepped(direction: Tensor) -> Tensor:
            return (images + (change + step * direction.sign()).clamp(-eps, eps)).clamp(0, 1)

        def objective(logits: Tensor) -> Tensor:
            return F.cross_entropy(logits, labels, reduction="none", label_smoothing=self.label_smoothing)

        self._start = (images + change).clamp(0, 1)
        with untouched(network := self._network("attack"), self.batchnorm):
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
        if self._trainer is not None and self.trainer.state.fn == TrainerFn.FITTING:
            self.prior = Prior(**checkpoint[_KEY]) if _KEY in checkpoint else None
