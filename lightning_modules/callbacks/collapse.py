"""Catch catastrophic overfitting in single-step training, and recover from it."""

import functools
import logging
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning import Callback, Trainer
from torch import Tensor, nn

from lightning_modules.methods import Method
from lightning_modules.methods.checks import RUNNING_STATISTICS
from lightning_modules.methods.moving_average import average_of
from lightning_modules.methods.progress import position
from lightning_modules.runtime.lightning_internals import batches_begun
from lightning_modules.runtime.processes import from_each_process
from ra_blocks.attacks import FGSM, PGD, Attack, Fast
from ra_blocks.attacks.classifier import as_labels, top_class
from ra_blocks.core.arguments import check_bool, check_int, check_number
from ra_blocks.core.errors import InputError
from ra_blocks.core.migrations import migrate_guard_state
from ra_blocks.core.passes import uncounted
from ra_blocks.evaluation.evaluator import score_batch
from ra_blocks.models.weights import uncompiled_name

logger = logging.getLogger("ra_blocks")

_FEWEST_IMAGES = 32
"""On fewer images, two attacks could differ by chance as much as they do after a collapse."""
_UPDATES_BETWEEN_PROBES = 100
_RECOVERY_STEPS = 5
_FIRST_RECOVERY = 0.1
"""The share of the run that takes those steps. If they are needed again, so does all the rest."""


@dataclass
class _State:
    """What a checkpoint keeps of the guard.

    Attributes:
        best: The highest robust accuracy in a validation.
        sound: The `step`, `eps`, `robust` accuracy and the `weights` when the network was last found sound.
        until: The epoch, which can be fractional, up to which the attack takes more steps.
        probed: For each batch of an unfinished probe, how many images withstood each attack, and the labels.
    """

    best: float = 0.0
    message: str | None = None
    events: list[str] = field(default_factory=list)
    sound: dict[str, Any] | None = None
    until: float = 0.0
    next_probe: int = _UPDATES_BETWEEN_PROBES
    probed: list[list[int]] = field(default_factory=list)


def _learned(network: nn.Module) -> dict[str, Tensor]:
    statistics = [(name, each) for name, each in network.named_buffers() if name.endswith(RUNNING_STATISTICS)]
    return {uncompiled_name(name): each.detach() for name, each in (*network.named_parameters(), *statistics)}


def _chance(labels: Sequence[int]) -> float:
    """The accuracy that a network can reach with no regard to the images."""
    return max(Counter(labels).values(), default=0) / max(len(labels), 1)


class CollapseGuard(Callback):
    """Keeps single-step training from ending in catastrophic overfitting.

    Such a network resists one attack step, and no stronger attack. The guard looks for three signs:

    - Every 100 updates, on training images: accuracy under one step is far above that under PGD-10.
    - After a validation: robust accuracy has fallen sharply, and that under the training attack has not.
    - On a few validation images: accuracy under `fast` is less than a sixth of that under the validation
      attack or FGSM. That epoch's `val_robust_accuracy` is then at most that under `fast`.

    If the network was robust before, it has collapsed, and gets back the weights that it last had while it
    was sound. Either way, the method then trains on PGD-5 for a tenth of the run. After a second sign, it
    does so to the end. The schedule and the optimiser's state go on as they were.

    Args:
        drop: The smallest fall or gap that counts, as a fraction of the images. A small network's best can
            be under `drop`, so a fall to a third of a best above half of `drop` counts too. The first gap
            to a single step must be twice `drop`.
        samples: How many images the first and the last sign are sought on. With under 32, they are not.
        recover: Whether to change the training of a single-step method. Otherwise, a collapse only sets
            `message`.

    Examples:
        >>> import lightning, timm, torch
        >>> from lightning_modules import FastAT
        >>> from lightning_modules.callbacks import CollapseGuard
        >>> method, callback = FastAT(timm.create_model("ra_wrn_tiny")), CollapseGuard(drop=0.2)
        >>> loader = torch.utils.data.DataLoader([(torch.rand(3, 8, 8), 1)] * 8, batch_size=4)
        >>> quiet = dict(enable_progress_bar=False, enable_model_summary=False)
        >>> lightning.Trainer(max_epochs=2, callbacks=[callback], **quiet).fit(method, loader, loader)
        >>> callback.message, callback.events  # No collapse.
        (None, [])
    """

    def __init__(self, drop: float = 0.2, samples: int = 64, recover: bool = True) -> None:
        self.drop = check_number("collapse.drop", drop, 0, 1)
        self.samples = check_int("collapse.samples", samples, 0)
        self.recover = check_bool("collapse.recover", recover)
        self._state = _State()
        self._sampled: list[tuple[Tensor, Tensor]] = []
        self._gap: str | None = None
        self._chance, self._batch_size = 0.0, 1

    @property
    def message(self) -> str | None:
        """What showed the latest collapse, if there was one."""
        return self._state.message

    @property
    def events(self) -> list[str]:
        """A sentence for each time that the guard changed the training."""
        return self._state.events

    def setup(self, trainer: Trainer, pl_module: Method, stage: str) -> None:
        if not isinstance(pl_module, Method):
            raise InputError(f"CollapseGuard needs one of our methods, not a {type(pl_module).__name__}.")
        if stage == "fit" and not trainer.global_step:
            self._state = _State()

    def _count_robust(
        self, method: Method, network: nn.Module, images: Tensor, labels: Tensor, attacks: Sequence[Attack]
    ) -> int:
        """How many of the images `network` gets right under all of `attacks`."""
        with uncounted():
            _, robust = score_batch(
                network,
                images,
                labels,
                attacks,
                statistics=method.loader_statistics,
                seed=method.seed,
                batch_size=self._batch_size,
                bfloat16=method.trainer.precision == "bf16-mixed",
            )
        return int(robust.sum())

    def _has_fallen(self, before: float, now: float) -> bool:
        return before - now > self.drop or (before > self.drop / 2 and now < before / 3)

    def _sound_accuracy(self, eps: float) -> float:
        """Having been robust at a much smaller budget, early in a warm-up, does not count."""
        sound = self._state.sound
        return sound["robust"] if sound and sound["eps"] >= 0.8 * eps else 0.0

    # Within an epoch.

    def on_train_batch_start(self, trainer: Trainer, pl_module: Method, batch: Any, batch_idx: int) -> None:
        pl_module.recovery_steps = _RECOVERY_STEPS * (position(trainer, batch_idx)[0] < self._state.until)

    def on_train_end(self, trainer: Trainer, pl_module: Method) -> None:
        pl_module.recovery_steps = 0

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: Method, outputs: object, batch: Any, batch_idx: int
    ) -> None:
        """A probe goes on over further updates until it has had enough images."""
        state, eps = self._state, pl_module.current_eps
        is_due = trainer.global_step >= state.next_probe and self.samples >= _FEWEST_IMAGES
        if not (is_due and eps) or (batch_idx + 1) % trainer.accumulate_grad_batches:
            return
        images, labels = pl_module.unpack(batch)
        self._batch_size = wanted = math.ceil(self.samples / trainer.world_size)
        images, labels = images[:wanted], top_class(as_labels(labels))[:wanted]
        attacks = (
            PGD(eps, norm=pl_module.norm, steps=1, step_size=eps),
            PGD(eps, norm=pl_module.norm, steps=10, loss="cw", early_stop=True),
        )
        own = [self._count_robust(pl_module, pl_module.model, images, labels, [a]) for a in attacks]
        state.probed += from_each_process(trainer, [*own, *labels.tolist()])
        seen = [label for row in state.probed for label in row[2:]]
        if len(seen) < self.samples:
            return
        apparent, robust = (sum(row[column] for row in state.probed) / len(seen) for column in (0, 1))
        state.probed, state.next_probe = [], trainer.global_step + _UPDATES_BETWEEN_PROBES
        if apparent - robust > (self.drop if state.events else 2 * self.drop):
            sign = f"accuracy is {apparent:.1%} under one step and only {robust:.1%} under PGD-10"
            has_fallen = self._has_fallen(self._sound_accuracy(eps), robust)
            self._respond(
                trainer, pl_module, f"on {len(seen)} training images, {sign}", has_fallen=has_fallen
            )
        elif apparent - robust <= self.drop and robust > _chance(seen):
            self._keep(trainer, pl_module, robust)

    # After a validation.

    def _follows_training(self, trainer: Trainer, pl_module: Method) -> bool:
        return not trainer.sanity_checking and pl_module.running_mean("train_accuracy").update_called

    def on_validation_start(self, trainer: Trainer, pl_module: Method) -> None:
        self._sampled, self._gap, self._batch_size = [], None, 1

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: Method,
        outputs: object,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        """Take images from all over the first loader, which may be sorted by class."""
        wanted, batches = math.ceil(self.samples / trainer.world_size), trainer.num_val_batches[0]
        due = wanted if math.isinf(batches) else math.ceil(wanted * (batch_idx + 1) / batches)
        if dataloader_idx == 0 and (missing := due - sum(len(labels) for _, labels in self._sampled)) > 0:
            images, labels = pl_module.unpack(batch)
            self._batch_size = max(self._batch_size, len(images))
            if len(images) and all(images.shape[1:] == kept.shape[1:] for kept, _ in self._sampled):
                rows = slice(0, None, max(len(images) // missing, 1))
                images, labels = (part[rows][:missing].clone() for part in (images, as_labels(labels)))
                self._sampled.append((images, top_class(labels)))

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: Method) -> None:
        sampled, self._sampled = self._sampled, []
        if not (pl_module.attack_metrics.has_batches and self._follows_training(trainer, pl_module)):
            return
        images, labels = map(torch.cat, zip(*sampled, strict=True)) if sampled else [torch.empty(0)] * 2
        seen = [label for part in from_each_process(trainer, labels.tolist()) for label in part]
        count, self._chance = len(seen), _chance(seen)
        if pl_module.current_eps < pl_module.eps or pl_module.recovery_steps or count < _FEWEST_IMAGES:
            return

        own = pl_module.validation_attack
        attacks: dict[str, list[Attack]] = {
            "the validation attack": [own],
            "FGSM": [FGSM(own.eps, norm=own.norm)],
            "fast": [own, Fast(own.eps, norm=own.norm, batch_size=self._batch_size)],
        }

        @functools.cache
        def accuracy(name: str) -> float:
            network = pl_module.scored_model
            robust = self._count_robust(pl_module, network, images, labels, attacks[name]) if sampled else 0
            return sum(from_each_process(trainer, robust)) / count

        # FGSM needs a wider gap, since it is also far weaker than `fast` early in a healthy run.
        for name, gap in (("the validation attack", self.drop), ("FGSM", 2 * self.drop)):
            if (apparent := accuracy(name)) <= gap:  # No gap is possible, so `fast` need not run.
                continue
            if apparent - (robust := accuracy("fast")) > gap and robust < apparent / 6:
                self._gap = (
                    f"on {count} validation images, accuracy is {apparent:.1%} under {name} and only "
                    f"{robust:.1%} under fast"
                )
                pl_module.attack_metrics.robust_ceiling = robust
                return

    def on_validation_end(self, trainer: Trainer, pl_module: Method) -> None:
        if not self._follows_training(trainer, pl_module):
            return
        state, robust = self._state, float(trainer.callback_metrics["val_robust_accuracy"])
        single_step = float(pl_module.running_mean("train_accuracy").compute())
        before = max(state.best, self._sound_accuracy(pl_module.eps) if self._gap else 0)
        has_fallen, sign = self._has_fallen(before, robust), self._gap
        if sign is None and has_fallen and single_step - robust > self.drop:
            sign = (
                f"multi-step accuracy fell from {state.best:.1%} to {robust:.1%}, "
                f"with {single_step:.1%} under the training attack"
            )
        if sign is not None:
            self._respond(trainer, pl_module, sign, has_fallen=has_fallen)
        elif robust > max(self._chance, state.best - self.drop / 2):
            state.best = max(state.best, robust)
            if not average_of(pl_module, pl_module.model):  # An average says little of the live weights.
                self._keep(trainer, pl_module, robust)

    # What follows from a sign, or from none.

    def _keep(self, trainer: Trainer, method: Method, robust: float) -> None:
        kept = _learned(method.model) if self.recover and method.is_single_step else {}
        weights = {name: tensor.to("cpu", copy=True) for name, tensor in kept.items()}
        self._state.sound = {
            "step": trainer.global_step,
            "eps": method.current_eps,
            "robust": robust,
            "weights": weights,
        }

    def _go_back(self, method: Method, weights: dict[str, Tensor]) -> None:
        if average := average_of(method, method.model):
            average.swap_out(method.model)
        with torch.inference_mode(False):
            for name, tensor in _learned(method.model).items():
                tensor.copy_(weights[name])
        if average:
            average.update(method.model, 0.0)

    def _respond(self, trainer: Trainer, method: Method, sign: str, *, has_fallen: bool) -> None:
        state, (epoch, epochs) = self._state, position(trainer, batches_begun(trainer))
        recovers = self.recover and method.is_single_step
        if (state.events and epoch <= state.until) or not (
            recovers or (has_fallen and state.message is None)
        ):
            return
        what = "Training collapsed" if has_fallen else "One step did not make the network robust"
        note = f"{what} in epoch {trainer.current_epoch + 1}: {sign}."
        if has_fallen:
            state.message = note
        if recovers:
            if has_fallen and state.sound:
                self._go_back(method, state.sound["weights"])
                note += f" The weights went back to those of step {state.sound['step']}."
            span = _FIRST_RECOVERY * epochs if epochs < math.inf else 1
            is_blind = math.isinf(trainer.num_training_batches)  # Then only whole epochs are counted.
            state.until = math.inf if state.events else epoch + span + is_blind
            if epoch < epochs:
                until = "from now on" if state.until >= epochs else f"for {span:.3g} epoch(s)"
                note += f" The attack takes {_RECOVERY_STEPS} steps {until}."
            state.events.append(f"After step {trainer.global_step}: {note}")
        if trainer.is_global_zero:
            logger.warning(note)

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self._state))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state = _State(**migrate_guard_state(state_dict))
