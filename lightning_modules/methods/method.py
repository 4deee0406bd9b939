"""The LightningModule under every training method, and natural training, which adds nothing to it."""

import logging
import math
from collections.abc import Sequence
from typing import IO, TYPE_CHECKING, Any, cast

import torch
import torch.distributed as dist
from lightning import Callback, LightningModule
from timm.scheduler.scheduler import Scheduler as TimmScheduler
from torch import Tensor, nn
from torchmetrics import MeanMetric

from lightning_modules.methods import saving
from lightning_modules.methods.awp import Network, perturbed_network
from lightning_modules.methods.checks import AFTER_DIVERGENCE, HeadCheck, Mistakes, Overflows
from lightning_modules.methods.moving_average import MovingAverage
from lightning_modules.methods.optimizers import Optimizer, OptimizerChoice, check_optimizer, make_optimizer
from lightning_modules.methods.progress import Relax, position
from lightning_modules.methods.schedules import (
    CosineSchedule,
    Schedule,
    ScheduleChoice,
    ScheduledRates,
    check_schedule,
    scheduler_config,
)
from lightning_modules.metrics import ValidationMetrics, log_agreed
from lightning_modules.runtime import lightning_internals as internals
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
from ra_blocks.attacks.pgd import parse_step_size
from ra_blocks.core.arguments import check_choice, check_int, check_number
from ra_blocks.core.devices import is_accelerator
from ra_blocks.core.errors import DivergenceError, InputError
from ra_blocks.core.files import PathLike
from ra_blocks.core.passes import uncounted
from ra_blocks.core.seeds import seeded_generator
from ra_blocks.evaluation.inputs import images_in, unpack
from ra_blocks.models.edits import relaxation
from ra_blocks.models.loading import HEADER, header
from ra_blocks.models.weights import named_as

if TYPE_CHECKING:
    from lightning_modules.data import ImageData

logger = logging.getLogger("ra_blocks")

_BATCHES_BETWEEN_GPU_CHECKS = 32  # Each check makes the host wait until the GPU has caught up.
TRAIN_METRICS = ("train_loss", "train_accuracy")
LOGGED = (*TRAIN_METRICS, "lr", "val_clean_accuracy", "val_robust_accuracy")


def parse_step_ratio(size: float | str | None, ratio: float | None, eps: float, norm: str) -> float | None:
    """An attack's step in multiples of `eps`, so that it shrinks with the budget during a warm-up."""
    ratio = None if ratio is None else check_number("step_ratio", ratio, 1e-6)
    return ratio if size is None else parse_step_size(size, eps, norm) / (eps or 1)


def _has_own_optimizers(module: nn.Module, base: type[LightningModule]) -> bool:
    return isinstance(module, LightningModule) and (
        type(module).configure_optimizers is not base.configure_optimizers
        or "configure_optimizers" in vars(module)  # LightningCLI puts its own there.
    )


class Method(saving.RecordsArguments, LightningModule):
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
        super().__init__()
        if not isinstance(model, nn.Module):
            raise InputError(f"model must be a built torch.nn.Module, not {model!r}.")
        self.model = model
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
        self.attack_metrics = ValidationMetrics()
        self.current_eps = self.eps
        """The budget of the latest training step, which is below `eps` during a warm-up."""
        self.weight_average: MovingAverage | None = None
        """What `WeightAveraging` keeps of the network."""
        self._wrapper: list[nn.Module] = []  # In a list, it stays out of the state dict and of DDP.
        self._head_check = HeadCheck()
        self._overflows: Overflows | None = None
        self._mistakes = Mistakes()
        self._built: torch.optim.Optimizer | None = None
        self._rates: ScheduledRates | None = None
        self._step_rate: float | None = None
        self._stepped_early: set[object] = set()
        self._choose_optimizer(optimizer, schedule, lr)
        self._arguments.complete(model, drawn_seed=self.seed if seed is None else None)
        self._shown = {"eps": self.eps, "norm": self.norm} | self._arguments.of_our_class()
        internals.set_hparams(self, self._shown)

    # What a method of your own overrides.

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
        return attack.on_checked(self._on_pixels(self.training_network), images, labels, generator)

    def unpack(self, batch: Any) -> tuple[Tensor, Tensor]:
        """The images and labels in `batch`. Override it for a batch of another form."""
        return unpack(batch)

    def check_training_data(self, data: "ImageData") -> None:
        """Raise an `InputError` if this method cannot train on `data`. Extend it for limits of your own.

        An `ImageData` calls it before training starts, and so does `ra train --dry-run`.
        """
        if self.needs_indices and (data.generated or data.phases):
            raise InputError(
                "This method keeps something for each training image, so it takes neither generated images "
                "nor phases. Use n_fgsm or fast_at with those."
            )

    # The networks that it trains and scores.

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images)

    @property
    def training_network(self) -> nn.Module:
        """What the attack and the loss call: `model`, or the wrapper that `train_through` was given."""
        return self._wrapper[0] if self._wrapper else self.model

    def train_through(self, wrapper: nn.Module | None) -> None:
        """Send training's passes through a `wrapper` that calls `model`, such as a compiled one."""
        self._wrapper = [] if wrapper is None else [wrapper]

    def _on_pixels(self, network: nn.Module) -> nn.Module:
        """`network` behind the loader's normalisation, if there is one."""
        return on_pixels(network, self.loader_statistics)

    @property
    def scored_model(self) -> nn.Module:
        """The network that validation, testing and prediction use: the averaged one where there is one."""
        average = self._current_average()
        return self.model if average is None else average.as_network(self.model)

    def for_evaluation(self) -> tuple[nn.Module, Statistics | None]:
        """`scored_model`, and the normalisation that it expects."""
        return self.scored_model, self.loader_statistics

    def _current_average(self) -> MovingAverage | None:
        average = self.weight_average
        return average if average is not None and average.belongs_to(self.model) else None

    # Training.

    def configure_callbacks(self) -> list[Callback]:
        listed = getattr(internals.attached_trainer(self), "callbacks", ())
        is_needed = relaxation(self.model) is not None and not any(isinstance(c, Relax) for c in listed)
        return [Relax()] if is_needed else []

    def setup(self, stage: str) -> None:
        if self.trainer.precision in ("16-true", "bf16-true"):
            raise InputError(
                f"precision={self.trainer.precision} rounds pixels more coarsely than an attack steps. "
                "Use bf16-mixed or 16-mixed."
            )
        if not self.automatic_optimization and not self._overrides("training_step"):
            raise InputError("With automatic_optimization off, override training_step to step the optimiser.")
        # Lightning refuses two values for a name that the data module logs too, such as `seed`.
        theirs = getattr(getattr(self.trainer, "datamodule", None), "hparams", {})
        internals.keep_from_loggers(self, self._shown.keys() & theirs.keys())
        if stage == "fit":
            self.weight_average = None  # An earlier fit's average would never be updated.

    def on_fit_start(self) -> None:
        if not self._uses_built_optimizer():
            self._warn_of_unused_choices()
        elif self._rates:  # An override of configure_optimizers, or Tuner, may have changed the groups.
            self._rates = ScheduledRates(self._rates.optimizer, self._rates.schedule)
        self._overflows = None
        if not self.model.training:  # `load_model` returns eval mode, and Lightning would leave that on.
            self.model.train()

    def training_step(self, batch: Any, batch_index: int) -> Tensor:
        may_wait = not is_accelerator(self.device) or batch_index % _BATCHES_BETWEEN_GPU_CHECKS == 0
        images, labels = self._training_batch(batch, may_wait=may_wait)
        self._follow_schedule(batch_index)
        self._step_rate = max(self._group_rates(), default=None)
        if self._overflows is None and getattr(self.trainer.precision_plugin, "scaler", None) is not None:
            self._overflows = Overflows(self.model, self.device)

        epoch, _ = position(self.trainer, batch_index)
        warmed_up = min(epoch / self.eps_warmup_epochs, 1) if self.eps_warmup_epochs else 1
        self.current_eps = self.eps * warmed_up
        stream = (self.seed, "attack", self.current_epoch, batch_index, self.global_rank)
        generator = seeded_generator(*stream, device=images.device if images.is_cuda else "cpu")
        adversarial = self.perturb(images, labels, self.current_eps, generator)

        network: Network = self._on_pixels(self.training_network)
        if self.awp_gamma and self.current_epoch >= self.awp_start_epoch:
            network = perturbed_network(
                self._on_pixels(self.model),
                lambda probe: self.loss(probe, images, adversarial, labels)[0],
                self.awp_gamma,
            )
        loss, logits = self.loss(network, images, adversarial, labels)

        self._count_step(loss.detach(), logits.argmax(1) == top_class(labels))
        if may_wait and not (total := self.running_mean("train_loss").mean_value).isfinite():
            raise DivergenceError(
                f"The loss became {total.item()} by epoch {self.current_epoch + 1}, batch {batch_index + 1}. "
                + AFTER_DIVERGENCE
            )
        return loss

    def _training_batch(self, batch: Any, *, may_wait: bool) -> tuple[Tensor, Tensor]:
        """The pixels and the labels. Their values are checked only where the host `may_wait` for a GPU."""
        images, given = self.unpack(batch)
        pixels = self.loader_statistics.to_pixels(images) if self.loader_statistics else images
        labels = as_labels(given)
        if may_wait:
            check_pixels(pixels, self.loader_statistics)
            check_label_values(given)
        self._head_check.check_batch(self._on_pixels(self.model), pixels, labels)
        return pixels, labels

    def running_mean(self, name: str) -> MeanMetric:
        """The mean of `name`, `"train_loss"` or `"train_accuracy"`, over the epoch so far."""
        return cast(MeanMetric, self.metrics[name])

    def _count_step(self, loss: Tensor, is_correct: Tensor) -> None:
        """Add one value for each image to the running means, unless the step overflowed."""
        values = torch.stack([loss.float().expand(len(is_correct)), is_correct.float()])
        weights = torch.ones_like(values[0])
        if self._overflows:
            is_skipped = self._overflows.recover(loss)
            values, weights = values.masked_fill(is_skipped, 0), weights.masked_fill(is_skipped, 0)
        for name, row in zip(TRAIN_METRICS, values, strict=True):
            self.running_mean(name).update(row, weights)

    def on_train_epoch_end(self) -> None:
        self._share_buffers()
        self._head_check.warn_of_unused_outputs(self.trainer)
        has_last_epoch = (self.trainer.max_epochs or -1) > 0
        self._mistakes.warn(
            self,
            bypasses_forward=self._overrides("forward") and not self._overrides("training_step"),
            needs_length=bool(self.eps_warmup_epochs) or (self._is_scheduled() and has_last_epoch),
            built_optimizer=self._uses_built_optimizer(),
        )
        for name in TRAIN_METRICS:
            if (mean := self.running_mean(name)).update_called:
                log_agreed(self, {name: mean.compute()}, prog_bar=True)
            mean.reset()
        if self._step_rate is not None:
            self.log("lr", self._step_rate, sync_dist=True)
        self._step_plateaus()

    def _share_buffers(self) -> None:
        """Give every process the first one's BatchNorm statistics, which are the ones saved."""
        if self.trainer.world_size > 1:
            for buffer in self.model.buffers():
                dist.broadcast(buffer, src=0)

    def _overrides(self, name: str) -> bool:
        return getattr(type(self), name) is not getattr(Method, name)

    # The optimiser and its rate. We never set the rate of an optimiser that came from elsewhere.

    def _choose_optimizer(
        self, optimizer: OptimizerChoice | None, schedule: ScheduleChoice | None, lr: float | None
    ) -> None:
        check_optimizer(optimizer)
        check_schedule(schedule)
        choices = {"optimizer": optimizer, "schedule": schedule}
        self._chosen = [name for name, choice in choices.items() if choice is not None]
        self.optimizer_settings = Optimizer() if optimizer is None else optimizer
        is_ours = isinstance(self.optimizer_settings, Optimizer)
        self.schedule = CosineSchedule() if schedule is None and is_ours else schedule
        # Tuner sets `lr` before `learning_rate`, so a subclass with an optimiser of its own gets no `lr`.
        if lr is not None or not (_has_own_optimizers(self, Method) or hasattr(self, "lr")):
            self.lr = None if lr is None else check_number("lr", lr)
        self._given_lr = lr

    def configure_optimizers(self) -> Any:
        lr = getattr(self, "lr", None)
        if _has_own_optimizers(self.model, LightningModule) and not self._chosen and lr is None:
            return cast(LightningModule, self.model).configure_optimizers()
        if lr not in (None, self._given_lr):
            logger.warning(
                "The method's lr was set to %s, which takes the place of the optimiser's rate.", lr
            )
        optimizer = self._built = make_optimizer(self.optimizer_settings, self.model, lr)
        self._rates = (
            ScheduledRates(optimizer, self.schedule) if isinstance(self.schedule, Schedule) else None
        )
        if self._rates or self.schedule is None:
            return optimizer
        return {
            "optimizer": optimizer,
            "lr_scheduler": scheduler_config(self.schedule, optimizer, self.monitor),
        }

    def _uses_built_optimizer(self) -> bool:
        return any(optimizer is self._built for optimizer in self.trainer.optimizers)

    def _is_scheduled(self) -> bool:
        """Whether one of our schedules sets the rate. Tuner and SWA bring a scheduler instead."""
        return bool(self._rates) and self._uses_built_optimizer() and not self.trainer.lr_scheduler_configs

    def _warn_of_unused_choices(self) -> None:
        unused, lr = list(self._chosen), getattr(self, "lr", None)
        if lr is not None and lr not in self._group_rates():
            unused.append("lr")
        if unused:
            name = type(self).__name__
            logger.warning(
                "%s has its own configure_optimizers, so %s went unused.", name, " and ".join(unused)
            )

    def on_train_start(self) -> None:
        self._follow_schedule(internals.batches_begun(self.trainer))

    def on_train_batch_end(self, outputs: object, batch: object, batch_idx: int) -> None:
        """Set the next step's rate now, since callbacks read it before any hook of ours runs in that step."""
        self._follow_schedule(batch_idx + 1)

    def _follow_schedule(self, batch_index: int) -> None:
        epoch, epochs = position(self.trainer, batch_index)
        if self._rates and self._is_scheduled() and epoch < epochs < math.inf:
            self._rates.apply(epoch, epochs)

    def _group_rates(self) -> list[float]:
        groups = (group for optimizer in self.trainer.optimizers for group in optimizer.param_groups)
        return [group["lr"] for group in groups if group.get("lr") is not None]

    def _step_plateaus(self) -> None:
        """Step each ReduceLROnPlateau before the epoch's checkpoint, or a resumed run would miss a step."""
        if self._overrides("lr_scheduler_step") or not self.automatic_optimization:
            return  # The subclass would step them again.
        logged = self.trainer.callback_metrics
        for config in self.trainer.lr_scheduler_configs:
            is_due = config.interval == "epoch" and (self.current_epoch + 1) % config.frequency == 0
            is_final = str(config.monitor).startswith(("val", "train_loss", "train_accuracy"))
            if config.reduce_on_plateau and is_due and is_final and config.monitor in logged:
                self._stepped_early.discard(config.scheduler)
                self.lr_scheduler_step(config.scheduler, logged[config.monitor])
                self._stepped_early.add(config.scheduler)

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        if isinstance(scheduler, TimmScheduler):  # These are told where the run stands.
            scheduler.step(self.current_epoch + 1, metric)
            scheduler.step_update(self.global_step, metric)
        elif scheduler not in self._stepped_early:
            super().lr_scheduler_step(scheduler, metric)
        self._stepped_early.discard(scheduler)

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if any(getattr(optimizer, "is_second_order", False) for optimizer in self.trainer.optimizers):
            kwargs["create_graph"] = True
        super().backward(loss, *args, **kwargs)

    # Validation, testing and prediction.

    def on_validation_epoch_start(self) -> None:
        self._share_buffers()

    def validation_step(self, batch: Any, batch_index: int, dataloader_idx: int = 0) -> None:
        self._score(batch, batch_index, dataloader_idx)

    def test_step(self, batch: Any, batch_index: int, dataloader_idx: int = 0) -> None:
        self._score(batch, batch_index, dataloader_idx)

    def _score(self, batch: Any, batch_index: int, loader: int) -> None:
        self.attack_metrics.update(
            self.trainer,
            self.unpack(batch),
            batch_index,
            loader,
            model=self.scored_model,
            attack=self.validation_attack,
            statistics=self.loader_statistics,
            seed=self.seed,
        )

    def on_validation_epoch_end(self) -> None:
        self.attack_metrics.log(self, {"clean": "clean", "robust": "robust"}, prog_bar=True)

    def on_validation_end(self) -> None:
        if self.attack_metrics.has_batches:
            stage = "test" if self.trainer.testing else "validation"
            logger.warning("No accuracy was logged. Call super() in your on_%s_epoch_end.", stage)
        self.attack_metrics.reset()

    on_test_epoch_end, on_test_end = on_validation_epoch_end, on_validation_end

    def predict_step(self, batch: Any, batch_index: int = 0, dataloader_idx: int = 0) -> Tensor:
        """The logits (N, classes) of `scored_model` for the clean images, which need have no labels."""
        images = self.unpack(batch)[0] if self._overrides("unpack") else images_in(batch)
        return forward_logits(self if self._overrides("forward") else self.scored_model, images)

    # Checkpoints. The state dict has the live weights, and the header has the settings and any average.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        with uncounted():  # Describing a network runs it.
            described = header(self.model, epoch=self.current_epoch, eps=self.eps, norm=self.norm)
        lr = getattr(self, "lr", None)
        tuned_lr = None if lr == self._given_lr else lr
        described["method"] = self._arguments.describe(self, self.model, tuned_lr=tuned_lr)
        if statistics := self.loader_statistics:
            described["loader"] = {"mean": list(statistics.mean), "std": list(statistics.std)}
        checkpoint.setdefault(HEADER, {}).update(described)
        if average := self._current_average():  # Callbacks have no say in a checkpoint of weights alone.
            average.save_into(checkpoint, self, self.model)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Training goes on from the live weights. Validation, testing and prediction take the average."""
        if internals.attached_trainer(self) and not internals.is_fitting(self):
            checkpoint["state_dict"] = saving.averaged_state(checkpoint)
            self.weight_average = None
        checkpoint["state_dict"] = named_as(self, checkpoint["state_dict"])

    @internals.restricted_classmethod
    def load_from_checkpoint(
        cls: Any,
        checkpoint_path: PathLike | IO[bytes],
        map_location: Any = None,
        hparams_file: PathLike | None = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        *,
        weights: str | None = None,
        **kwargs: Any,
    ) -> Any:
        """Build the method again, with the settings and weights that it was saved with.

        One of our networks or of timm's is rebuilt too. Any other is passed as `model=`. An argument that was
        code of your own, such as a lambda, must be passed again, and the error names it.

        Args:
            checkpoint_path: A file, an fsspec URL, or an open file.
            map_location: The device to put it on. The default is the CPU.
            hparams_file: A YAML or CSV file of arguments that replace the saved ones.
            strict: Whether every tensor must fit. The default is `True`.
            weights_only: `False` lets a file that you trust hold Python objects, which can run code.
            weights: `"averaged"` or `"live"`, for a run with weight averaging. The default is the average,
                which validation scored, and a warning says so.
            **kwargs: Arguments that replace the saved ones.
        """
        checkpoint = saving.read_checkpoint(checkpoint_path, weights_only is not False)
        if check_choice("weights", weights or "averaged", ("averaged", "live")) == "averaged":
            checkpoint["state_dict"] = saving.averaged_state(checkpoint)
        if weights is None and "weights" in checkpoint.get(HEADER, {}):
            logger.warning('These are the averaged weights. For the live ones, pass weights="live".')
        from_file = {} if hparams_file is None else saving.read_arguments(cls, hparams_file, without=kwargs)
        method = saving.rebuild(cls, checkpoint, from_file | kwargs)
        method.on_load_checkpoint(checkpoint)
        method.load_state_dict(
            checkpoint["state_dict"], strict=method.strict_loading if strict is None else strict
        )
        return method.to(map_location) if isinstance(map_location, str | torch.device) else method


class Natural(Method):
    """Ordinary training, with cross-entropy on clean images. It is the baseline for the other methods.

    Batches have images (N, C, H, W) and labels (N,). `Method` has the details, and the logs. The best
    checkpoint is the one with the highest clean accuracy.

    Args:
        eps: The budget of the validation attack, as a number or as text such as `"8/255"`.
        model, norm, optimizer, schedule, validation_attack, label_smoothing: See `Method`.
        eps_warmup_epochs, awp_gamma, awp_start_epoch, seed, lr, mean, std: See `Method`.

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
