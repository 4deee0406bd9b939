"""The LightningModule under every training method, and natural training, which adds nothing to it."""

import math
import re
from collections.abc import Sequence
from typing import IO, Any, cast

import numpy as np
import torch
import torch.distributed as dist
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn
from torchmetrics import MeanMetric

from lightning_modules.data import ImageData
from lightning_modules.methods import moving_average, saving
from lightning_modules.methods.awp import Network, perturbed_network
from lightning_modules.methods.checks import AFTER_DIVERGENCE, HeadCheck, Overflows, check_forward
from lightning_modules.methods.optimization import Optimization
from lightning_modules.methods.optimizers import OptimizerChoice
from lightning_modules.methods.progress import Relax, position
from lightning_modules.methods.schedules import ScheduleChoice
from lightning_modules.metrics import ValidationMetrics, log_agreed
from lightning_modules.runtime import lightning_internals as internals
from ra_blocks.attacks import PGD, Attack, cross_entropy_loss
from ra_blocks.attacks.classifier import (
    OneOutputError,
    Statistics,
    TwoClasses,
    as_labels,
    as_logits,
    check_label_values,
    check_pixels,
    expected_by,
    forward_logits,
    on_pixels,
    top_class,
    two_classes,
)
from ra_blocks.attacks.norms import DEFAULT_NORM, parse_eps
from ra_blocks.attacks.pgd import parse_step_size
from ra_blocks.core.arguments import check_choice, check_int, check_number
from ra_blocks.core.devices import is_accelerator
from ra_blocks.core.errors import DivergenceError, InputError
from ra_blocks.core.files import PathLike
from ra_blocks.core.migrations import migrate_training_state
from ra_blocks.core.passes import uncounted
from ra_blocks.core.seeds import seeded_generator
from ra_blocks.evaluation.inputs import images_in, unpack
from ra_blocks.layers import Normalize
from ra_blocks.models.edits import relaxation
from ra_blocks.models.loading import HEADER, header
from ra_blocks.models.tracing import note_image_shape
from ra_blocks.models.weights import named_as

_BATCHES_BETWEEN_GPU_CHECKS = 32  # Each check makes the host wait until the GPU has caught up.
_ENDLESS = 1000  # The epochs that Lightning gives a trainer that was told no end.
FINE_TUNING_WARMUP = 0.4
TRAIN_METRICS = ("train_loss", "train_accuracy")
LOGGED = (*TRAIN_METRICS, "lr", "val_clean_accuracy", "val_robust_accuracy")


def parse_step_ratio(size: float | str | None, ratio: float | None, eps: float, norm: str) -> float | None:
    """An attack's step in multiples of `eps`, so that it shrinks with the budget during a warm-up."""
    ratio = None if ratio is None else check_number("step_ratio", ratio, 1e-6)
    return ratio if size is None else parse_step_size(size, eps, norm) / (eps or 1)


def _parse_warmup(value: float | str | None) -> tuple[float, float | None]:
    """The epochs, and the share of the run. That is `None` where the user said nothing."""
    if value is None:
        return 0, None
    if not isinstance(value, str):
        return check_number("eps_warmup_epochs", value), 0
    if not re.fullmatch(r"(100|\d\d?(\.\d+)?)%", value):
        raise InputError(f"eps_warmup_epochs must be a number, or a share such as 40%, not {value!r}.")
    return 0, float(value[:-1]) / 100


class _LogsAccuracy(Callback):
    """For a subclass whose hook at the end of a validation may not call ours."""

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(pl_module, Method):
            Method.on_validation_epoch_end(pl_module)

    on_test_epoch_end = on_validation_epoch_end


class Method(saving.RecordsArguments, Optimization):
    """The LightningModule under every training method. Subclass it, and override `adversary`, `loss` or both.

    A batch is a tuple or dictionary with images of shape (N, C, H, W), in [0, 1] unless `mean` and `std` are
    given. Its labels have the shape (N,), or (N, classes) where they are mixed. Each epoch logs `lr`,
    `train_loss`, `train_accuracy` (on the images trained on), `val_clean_accuracy` and `val_robust_accuracy`.

    Args:
        model: Any `nn.Module` from the batch's images to logits of shape (N, classes). If it is a
            LightningModule, its `configure_optimizers` is the default, and its steps are not used.
        eps: The training budget in pixel units, as a number or as text. Under Linf alone it has a default,
            `"8/255"`.
        norm: The norm of the budget: `"Linf"`, `"L2"`, `"L1"` or a registered one.
        optimizer: An `Optimizer`, a torch optimiser, or a function from the parameters to one. The default
            is SGD at a rate of 0.1, or `"scaled_adamw"` for a network that starts from trained weights.
        schedule: One of our schedules, or a function from the optimiser to a torch scheduler, or to
            Lightning's dictionary for one. The default is a `CosineSchedule` for an `Optimizer`, and a
            constant rate for any other.
        validation_attack: The attack for validation and testing. The default is PGD-10 at `eps`.
        label_smoothing: The share of each label that is spread over all classes.
        eps_warmup_epochs: Raise the budget linearly from 0 over this many epochs, or over a share of the run
            such as `"40%"`. That is the default for trained weights, and otherwise there is no warm-up.
        awp_gamma: The size of adversarial weight perturbation (Wu et al. 2020). 0 switches it off.
        awp_start_epoch: The epoch, counted from 0, in which that perturbation starts.
        seed: Decides the attacks' noise. The default is PyTorch's initial seed.
        lr: A learning rate in place of the optimiser's own. Lightning's `Tuner` sets it.
        mean: With `std`, how the loader normalises each channel, if it does. `eps` stays in pixel units,
            and a network that normalises inside is given the pixels.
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

    auxiliary_weight = 0.3
    """The weight of the cross-entropy of each auxiliary head. This is GoogLeNet's (Szegedy et al. 2015)."""

    strict_settings = True
    """Whether a new run refuses settings that would have no effect. Switch it off to fit in stages."""

    def __init__(
        self,
        model: nn.Module,
        *,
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
        super().__init__()
        if not isinstance(model, nn.Module):
            raise InputError(f"model must be a built torch.nn.Module, not {model!r}.")
        self.model = model
        self.eps = parse_eps("8/255" if eps is None and norm == DEFAULT_NORM else eps, norm)
        self.norm = norm
        self.validation_attack = validation_attack or PGD(self.eps, norm=norm, steps=10, early_stop=True)
        self.label_smoothing = check_number("label_smoothing", label_smoothing, 0, 1)
        self.eps_warmup_epochs, self._warmup_share = _parse_warmup(eps_warmup_epochs)
        self.awp_gamma = check_number("awp_gamma", awp_gamma, 0, 1)
        self.awp_start_epoch = check_int("awp_start_epoch", awp_start_epoch, 0)
        self.seed = torch.initial_seed() if seed is None else check_int("seed", seed, 0)
        self.loader_statistics = Statistics.parse(mean, std)
        # It may run the network, which must not happen for the first time in a trace.
        expected_by(model, self.loader_statistics)
        # Looking for NaN would drop it from the mean, and make the host wait for a GPU.
        self.metrics = nn.ModuleDict({name: MeanMetric(nan_strategy="disable") for name in TRAIN_METRICS})
        self.attack_metrics = ValidationMetrics()
        self.current_eps = self.eps
        """The budget of the latest training step, which is below `eps` during a warm-up."""
        self.recovery_steps = 0
        """While it is above 0, as `CollapseGuard` sets it, PGD of so many steps replaces the adversary."""
        self._wrapper: list[nn.Module] = []  # In a list, it stays out of the state dict and of DDP.
        self._head_check = HeadCheck()
        self._gives_probability: bool | None = None
        """Whether the network's one output is a probability or a logit. It is `None` if there are several."""
        self._overflows: Overflows | None = None
        self._step_rate: float | None = None
        self._first_length: float | None = None
        """The epochs that the run was begun with. Making it longer must not take its budget down again."""
        self._choose_optimizer(optimizer, schedule, lr)
        self._arguments.complete(model, drawn_seed=self.seed if seed is None else None)
        self._shown = {"eps": self.eps, "norm": self.norm} | self._arguments.of_our_class()
        internals.set_hparams(self, self._shown)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        self._note_assignment(name, value)
        if isinstance(value, nn.Module) and name != "model" and not internals.attached_trainer(self):
            self._teachers.note(name, value, self.model)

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
        logits, auxiliary = self._heads(model, adversarial, labels)
        return cross_entropy_loss(logits, labels, label_smoothing=self.label_smoothing) + auxiliary, logits

    def _heads(self, model: Network, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor | float]:
        """The logits, and the loss of any auxiliary heads."""
        output = model(images.clone())
        heads = self._head_check.auxiliary_heads(output) if self.auxiliary_weight else []
        losses = (cross_entropy_loss(head, labels, label_smoothing=self.label_smoothing) for head in heads)
        return as_logits(output), self.auxiliary_weight * sum(losses)

    def perturb(self, images: Tensor, labels: Tensor, eps: float, generator: torch.Generator) -> Tensor:
        """The pixels to train on: `images` with `labels`, attacked at `eps` with noise from `generator`.

        An override in a single-step method should call this one while `recovery_steps` is above 0.
        """
        attack = self.adversary(eps)
        if self.recovery_steps:
            mode = getattr(self, "batchnorm", "eval")
            attack = PGD(eps, norm=self.norm, steps=self.recovery_steps, batchnorm=mode)
        if attack is None:
            return images
        return attack.on_checked(self._on_pixels(self.training_network), images, labels, generator)

    def unpack(self, batch: Any) -> tuple[Tensor, Tensor]:
        """The images and labels in `batch`. Override it for a batch of another form."""
        return unpack(batch)

    def check_training_data(self, data: ImageData) -> None:
        """Raise an `InputError` if this method cannot train on `data`. Extend it for limits of your own.

        An `ImageData` calls it before training starts, and so does `ra train --dry-run`.
        """
        if self.needs_indices and (data.generated or data.phases):
            raise InputError(
                "This method keeps something for each training image, so it takes neither generated images "
                "nor phases. Use n_fgsm or fast_at with those."
            )

    def warmup_in(self, epochs: float) -> float:
        """The epochs over which the budget rises in a run of so many `epochs`. An endless one counts as 1."""
        share = self._warmup_share
        if share is None:
            share, epochs = FINE_TUNING_WARMUP * self.fine_tunes, math.inf if epochs == _ENDLESS else epochs
        return self.eps_warmup_epochs or share * (1 if math.isinf(epochs) else epochs)

    def check_run(self, epochs: float) -> None:
        """Refuse what would have no effect in a new run of so many `epochs`. It is called before training."""
        late = {"eps_warmup_epochs": self.eps_warmup_epochs}
        late |= {"awp_start_epoch": self.awp_start_epoch} if self.awp_gamma else {}
        for name, epoch in late.items():
            if epoch > epochs or (epoch == epochs and name == "awp_start_epoch"):
                staged = " If a later fit goes on from this one, set method.strict_settings = False."
                raise InputError(
                    f"{name}={epoch:g} is never reached in a run of {epochs:.3g} epoch(s). "
                    f"Lower it, or train for longer.{staged if internals.attached_trainer(self) else ''}"
                )
        if "loss" in dict(self.named_children()):
            raise InputError(
                f"{type(self).__name__} has a module called loss, which the method loss() hides. Rename the "
                "module, and override loss() to call it."
            )

    # The networks that it trains and scores.

    def forward(self, images: Tensor) -> Tensor:
        """What the network returns for `images` as the loader gives them."""
        return self._on_loaded(self.model)(images)

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript is given the network alone, since it cannot compile the code that trains it."""
        return self if self._overrides("forward") else self._on_loaded(self.model)

    @property
    def training_network(self) -> nn.Module:
        """What the attack and the loss call: `model`, or the wrapper that `train_through` was given."""
        return self._wrapper[0] if self._wrapper else self.model

    def train_through(self, wrapper: nn.Module | None) -> None:
        """Send training's passes through a `wrapper` that calls `model`, such as a compiled one."""
        self._wrapper = [] if wrapper is None else [wrapper]

    def _on_pixels(self, network: nn.Module) -> nn.Module:
        """`network` behind the loader's normalisation, if there is one."""
        network = on_pixels(network, self.loader_statistics)
        return network if self._gives_probability is None else TwoClasses(network, self._gives_probability)

    def _on_loaded(self, network: nn.Module) -> nn.Module:
        """`network` as a module that takes the loader's images."""
        loader = self.loader_statistics
        if loader is None or expected_by(network, loader) == loader:
            return network
        mean, std = np.array(loader.mean), np.array(loader.std)
        to_pixels = Normalize((-mean / std).tolist(), (1 / std).tolist()).to(self.device)
        return nn.Sequential(to_pixels, on_pixels(network, loader))

    @property
    def scored_model(self) -> nn.Module:
        """The network that validation scores: the average under `WeightAveraging`, and else `model`."""
        if average := moving_average.average_of(self, self.model):
            return average.as_network(self.model)
        if internals.is_in_training_step(self) and not internals.callbacks_of(self, moving_average.Averages):
            raise InputError(
                "There is no average, so within a training step scored_model would be the network that is "
                "being trained. Add the callback WeightAveraging, or averaging.decay=0.995 in ra train."
            )
        return self.model

    def for_evaluation(self) -> tuple[nn.Module, Statistics | None]:
        """`scored_model`, and how the loader normalises."""
        return self.scored_model, self.loader_statistics

    # Training.

    def configure_callbacks(self) -> list[Callback]:
        needs = {
            Relax: relaxation(self.model) is not None,
            _LogsAccuracy: self._overrides("on_validation_epoch_end") or self._overrides("on_test_epoch_end"),
        }
        return [
            kind()
            for kind, is_needed in needs.items()
            if is_needed and not internals.callbacks_of(self, kind)
        ]

    def setup(self, stage: str) -> None:
        super().setup(stage)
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
            moving_average.drop(self, self.model)

    def on_fit_start(self) -> None:
        if self._arguments.unknown:
            raise InputError(self._arguments.unknown)
        self._teachers.check(self)
        super().on_fit_start()
        if isinstance(data := self.trainer.datamodule, ImageData):  # type: ignore[attr-defined]
            rank_zero_info(f"Augmentation: {data.augmentation.describe()}")
        self._overflows = None
        if not self.model.training:  # `load_model` returns eval mode, and Lightning would leave that on.
            self.model.train()

    def on_train_start(self) -> None:
        if self._is_new_run and not self.trainer.fast_dev_run:  # type: ignore[attr-defined]
            self.check_run(self._planned_epochs(self.eps_warmup_epochs or self._warmup_share or 0))
        super().on_train_start()

    def training_step(self, batch: Any, batch_index: int) -> Tensor:
        may_wait = not is_accelerator(self.device) or batch_index % _BATCHES_BETWEEN_GPU_CHECKS == 0
        images, labels = self._training_batch(batch, may_wait=may_wait)
        self._follow_schedule(batch_index)
        self._step_rate = self._highest_rate()
        if self._overflows is None and getattr(self.trainer.precision_plugin, "scaler", None) is not None:
            self._overflows = Overflows(self.model, self.device)

        epoch, epochs = position(self.trainer, batch_index)
        if self._first_length is None or not self.trainer.global_step:
            self._first_length = epochs
        is_lost = math.isinf(self.trainer.num_training_batches) and self.trainer.max_steps <= 0
        warmup = self.eps_warmup_epochs if is_lost else self.warmup_in(min(self._first_length, epochs))
        self.current_eps = self.eps * (min(epoch / warmup, 1) if warmup else 1)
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
        try:
            self._head_check.check_batch(self._on_pixels(self.model), pixels, labels)
        except OneOutputError:
            self._gives_probability = two_classes(self._on_pixels(self.model), pixels).is_probability
            return self._training_batch(batch, may_wait=may_wait)
        if self._is_new_run and self._overrides("forward") and not self._overrides("training_step"):
            check_forward(self, self._on_loaded(self.model), images)
        note_image_shape(self.model, images.shape[1:])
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

    # Validation, testing and prediction.

    def on_validation_epoch_start(self) -> None:
        self._share_buffers()

    def validation_step(self, batch: Any, batch_index: int, dataloader_idx: int = 0) -> None:
        self._score(batch, batch_index, dataloader_idx)

    def test_step(self, batch: Any, batch_index: int, dataloader_idx: int = 0) -> None:
        self._score(batch, batch_index, dataloader_idx)

    def _score(self, batch: Any, batch_index: int, loader: int) -> None:
        images, labels = self.unpack(batch)
        if loader == 0 and self.trainer.validating:
            note_image_shape(self.model, images.shape[1:])
        self.attack_metrics.update(
            self.trainer,
            (images, labels),
            batch_index,
            loader,
            model=self.scored_model,
            attack=self.validation_attack,
            statistics=self.loader_statistics,
            seed=self.seed,
        )

    def on_validation_epoch_end(self) -> None:
        self.attack_metrics.log(self, {"clean": "clean", "robust": "robust"}, prog_bar=True)

    on_test_epoch_end = on_validation_epoch_end

    def predict_step(self, batch: Any, batch_index: int = 0, dataloader_idx: int = 0) -> Tensor:
        """The logits (N, classes) of `scored_model` for the clean images, which need have no labels."""
        images = self.unpack(batch)[0] if self._overrides("unpack") else images_in(batch)
        return forward_logits(
            self if self._overrides("forward") else self._on_loaded(self.scored_model), images
        )

    # Checkpoints. The state dict has the live weights, and the header has the settings and any average.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        with uncounted():  # Describing a network runs it.
            described = header(self.model, epoch=self.current_epoch, eps=self.eps, norm=self.norm)
        described["method"] = self._arguments.describe(self, self.model, tuned_lr=self._assigned_lr)
        checkpoint.setdefault(HEADER, {}).update(saving.data_details(self.trainer) | described)
        saving.save_normalisation(checkpoint, self.model, self.loader_statistics)
        checkpoint[saving.TRAINING] = self._optimizer_record() | {
            "auxiliary_weight": self.auxiliary_weight,
            "first_length": self._first_length,
        }
        self._teachers.leave_out(checkpoint, self, self.model)
        if average := moving_average.average_of(self, self.model):
            average.save_into(checkpoint, self, self.model)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Training goes on from the live weights. Validation, testing and prediction take the average."""
        moving_average.drop(self, self.model)
        record = migrate_training_state(checkpoint, saving.TRAINING, HEADER)
        self._resume_optimizer(record, checkpoint.get("optimizer_states", []))
        if internals.is_fitting(self):
            self.auxiliary_weight, self._first_length = record["auxiliary_weight"], record.get("first_length")
        elif internals.attached_trainer(self):
            checkpoint["state_dict"] = saving.averaged_state(checkpoint)
        saving.restore_normalisation(checkpoint, self.model)
        self._teachers.fill_in(checkpoint, self)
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
        weights: str = "averaged",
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
            weights: `"averaged"` or `"live"`, for a run with weight averaging. Validation scored the average.
            **kwargs: Arguments that replace the saved ones.
        """
        checkpoint = saving.read_checkpoint(checkpoint_path, weights_only is not False)
        if check_choice("weights", weights, ("averaged", "live")) == "averaged":
            checkpoint["state_dict"] = saving.averaged_state(checkpoint)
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
        eps: The budget of the validation attack, as in `Method`.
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
