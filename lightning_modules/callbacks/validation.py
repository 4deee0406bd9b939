"""Validation under attack, for any LightningModule."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from lightning_modules.methods import Method
from lightning_modules.methods.saving import restore_normalisation, save_normalisation
from lightning_modules.metrics import ValidationMetrics
from ra_blocks.attacks import Attack
from ra_blocks.attacks.attack import NormalizedAttack
from ra_blocks.attacks.classifier import refuse_training_twice
from ra_blocks.core.errors import InputError
from ra_blocks.evaluation import inputs


class RobustValidation(Callback):
    """Attacks each validation and test batch of any LightningModule, and logs how the module fares.

    It logs `val_clean_accuracy`, `val_robust_accuracy` and `val_robust_worst_class_accuracy`, and the same
    for `test`. Checkpoint callbacks, early stopping and schedulers can monitor them. Attacked images are held
    to the budget and scored in float32, and each image counts once on any number of processes.

    Args:
        attack: Any `Attack`. For a loader that normalises, pass `attack.normalized(mean, std)`. Checkpoints
            then record those values, so that `load_model` returns a network that takes pixels.
        name: Takes the place of `robust` in the logged names, so that several attacks can be logged.
        network: The attribute that maps images (N, C, H, W) to logits (N, classes), such as `"backbone"`.
            The default is the module's own `forward`.
        unpack: A function from a batch to its images and labels, for a batch of an unusual form.
        seed: Decides the attack's noise.

    Examples:
        >>> import lightning, torch
        >>> from lightning_modules.callbacks import RobustValidation
        >>> from ra_blocks.attacks import PGD
        >>> class Brightness(lightning.LightningModule):
        ...     def forward(self, images):
        ...         light = images.mean((1, 2, 3))
        ...         return torch.stack([1 - light, light], 1)
        ...
        ...     def validation_step(self, batch, index):
        ...         pass
        >>> data = [(torch.full((1, 4, 4), light), 1) for light in (0.52, 0.9)]
        >>> trainer = lightning.Trainer(callbacks=[RobustValidation(PGD("8/255"))], enable_progress_bar=False)
        >>> (scores,) = trainer.validate(Brightness(), torch.utils.data.DataLoader(data), verbose=False)
        >>> scores["val_clean_accuracy"], scores["val_robust_accuracy"]
        (1.0, 0.5)
    """

    def __init__(
        self,
        attack: Attack | NormalizedAttack,
        *,
        name: str = "robust",
        network: str | None = None,
        unpack: Callable[[Any], tuple[Tensor, Tensor]] | None = None,
        seed: int = 0,
    ) -> None:
        if not isinstance(attack, Attack | NormalizedAttack):
            raise InputError(f"attack must be an Attack, such as PGD('8/255'), not {attack!r}.")
        self.attack = attack if isinstance(attack, Attack) else attack.attack
        self.statistics = None if isinstance(attack, Attack) else attack.statistics
        self.name, self.network, self.unpack, self.seed = name, network, unpack, seed
        self._metrics = ValidationMetrics()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if isinstance(pl_module, Method) and self.name == "robust":
            raise InputError("A Method logs val_robust_accuracy itself. Give RobustValidation another name=.")
        if stage == "fit" and not is_overridden("validation_step", pl_module):
            raise InputError(
                "Lightning validates only a module with a validation_step. Add one; it can be empty."
            )
        if self.network is None and not is_overridden("forward", pl_module):
            raise InputError("The module has no forward. Name its network, as in network='model'.")

    def _network_of(self, module: LightningModule) -> Any:
        return attrgetter(self.network)(module) if self.network else module

    def _gets_loaders_images(self, module: LightningModule) -> bool:
        """Whether the attack's statistics say what a module that is not ours is trained on.

        With both `network` and `unpack`, the latter may normalise for an inner network alone.
        """
        return not (isinstance(module, Method) or (self.network and self.unpack))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.statistics and self._gets_loaders_images(pl_module):
            refuse_training_twice(self._network_of(pl_module), self.statistics)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: object,
        batch: object,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        model: Any = pl_module
        statistics, unpack = None, inputs.unpack
        if isinstance(pl_module, Method):
            (model, statistics), unpack = pl_module.for_evaluation(), pl_module.unpack
        self._metrics.update(
            trainer,
            (self.unpack or unpack)(batch),
            batch_idx,
            dataloader_idx,
            model=self._network_of(pl_module) if self.network else model,
            attack=self.attack,
            statistics=self.statistics or statistics,
            seed=self.seed,
        )

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        names = {"robust": self.name, "worst_class": f"{self.name}_worst_class"}
        first = next(c for c in trainer.callbacks if isinstance(c, RobustValidation))  # type: ignore[attr-defined]
        if first is self and not isinstance(pl_module, Method):
            names["clean"] = "clean"
        self._metrics.log(pl_module, names)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Record how the module's images are normalised. A `Method` does that itself."""
        if self._gets_loaders_images(pl_module):
            save_normalisation(checkpoint, self._network_of(pl_module), self.statistics)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._gets_loaders_images(pl_module):
            restore_normalisation(checkpoint, self._network_of(pl_module))

    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end
