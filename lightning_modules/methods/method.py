"""The LightningModule under every training method."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from lightning import LightningModule
from torch import Tensor, nn
from torchmetrics import MeanMetric

from lightning_modules.methods.awp import Network, perturbed_network
from lightning_modules.methods.optimizer import Optimizer
from lightning_modules.methods.schedules import CosineSchedule, Schedule
from ra_blocks.arguments import check_int, check_number
from ra_blocks.attacks import PGD, Attack
from ra_blocks.attacks.attack import check_pixels
from ra_blocks.attacks.guard import untouched
from ra_blocks.attacks.losses import cross_entropy_loss
from ra_blocks.attacks.threat import parse_eps
from ra_blocks.errors import DivergenceError
from ra_blocks.evaluation.referee import Referee, full_precision
from ra_blocks.models.loading import HEADER, header
from ra_blocks.seeds import seeded_generator

_BATCHES_BETWEEN_GPU_CHECKS = 32  # Each check makes the host wait until the GPU has caught up.
_SPLIT_METRICS = ("clean_accuracy", "robust_accuracy")
TRAIN_METRICS = ("train_loss", "train_accuracy")
_LOGGED = (*TRAIN_METRICS, *(f"{split}_{metric}" for split in ("val", "test") for metric in _SPLIT_METRICS))


class Method(LightningModule):
    """The LightningModule under every training method. Subclass it, and override `adversary`, `loss` or both.

    Batches are images of shape (N, C, H, W) in [0, 1], with labels of shape (N,). Each epoch logs
    `train_loss`, `train_accuracy` (on the images trained on), `val_clean_accuracy` and
    `val_robust_accuracy`.

    Args:
        model: Any `nn.Module` from images in [0, 1] to logits of shape (N, classes).
        eps: The training budget in pixel units, as a number or as text such as `"8/255"`.
        norm: The norm of the budget: `"Linf"`, `"L2"` or a registered one.
        optimizer: An `Optimizer`. The default is SGD at a rate of 0.1.
        schedule: How the rate changes over the run. The default is a `CosineSchedule`.
        validation_attack: The attack for validation and testing. The default is PGD-10 at `eps`.
        label_smoothing: The share of each label that is spread over all classes.
        eps_warmup_epochs: Raise the budget linearly from 0 over this many epochs.
        awp_gamma: The size of adversarial weight perturbation (Wu et al. 2020). 0 switches it off.
        awp_start_epoch: The epoch, counted from 0, in which that perturbation starts.
        seed: Decides the attacks' noise. The default is PyTorch's initial seed.

    Example:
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

    def __init__(
        self,
        model: nn.Module,
        *,
        eps: float | str = "8/255",
        norm: str = "Linf",
        optimizer: Optimizer | None = None,
        schedule: Schedule | None = None,
        validation_attack: Attack | None = None,
        label_smoothing: float = 0.0,
        eps_warmup_epochs: float = 0,
        awp_gamma: float = 0.0,
        awp_start_epoch: int = 0,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        self.model = model
        self.eps, self.norm = parse_eps(eps, norm), norm
        self.optimizer_settings = optimizer or Optimizer()
        self.schedule = schedule or CosineSchedule()
        self.validation_attack = validation_attack or PGD(self.eps, norm=norm, steps=10, early_stop=True)
        self.label_smoothing = check_number("label_smoothing", label_smoothing, 0, 1)
        self.eps_warmup_epochs = check_number("eps_warmup_epochs", eps_warmup_epochs)
        self.awp_gamma = check_number("awp_gamma", awp_gamma, 0, 1)
        self.awp_start_epoch = check_int("awp_start_epoch", awp_start_epoch, 0)
        self.seed = torch.initial_seed() if seed is None else check_int("seed", seed, 0)
        # Looking for NaN would drop it from the mean, and make the host wait for a GPU.
        self.means = {name: MeanMetric(nan_strategy="disable") for name in _LOGGED}
        self.metrics = nn.ModuleDict(self.means)  # As modules, they follow this one to its device.
        # In a list, so that it stays out of the state dict and of DDP.
        self._scored = [model]
        self._routes: dict[str, nn.Module] = {}

    def adversary(self, eps: float) -> Attack | None:
        """The training attack at the budget `eps`, which is below `self.eps` during a warm-up."""
        return None

    def loss(
        self, model: Network, images: Tensor, adversarial: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The batch's mean loss, and the logits (N, classes) of `adversarial`.

        `images` and `adversarial` have the shape (N, C, H, W), and `labels` has the shape (N,).
        Call `model`, not `self.model`: under AWP it is the network with perturbed weights.
        """
        logits = model(adversarial)
        return cross_entropy_loss(logits, labels, label_smoothing=self.label_smoothing), logits

    def perturb(self, images: Tensor, labels: Tensor, eps: float, generator: torch.Generator) -> Tensor:
        """The images to train on: `images` with `labels`, attacked at `eps` with noise from `generator`."""
        attack = self.adversary(eps)
        model = self._routes.get("attack", self.model)
        return images if attack is None else attack.on_checked(model, images, labels, generator)

    @property
    def scored_model(self) -> nn.Module:
        """The network that validation scores and `load_model` returns."""
        return self._scored[0]

    def score_with(self, model: nn.Module) -> None:
        self._scored = [model]

    def _route(self, **wrappers: nn.Module) -> None:
        """Send the passes of the `attack` or the `loss` through modules that wrap `self.model`."""
        self._routes = wrappers

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images)

    def on_fit_start(self) -> None:
        if not self.model.training:  # As `load_model` returns it. Lightning would train it so.
            self.model.train()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.optimizer_settings.build(self.model)

    def position(self, batch_index: int) -> tuple[float, float]:
        """The epochs behind the update that this batch belongs to, and the epochs in the run."""
        trainer = self.trainer
        bounded = trainer.max_epochs is not None and trainer.max_epochs > 0
        if math.isinf(trainer.num_training_batches):
            if trainer.max_steps > 0:
                epochs = trainer.max_epochs if bounded and trainer.max_epochs else 1
                return epochs * trainer.global_step / trainer.max_steps, epochs
            return self.current_epoch, trainer.max_epochs if bounded and trainer.max_epochs else math.inf
        updates = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
        limits = [
            trainer.max_epochs if bounded else None,
            trainer.max_steps > 0 and trainer.max_steps / updates,
        ]
        done = self.current_epoch + batch_index // trainer.accumulate_grad_batches / updates
        return done, min((limit for limit in limits if limit), default=math.inf)

    def training_step(self, batch: Sequence[Tensor], batch_index: int) -> Tensor:
        images, labels = batch[0], batch[1]
        may_wait = not images.is_cuda or batch_index % _BATCHES_BETWEEN_GPU_CHECKS == 0
        if may_wait:
            check_pixels(images)
        epoch, epochs = self.position(batch_index)
        if math.isfinite(epochs):
            self.optimizer_settings.apply(self.trainer.optimizers[0], self.schedule(epoch, epochs))
        eps = self.eps * min(epoch / self.eps_warmup_epochs, 1) if self.eps_warmup_epochs else self.eps

        stream = (self.seed, "attack", self.current_epoch, batch_index, self.global_rank)
        noise_device = images.device if images.is_cuda else "cpu"
        adversarial = self.perturb(images, labels, eps, seeded_generator(*stream, device=noise_device))
        network: Network = self._routes.get("loss", self.model)
        if self.awp_gamma and self.current_epoch >= self.awp_start_epoch:
            network = perturbed_network(
                self.model, lambda probe: self.loss(probe, images, adversarial, labels)[0], self.awp_gamma
            )
        loss, logits = self.loss(network, images, adversarial, labels)
        self._add("train_loss", loss.detach().expand(len(labels)))
        if may_wait and not (total := self.means["train_loss"].mean_value).isfinite():
            raise DivergenceError(
                f"The loss became {total.item()} by epoch {self.current_epoch + 1}, batch {batch_index + 1}. "
                "Earlier checkpoints are intact. Lower optimizer.lr or set trainer.gradient_clip_val."
            )
        self._add("train_accuracy", logits.argmax(1) == labels)
        return loss

    def on_train_epoch_end(self) -> None:
        self._share_buffers()
        self._log_means(*TRAIN_METRICS)
        self.log("lr", self.trainer.optimizers[0].param_groups[0]["lr"], sync_dist=True)

    def on_validation_epoch_start(self) -> None:
        self._share_buffers()

    def validation_step(self, batch: Sequence[Tensor], batch_index: int) -> None:
        self._score("val", batch[0], batch[1])

    def test_step(self, batch: Sequence[Tensor], batch_index: int) -> None:
        self._score("test", batch[0], batch[1])

    def on_validation_epoch_end(self) -> None:
        self._log_means(*(f"val_{metric}" for metric in _SPLIT_METRICS))

    def on_test_epoch_end(self) -> None:
        self._log_means(*(f"test_{metric}" for metric in _SPLIT_METRICS))

    def _score(self, split: str, images: Tensor, labels: Tensor) -> None:
        clean = robust = labels.bool()
        if len(labels):  # The last batch of a process can be empty, so that no image counts twice.
            check_pixels(images)
            with untouched(self.scored_model), full_precision(images.device):
                referee = Referee(
                    self.scored_model,
                    images.clamp(0, 1),
                    labels.clone(),
                    seed=self.seed,
                    batch_size=len(labels),
                )
                referee.challenge("validation", self.validation_attack)
            clean, robust = referee.clean, referee.standing
        self._add(f"{split}_clean_accuracy", clean)
        self._add(f"{split}_robust_accuracy", robust)

    def _add(self, name: str, values: Tensor) -> None:
        """Count one value for each image."""
        self.means[name].update(values.float(), torch.ones_like(values, dtype=torch.float32))

    def _log_means(self, *names: str) -> None:
        for name in names:
            if self.means[name].update_called:
                self.log(name, self.means[name].compute(), prog_bar=True, sync_dist=True, reduce_fx="max")
            self.means[name].reset()

    def _share_buffers(self) -> None:
        """Give every process the first one's BatchNorm statistics, which are the ones saved."""
        if self.trainer.world_size > 1:
            for model in dict.fromkeys([self.model, self.scored_model]):
                for buffer in model.buffers():
                    dist.broadcast(buffer, src=0)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        described = header(self.model, epoch=self.current_epoch, eps=self.eps, norm=self.norm)
        checkpoint.setdefault(HEADER, {}).update(described)
        if self.scored_model is not self.model:
            checkpoint[HEADER]["weights"] = self.scored_model.state_dict()
