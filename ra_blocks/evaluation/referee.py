"""Checking what an attack returns against the budget, and classifying it again."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor, nn

from ra_blocks.attacks.attack import Attack, changed
from ra_blocks.attacks.guard import is_device_error
from ra_blocks.attacks.noise import fingerprints, image_generators, per_image
from ra_blocks.attacks.objectives import is_correct, logits_of, margin
from ra_blocks.core.errors import InputError, first_line
from ra_blocks.evaluation.inputs import check_logits
from ra_blocks.evaluation.precision import attack_precision, attacks_use_tf32

ROUNDING = 0.01
"""A margin below this share of the logits' spread may have had another sign under TensorFloat-32."""


class Referee:
    """Holds a set of images, runs attacks on them, and keeps each image's worst case.

    The model must be in eval mode and full precision.

    Attributes:
        clean, standing: Per image, whether it is correct as given, and after every attack so far.
        adversarial, predictions: The first misclassified form of each image, else the clean one.
        not_finite: Per image, whether any form of it gave NaN or infinite logits.
        faults: How many images each attack returned outside the budget, by its name.
        left_out: The error of each attack that could not run, by its name.
    """

    def __init__(
        self, model: nn.Module, images: Tensor, labels: Tensor, *, seed: int, batch_size: int
    ) -> None:
        self.model, self.images, self.labels = model, images, labels
        self.seed, self.batch_size = seed, batch_size
        self.fingerprints = fingerprints(images)
        self._rule_on_clean()
        check_logits(self.logits, labels)
        self.not_finite = ~self.logits.max(1).values.isfinite()
        self.faults: Counter[str] = Counter()
        self.left_out: dict[str, str] = {}
        self.restart(self.clean)

    def _rule_on_clean(self) -> None:
        self.logits = self.score(self.images)
        self.clean = is_correct(self.logits, self.labels)

    def verdicts(self) -> Tensor:
        """Each image's score after the attacks so far: true or false, or for a random model a share."""
        return self.standing.clone()

    def clean_verdicts(self) -> Tensor:
        return self.clean

    @contextmanager
    def if_it_runs(self, name: str) -> Iterator[None]:
        """For an attack that the result can do without. An error puts it on the list of those left out."""
        try:
            yield
        except Exception as error:
            if isinstance(error, InputError) or is_device_error(error):
                raise
            self.left_out.setdefault(name, first_line(error))

    def restart(self, standing: Tensor) -> None:
        """Begin again, as for another budget, with only these images left to attack."""
        self.standing = standing.clone()
        self.adversarial, self.predictions = self.images.clone(), self.logits.argmax(1)

    def score(self, images: Tensor) -> Tensor:
        return torch.cat([logits_of(self.model, batch) for batch in images.split(self.batch_size)])

    def challenge(self, name: str, attack: Attack) -> None:
        """Attack the images still standing; all in one call if the attack makes its own batches."""
        rows = self.standing.nonzero()[:, 0]
        if len(rows) and attack.eps > 0:
            for batch in rows.split(len(rows) if attack.makes_own_batches else self.batch_size):
                self.attack_rows(name, attack, batch)

    def attack_rows(self, name: str, attack: Attack, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Attack these rows and rule on them. Returns the admitted images and their logits."""
        admitted, logits = self._attack_rows(name, attack, rows, attack_precision())
        if attacks_use_tf32():
            # The attack may have stopped at a point that only its rounding misclassified.
            is_close = -margin(logits, self.labels[rows]) < ROUNDING * (logits.amax(1) - logits.amin(1))
            has_moved = self._has_moved(rows, admitted)
            if len(again := (self.standing[rows] & is_close & has_moved).nonzero()[:, 0]):
                attack = changed(attack, clean_outputs=None, log=None)
                admitted[again], logits[again] = self._attack_rows(name, attack, rows[again], nullcontext())
        return admitted, logits

    def _attack_rows(
        self, name: str, attack: Attack, rows: Tensor, precision: AbstractContextManager[None]
    ) -> tuple[Tensor, Tensor]:
        clean, labels = self.images[rows], self.labels[rows]
        prints = [self.fingerprints[i] for i in rows.tolist()]
        generators = image_generators(prints, self.seed, type(attack).__name__, getattr(attack, "loss", ""))
        attack, model = self._attack_and_model(attack)
        with precision:
            found = attack(model, clean.clone(), labels, generator=generators).to(clean.dtype)
        if found.shape != clean.shape:
            raise InputError(f"{name} returned images of shape {list(found.shape)} for {list(clean.shape)}.")

        finite = found.flatten(1).isfinite().all(1)
        admitted = attack.threat.project(torch.where(per_image(finite, found), found, clean), clean)
        self.faults[name] += int((~finite | ((admitted - found).flatten(1).abs().amax(1) > 1e-5)).sum())
        return admitted, self._rule_on_attacked(rows, admitted)

    def _has_moved(self, rows: Tensor, admitted: Tensor) -> Tensor:
        return (admitted != self.images[rows]).flatten(1).any(1)

    def _attack_and_model(self, attack: Attack) -> tuple[Attack, nn.Module]:
        return attack, self.model

    def _rule_on_attacked(self, rows: Tensor, admitted: Tensor) -> Tensor:
        # An image that came back unchanged needs no second pass.
        logits, moved = self.logits[rows], self._has_moved(rows, admitted).nonzero()[:, 0]
        if len(moved):
            logits[moved] = self.score(admitted[moved])
        self._record(rows, admitted, logits)
        return logits

    def rule_on(self, images: Tensor) -> Tensor:
        """Score another form of every image, which no budget bounds. Returns which are correct."""
        return self._record(torch.arange(len(images), device=images.device), images, self.score(images))

    def _record(self, rows: Tensor, images: Tensor, logits: Tensor) -> Tensor:
        correct = is_correct(logits, self.labels[rows])
        broken = self.standing[rows] & ~correct
        self.standing[rows] &= correct
        self.adversarial[rows] = torch.where(per_image(broken, images), images, self.adversarial[rows])
        self.predictions[rows] = torch.where(broken, logits.argmax(1), self.predictions[rows])
        self.not_finite[rows] |= ~logits.max(1).values.isfinite()
        return correct
