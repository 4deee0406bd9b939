"""The LightningModule under every training method."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import torch
import torch.distributed as dist
from lightning import Callback
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor, nn
from torchmetrics import MeanMetric

from lightning_modules.methods.awp import Network, perturbed_network
from lightning_modules.methods.cautions import warn_of_mistakes
from lightning_modules.methods.head_check import HeadCheck
from lightning_modules.methods.optimizing import OptimizerChoice, ScheduleChoice
from lightning_modules.methods.overflows import Overflows
from lightning_modules.methods.position import position
from lightning_modules.methods.relaxing import Relax
from lightning_modules.methods.saving import Saving
from lightning_modules.methods.scoreboard import Scoreboard
from ra_blocks.attacks import PGD, Attack, cross_entropy_loss
from ra_blocks.attacks.classifier import (
    Statistics,
    as_labels,
    check_label_values,
    check_pixels,
    forward_logits,
    on_pixels,
    top_class,
)
from ra_blocks.attacks.norms import DEFAULT_NORM, parse_eps
from ra_blocks.core.arguments import check_int, check_number
from ra_blocks.core.devices import is_accelerator
from ra_blocks.core.errors import DivergenceError, InputError
from ra_blocks.core.seeds import seeded_generator
from ra_blocks.evaluation import inputs as batches
from ra_blocks.models.edits import relaxation

if TYPE_CHECKING:
    from lightning_modules.data import ImageData

logger = logging.getLogger("ra_blocks")

_BATCHES_BETWEEN_GPU_CHECKS = 32  # Each check makes the host wait until the GPU has caught up.
TRAIN_METRICS = ("train_loss", "train_accuracy")
LOGGED = (*TRAIN_METRICS, "lr", "val_clean_accuracy", "val_robust_accuracy")
AFTER_DIVERGENCE = "Earlier checkpoints are intact. Lower optimizer.lr or set trainer.gradient_clip_val."


class Method(Saving):
    """The LightningModule under every training method. Subclass it, and override `adversary`, `loss` or both.

    A batch is a tuple or dictionary with images of shape (N, C, H, W), in [0, 1] unless `mean` and `std` are
    given. Its labels have the shape (N,), or (N, classes) where they are mixed. Each epoch logs `lr`,
    `train_loss`, `train_accuracy` (on the images trained on), `val_clean_accuracy` and `val_robust_accuracy`.

    Args:
        model: Any `nn.Module` from the batch's images to logits of shape (N, classes). If it is a
            LightningModule, its `configure_optimizers` is the default, and its steps are not used.
        eps: The training budget in pixel units, as a number or as text such as `"8/255"`.
        norm: The norm of the budget: `"Linf"`, `"L2"`, `"L1"` or a registered one.
        optimizer: An `Optimizer`, a torch optimiser, or a function from the parameters to one. The default
            is SGD at a rate of 0.1.
        schedule: One of our schedules, or a function from the optimiser to a torch scheduler, or to
            Lightning's dictionary for one. The default is a `CosineSchedule` for an `Optimizer`, and a
            constant rate for any other.
        validation_attack: The attack for validation and testing. The default is PGD-10 at `eps`.
        label_smoothing: The share of each label that is spread over all classes.
        eps_warmup_epochs: Raise the budget linearly from 0 over this many epochs.
        awp_gamma: The size of adversarial weight perturbation (Wu et al. 2020). 0 switches it off.
        awp_start_epoch: The epoch, counted from 0, in which that perturbation starts.
        seed: Decides the attacks' noise. The default is PyTorch's initial seed.
        lr: A learning rate in place of the optimiser's own. Lightning's `Tuner` sets it.
        mean: With `std`, how the loader normalises each channel, if it does. `eps` stays in pixel units.
        std: See `mean`.

    Examples:
        >>> import lightning, timm, torch
        >>> from lightning_modules import Method
        >>> from ra_blocks.attacks import FGSM
        >>> class Goodfellow(Method):
        ...     def adversary(self, eps):
        ...         return FGSM(eps, norm=self.norm)
        >>> loader = torch.utils.data.DataLoader([(torch.rand(3, 8, 8), 1)] * 4, batch_size=4)
        >>> trainer = lightning.Trainer(max_epochs=1, enable_progress_bar=False, enable_model_summary=False)
        >>> trainer.fit(Goodfellow(timm.create_model("ra_wrn_tiny"), eps="4/255"), loader, loader)
        >>> sorted(trainer.callback_metrics)
        ['lr', 'train_accuracy', 'train_loss', 'val_clean_accuracy', 'val_robust_accuracy']
    """

    monitor = "val_robust_accuracy"
    """The metric that chooses the best checkpoint."""

    is_single_step = False
    """Whether the adversary takes one step, so that `ra train` watches for a collapse."""

    needs_indices = False
    """Whether `ImageData` should add each image's index in the training set to a batch, as its third part."""

    def __init__(
        self,
        model: nn.Module,
        *,
        eps: float | str = "8/255",
        norm: str = "Linf",
        optimizer: OptimizerChoice | None = None,
        schedule: ScheduleChoice | None = None,
        validation_attack: Attack | None = None,
        label_smoothing: float = 0.0,
        eps_warmup_epochs: float = 0,
        awp_gamma: float = 0.0,
        awp_start_epoch: int = 0,
        seed: int | None = None,
        lr: float | None = None,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
    ) -> None:
        super().__init__(model, optimizer, schedule, lr)
        self.eps, self.norm = parse_eps(eps, norm), norm
        if norm != DEFAULT_NORM and eps == "8/255":
            logger.warning(
                "eps=8/255 is the default for Linf, and far below the usual %s budgets, such as 0.5.", norm
            )
        self.validation_attack = validation_attack or PGD(self.eps, norm=norm, steps=10, early_stop=True)
        self.label_smoothing = check_number("label_smoothing", label_smoothing, 0, 1)
        self.eps_warmup_epochs = check_number("eps_warmup_epochs", eps_warmup_epochs)
        self.awp_gamma = check_number("awp_gamma", awp_gamma, 0, 1)
        self.awp_start_epoch = check_int("awp_start_epoch", awp_start_epoch, 0)
        self.seed = torch.initial_seed() if seed is None else check_int("seed", seed, 0)
        self.loader_statistics = Statistics.parse(mean, std)
        # Looking for NaN would drop it from the mean, and make the host wait for a GPU.
        self.metrics = nn.ModuleDict({name: MeanMetric(nan_strategy="disable") for name in TRAIN_METRICS})
        self._routes: dict[str, nn.Module] = {}
        self._eps_now = self.eps
        self._scoreboard: Scoreboard | None = None
        self._warned_of: set[str] = set()
        self._head_check = HeadCheck()
        self._overflows: Overflows | None = None
        self._keep_arguments(drew_seed=seed is None)

    def adversary(self, eps: float) -> Attack | None:
        """The training attack at the budget `eps`, which is below `self.eps` during a warm-up."""
        return None

    def loss(
        self, model: Network, images: Tensor, adversarial: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The batch's mean loss, and the logits (N, classes) of `adversarial`.

        `images` and `adversarial` are pixels of shape (N, C, H, W), and `labels` has the shape (N,) or
        (N, classes). Call `model`, not `self.model`: it takes pixels, and has AWP's perturbed weights.
        """
        logits = forward_logits(model, adversarial)
        return cross_entropy_loss(logits, labels, label_smoothing=self.label_smoothing), logits

    def perturb(self, images: Tensor, labels: Tensor, eps: float, generator: torch.Generator) -> Tensor:
        """The pixels to train on: `images` with `labels`, attacked at `eps` with noise from `generator`."""
        if (attack := self.adversary(eps)) is None:
            return images
        return attack.on_checked(self._network("attack"), images, labels, generator)

    def unpack(self, batch: Any) -> tuple[Tensor, Tensor]:
        """The images and labels in `batch`. Override it for a batch of another form."""
        return batches.unpack(batch)

    def check_training_data(self, data: "ImageData") -> None:
        """Raise an `InputError` if this method cannot train on `data`. Extend it for limits of your own.

        An `ImageData` calls it before training starts, and so does `ra train --dry-run`.
        """
        if self.needs_indices and (data.generated or data.phases):
            raise InputError(
                "This method keeps something for each training image, so it takes neither generated images "
                "nor phases. Use n_fgsm or fast_at with those."
            )

    def _route(self, **wrappers: nn.Module) -> None:
        """Send the passes of the `attack` or the `loss` through modules that wrap `self.model`."""
        self._routes = wrappers

    def _network(self, purpose: str) -> nn.Module:
        return on_pixels(self._routes.get(purpose, self.model), self.loader_statistics)

    def for_evaluation(self) -> tuple[nn.Module, Statistics | None]:
        return self.scored_model, self.loader_statistics

    def position(self, batch_index: int) -> tuple[float, float]:
        return position(self.trainer, batch_index)

    def configure_callbacks(self) -> list[Callback]:
        has_one = self._trainer and any(isinstance(c, Relax) for c in self.trainer.callbacks)  # type: ignore[attr-defined]
        return [] if has_one or relaxation(self.model) is None else [Relax()]

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if self.trainer.precision in ("16-true", "bf16-true"):
            raise InputError(
                f"precision={self.trainer.precision} rounds pixels more coarsely than an attack steps. "
                "Use bf16-mixed or 16-mixed."
            )
        if not self.automatic_optimization and type(self).training_step is Method.training_step:
            raise InputError("With automatic_optimization off, override training_step to step the optimiser.")
        if stage == TrainerFn.FITTING:
            self.score_with(None)  # An earlier fit's average would never be updated.

    def on_fit_start(self) -> None:
        super().on_fit_start()
        self._overflows = None
        if not self.model.training:  # `load_model` returns eval mode, and Lightning would leave that on.
            self.model.train()

    def _training_batch(self, batch: Any, *, may_wait: bool) -> tuple[Tensor, Tensor]:
        images, given = self.unpack(batch)
        pixels = self.loader_statistics.to_pixels(images) if self.loader_statistics else images
        labels = as_labels(given)
        if may_wait:
            check_pixels(pixels, self.loader_statistics)
            check_label_values(given)
        self._head_check.check_batch(self._network("check"), pixels, labels)
        return pixels, labels

    def training_step(self, batch: Any, batch_index: int) -> Tensor:
        may_wait = not is_accelerator(self.device) or batch_index % _BATCHES_BETWEEN_GPU_CHECKS == 0
        images, labels = self._training_batch(batch, may_wait=may_wait)
        self._begin_step(batch_index)
        if self._overflows is None and getattr(self.trainer.precision_plugin, "scaler", None) is not None:
            self._overflows = Overflows(self.model, self.device)
        epoch, _ = self.position(batch_index)
        warmed_up = min(epoch / self.eps_warmup_epochs, 1) if self.eps_warmup_epochs else 1
        eps = self._eps_now = self.eps * warmed_up

        stream = (self.seed, "attack", self.current_epoch, batch_index, self.global_rank)
        noise_device = images.device if images.is_cuda else "cpu"
        adversarial = self.perturb(images, labels, eps, seeded_generator(*stream, device=noise_device))
        network: Network = self._network("loss")
        if self.awp_gamma and self.current_epoch >= self.awp_start_epoch:
            network = perturbed_network(
                self._network("awp"),
                lambda probe: self.loss(probe, images, adversarial, labels)[0],
                self.awp_gamma,
            )
        loss, logits = self.loss(network, images, adversarial, labels)
        is_skipped = self._overflows.recover(loss.detach()) if self._overflows else None
        self._count("train_loss", loss.detach().expand(len(labels)), is_skipped)
        if may_wait and not (total := self.running_mean("train_loss").mean_value).isfinite():
            raise DivergenceError(
                f"The loss became {total.item()} by epoch {self.current_epoch + 1}, batch {batch_index + 1}. "
                + AFTER_DIVERGENCE
            )
        self._count("train_accuracy", logits.argmax(1) == top_class(labels), is_skipped)
        return loss

    def running_mean(self, name: str) -> MeanMetric:
        """One of `TRAIN_METRICS`, over the epoch so far."""
        return cast(MeanMetric, self.metrics[name])

    def _count(self, name: str, values: Tensor, is_skipped: Tensor | None) -> None:
        """Add one value for each image to a running mean, unless the step overflowed."""
        values, weights = values.float(), torch.ones_like(values, dtype=torch.float32)
        if is_skipped is not None:
            values, weights = values.masked_fill(is_skipped, 0), weights.masked_fill(is_skipped, 0)
        self.running_mean(name).update(values, weights)

    def on_train_epoch_end(self) -> None:
        self._share_buffers()
        self._head_check.warn_of_unused_outputs(self.trainer)
        warn_of_mistakes(self, Method, self._warned_of)
        for name in TRAIN_METRICS:
            if (mean := self.running_mean(name)).update_called:
                self._log({name: mean.compute()})
            mean.reset()
        if self._rate is not None:
            self.log("lr", self._rate, sync_dist=True)
        self._step_plateaus()

    def on_validation_epoch_start(self) -> None:
        self._share_buffers()

    def validation_step(self, batch: Any, batch_index: int, dataloader_idx: int = 0) -> None:
        self._score(batch, batch_index, dataloader_idx)

    def test_step(self, batch: Any, batch_index: int, dataloader_idx: int = 0) -> None:
        self._score(batch, batch_index, dataloader_idx)

    def predict_step(self, batch: Any, batch_index: int = 0, dataloader_idx: int = 0) -> Tensor:
        """The logits (N, classes) of `scored_model` for the clean images, which need have no labels."""
        is_usual = type(self).unpack is Method.unpack
        images = batches.images_in(batch) if is_usual else self.unpack(batch)[0]
        has_own_forward = type(self).forward is not Method.forward
        return forward_logits(self if has_own_forward else self.scored_model.to(self.device), images)

    def on_validation_epoch_end(self) -> None:
        self._log_scores()

    def on_test_epoch_end(self) -> None:
        self._log_scores()

    def on_validation_end(self) -> None:
        if self._scoreboard is not None:
            logger.warning(
                "No accuracy was logged. Call super() in your on_%s_epoch_end.",
                "test" if self.trainer.testing else "validation",
            )
        self._scoreboard = None

    on_test_end = on_validation_end

    def _score(self, batch: Any, batch_index: int, loader: int) -> None:
        if self._scoreboard is None or (batch_index, loader) == (0, 0):
            self._scoreboard = Scoreboard(self.trainer)
        self._scoreboard.add(
            loader,
            self.unpack(batch),
            model=self.scored_model if self.scored_model is self.model else self.scored_model.to(self.device),
            attack=self.validation_attack,
            statistics=self.loader_statistics,
            seed=self.seed,
        )

    def _log_scores(self) -> None:
        if self._scoreboard is not None:
            self._log(self._scoreboard.figures(clean="clean_accuracy", robust="robust_accuracy"))
        self._scoreboard = None

    def _log(self, figures: dict[str, Tensor]) -> None:
        """Every process has the same figures. Their maximum keeps them exact, where a mean would round."""
        self.log_dict(figures, prog_bar=True, sync_dist=True, reduce_fx="max", add_dataloader_idx=False)

    def _share_buffers(self) -> None:
        """Give every process the first one's BatchNorm statistics, which are the ones saved."""
        if self.trainer.world_size > 1:
            for model in dict.fromkeys([self.model, self.scored_model]):
                for buffer in model.buffers():
                    dist.broadcast(buffer, src=0)
