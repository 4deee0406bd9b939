"""Scoring a model under attack: what an attack returns is held to the budget, and classified in float32."""

import functools
import pickle
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ra_blocks.attacks.attack import Attack, changed, masked
from ra_blocks.attacks.classifier import (
    OneOutputError,
    Statistics,
    as_labels,
    check_label_values,
    check_logits,
    check_pixels,
    on_pixels,
    top_class,
    two_classes,
)
from ra_blocks.attacks.eot import Averaged
from ra_blocks.attacks.noise import fingerprints, image_generators, per_image
from ra_blocks.attacks.objectives import is_correct, logits_of, margin
from ra_blocks.attacks.pgd import PGD
from ra_blocks.core.errors import InputError, first_line
from ra_blocks.core.guard import differ, is_device_error, materialize, seed_globally, untouched
from ra_blocks.core.seeds import derive_seed


class TF32(NamedTuple):
    """Where CUDA may round float32 to TensorFloat-32."""

    convolutions: bool
    matmul: bool


_outside: ContextVar[TF32] = ContextVar("outside", default=TF32(False, False))  # noqa: B039  It is immutable.


def _allowed() -> TF32:
    """Reading one of the older switches, `allow_tf32`, raises if these disagree."""
    backends: Any = torch.backends
    return TF32(backends.cudnn.conv.fp32_precision == "tf32", backends.cuda.matmul.fp32_precision == "tf32")


@contextmanager
def _allowing(tf32: TF32) -> Iterator[None]:
    """Set both generations of switches alike, so that the user's code can read either."""
    backends: Any = torch.backends
    cudnn = backends.cudnn
    with ExitStack() as restore:
        for switch in (cudnn.conv, cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul):
            restore.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
        convolutions, matmul = True, "highest"  # The defaults, which a user of the newer ones has left alone.
        with suppress(RuntimeError):
            convolutions = cudnn.allow_tf32
        with suppress(RuntimeError):
            matmul = torch.get_float32_matmul_precision()
        restore.callback(setattr, cudnn, "allow_tf32", convolutions)
        restore.callback(torch.set_float32_matmul_precision, matmul)
        cudnn.allow_tf32 = tf32.convolutions
        torch.set_float32_matmul_precision("high" if tf32.matmul else "highest")
        cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "tf32" if tf32.convolutions else "ieee"
        yield


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Switch off autocast and TensorFloat-32, and cuDNN's tuning, which each new batch size would repeat."""
    with ExitStack() as stack:
        if device.type == "cuda":
            stack.callback(_outside.reset, _outside.set(_allowed()))
            stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
            stack.enter_context(_allowing(TF32(False, False)))
            torch.backends.cudnn.benchmark = False
        stack.enter_context(torch.autocast(device.type, enabled=False))
        yield


def attacks_use_tf32() -> bool:
    """Whether `attack_precision` allows TensorFloat-32, which the verdicts never use."""
    return any(_outside.get())


def attack_precision() -> AbstractContextManager[None]:
    """Within `full_precision`, allow TensorFloat-32 again wherever it was allowed outside."""
    return _allowing(_outside.get()) if attacks_use_tf32() else nullcontext()


ROUNDING = 0.01
"""A margin below this share of the logits' spread may have had another sign in the attack's precision."""


class Evaluator:
    """Holds a set of images, runs attacks on them, and keeps each image's worst case.

    The model must be in eval mode and full precision.

    Attributes:
        clean, robust: Per image, whether it is correct as given, and after every attack so far.
        adversarial, predictions: The first misclassified form of each image, else the clean one.
        not_finite: Per image, whether any form of it gave NaN or infinite logits.
        outside_budget: How many images each attack returned outside the budget, by its name.
        left_out: The error of each attack that could not run, by its name.
        mask: The pixels that attacks may change, if not all.
        bfloat16: Whether PGD takes its steps in that precision.
    """

    mask: Tensor | None = None
    bfloat16 = False

    def __init__(
        self, model: nn.Module, images: Tensor, labels: Tensor, *, seed: int, batch_size: int
    ) -> None:
        self.model, self.images, self.labels = model, images, labels
        self.seed, self.batch_size = seed, batch_size
        self.fingerprints = fingerprints(images)
        self._score_clean()
        check_logits(self.logits, labels)
        self.not_finite = ~self.logits.max(1).values.isfinite()
        self.outside_budget: Counter[str] = Counter()
        self.left_out: dict[str, str] = {}
        self.restart()

    def _score_clean(self) -> None:
        self.logits = self.classify(self.images)
        self.clean = is_correct(self.logits, self.labels)

    def robust_scores(self) -> Tensor:
        """Each image's score after the attacks so far: true or false, or for a random model a share."""
        return self.robust.clone()

    def clean_scores(self) -> Tensor:
        return self.clean

    def restart(self) -> None:
        """Forget what the attacks have found."""
        self.robust = self.clean.clone()
        self.adversarial, self.predictions = self.images.clone(), self.logits.argmax(1)

    def classify(self, images: Tensor) -> Tensor:
        return torch.cat([logits_of(self.model, batch) for batch in images.split(self.batch_size)])

    def run(self, name: str, attack: Attack, rows: Tensor | None = None) -> None:
        """Attack `rows`, by default the robust ones. An optional attack that fails is left out."""
        rows = self.robust.nonzero()[:, 0] if rows is None else rows
        if len(rows) == 0 or attack.eps == 0:
            return
        try:
            for batch in rows.split(len(rows) if attack.makes_own_batches else self.batch_size):
                self.attack_rows(name, attack, batch)
        except Exception as error:
            if not attack._is_optional or isinstance(error, InputError) or is_device_error(error):
                raise
            self.left_out.setdefault(name, first_line(error))

    def attack_rows(self, name: str, attack: Attack, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Attack these rows and score them. Returns the admitted images and their logits."""
        precision = attack_precision()
        if is_bfloat16 := self.bfloat16 and type(attack) is PGD:
            precision = torch.autocast(self.images.device.type, torch.bfloat16, cache_enabled=False)
        admitted, logits = self._attack_rows(name, attack, rows, precision)
        if is_bfloat16 or attacks_use_tf32():
            # The attack may have stopped at a point that only its rounding misclassified.
            is_close = -margin(logits, self.labels[rows]) < ROUNDING * (logits.amax(1) - logits.amin(1))
            has_moved = self._has_moved(rows, admitted)
            if len(again := (self.robust[rows] & is_close & has_moved).nonzero()[:, 0]):
                attack = changed(attack, clean_outputs=None, log=None)
                admitted[again], logits[again] = self._attack_rows(name, attack, rows[again], nullcontext())
        return admitted, logits

    def _attack_rows(
        self, name: str, attack: Attack, rows: Tensor, precision: AbstractContextManager[None]
    ) -> tuple[Tensor, Tensor]:
        clean, labels = self.images[rows], self.labels[rows]
        prints = [self.fingerprints[i] for i in rows.tolist()]
        generators = image_generators(prints, self.seed, type(attack).__name__, getattr(attack, "loss", ""))
        attack, model = self._attack_and_model(masked(attack, self.mask))
        with precision:
            found = attack(model, clean.clone(), labels, generator=generators).to(clean.dtype)
        if found.shape != clean.shape:
            raise InputError(f"{name} returned images of shape {list(found.shape)} for {list(clean.shape)}.")

        finite = found.flatten(1).isfinite().all(1)
        admitted = attack.threat.project(torch.where(per_image(finite, found), found, clean), clean)
        self.outside_budget[name] += int(
            (~finite | ((admitted - found).flatten(1).abs().amax(1) > 1e-5)).sum()
        )
        return admitted, self.score_attacked(rows, admitted)

    def _has_moved(self, rows: Tensor, admitted: Tensor) -> Tensor:
        return (admitted != self.images[rows]).flatten(1).any(1)

    def _attack_and_model(self, attack: Attack) -> tuple[Attack, nn.Module]:
        return attack, self.model

    def score_attacked(self, rows: Tensor, admitted: Tensor) -> Tensor:
        # An image that came back unchanged needs no second pass.
        logits, moved = self.logits[rows], self._has_moved(rows, admitted).nonzero()[:, 0]
        if len(moved):
            logits[moved] = self.classify(admitted[moved])
        self._record(rows, admitted, logits)
        return logits

    def score_corrupted(self, images: Tensor) -> Tensor:
        """Score another form of every image, which no budget bounds. Returns which are correct."""
        return self._record(torch.arange(len(images), device=images.device), images, self.classify(images))

    def _record(self, rows: Tensor, images: Tensor, logits: Tensor) -> Tensor:
        correct = is_correct(logits, self.labels[rows])
        broken = self.robust[rows] & ~correct
        self.robust[rows] &= correct
        self.adversarial[rows] = torch.where(per_image(broken, images), images, self.adversarial[rows])
        self.predictions[rows] = torch.where(broken, logits.argmax(1), self.predictions[rows])
        self.not_finite[rows] |= ~logits.max(1).values.isfinite()
        return correct


def score_batch(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    attacks: Sequence[Attack],
    *,
    statistics: Statistics | None,
    seed: int,
    batch_size: int,
    bfloat16: bool = False,
) -> tuple[Tensor, Tensor]:
    """Whether each image is correct as given, and under all of `attacks`. Validation scores by this.

    Args:
        images, labels: As a loader gives them. A mixed label counts as its largest class.
        statistics: How the loader has normalised the images, if it has.
        bfloat16: Whether PGD may take its steps in that precision. The verdicts are always in float32.
    """
    check_label_values(labels)
    labels = as_labels(labels)
    if images.is_floating_point():
        images = images.to(torch.promote_types(images.dtype, torch.float32))
    pixels = statistics.to_pixels(images) if statistics else images
    check_pixels(pixels, statistics)
    materialize(model := on_pixels(model, statistics), pixels)
    with untouched(model), full_precision(pixels.device):
        classes = top_class(labels).clone()
        begin = functools.partial(
            Evaluator, images=pixels.clamp(0, 1), labels=classes, seed=seed, batch_size=batch_size
        )
        try:
            evaluator = begin(model)
        except OneOutputError:
            evaluator = begin(two_classes(model, pixels))
        check_logits(evaluator.logits, labels)
        evaluator.bfloat16 = bfloat16
        for attack in attacks:
            evaluator.run(type(attack).__name__, attack)
    return evaluator.clean, evaluator.robust


CALLS = 16
"""A model that tosses one coin for each call passes for deterministic once in 2**15 times."""
CALLS_AFTER_A_DRAW = 400
"""For a model that was seen to use a global random state, whose noise may be rare."""


def _random_states(device: torch.device) -> bytes:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    return pickle.dumps([[state.numpy() for state in states], random.getstate(), np.random.get_state()])


def is_random(model: nn.Module, images: Tensor) -> bool:
    """Whether the same images give different logits from call to call."""
    before, first = _random_states(images.device), logits_of(model, images)
    calls = CALLS if _random_states(images.device) == before else CALLS_AFTER_A_DRAW
    return any(differ(first, logits_of(model, images)) for _ in range(calls - 1))


class RandomEvaluator(Evaluator):
    """Scores each image by the share of `draws` in which it is correct.

    It keeps the worst attacked form of each image, and scores that on new draws: the draws that chose a form
    would flatter the attack. An image is `robust`, and meets the next attack, while any draw gets it right.
    """

    def __init__(
        self, model: nn.Module, images: Tensor, labels: Tensor, *, seed: int, batch_size: int, draws: int
    ) -> None:
        self.draws, self._scorings = draws, 0
        super().__init__(model, images, labels, seed=seed, batch_size=batch_size)

    def _score_clean(self) -> None:
        shares, self._clean_attack_score, self.logits = self._draw(self.images, self.labels)
        self.clean, self._clean_shares = shares > 0, shares

    def _draw(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each image's share of correct draws, its attack score, and its mean logits.

        The attack score is higher where fewer draws are correct, and the margin breaks ties.
        """
        # An attack puts the random state back, and its draws must not come again.
        self._scorings += 1
        seed_globally(derive_seed(self.seed, "draws", self.fingerprints[0], self._scorings))
        draws = [self.classify(images) for _ in range(self.draws)]
        shares = torch.stack([is_correct(logits, labels) for logits in draws]).sum(0) / self.draws
        mean = torch.stack(draws).mean(0)
        relative = (margin(mean, labels) / (mean.amax(1) - mean.amin(1))).nan_to_num(0.0)
        return shares, relative / (4 * self.draws) - shares, mean

    def restart(self) -> None:
        super().restart()
        self._shares, self._attack_score = self._clean_shares.clone(), self._clean_attack_score.clone()

    def robust_scores(self) -> Tensor:
        return self._shares.clone()

    def clean_scores(self) -> Tensor:
        return self._clean_shares

    def _attack_and_model(self, attack: Attack) -> tuple[Attack, nn.Module]:
        if attack.averages_draws:
            return attack, self.model
        return changed(attack, early_stop=False), Averaged(self.model, self.draws)

    def score_attacked(self, rows: Tensor, admitted: Tensor) -> Tensor:
        logits, is_new = self.logits[rows], self._has_moved(rows, admitted)
        if is_new.any():
            rows, admitted = rows[is_new], admitted[is_new]
            shares, attack_score, mean = self._draw(admitted, self.labels[rows])
            logits[is_new] = mean
            self.not_finite[rows] |= ~mean.max(1).values.isfinite()
            if (is_worse := attack_score > self._attack_score[rows]).any():
                rows = rows[is_worse]
                self.adversarial[rows], self._attack_score[rows] = admitted[is_worse], attack_score[is_worse]
                self.predictions[rows], self.robust[rows] = mean[is_worse].argmax(1), shares[is_worse] > 0
                self._shares[rows] = self._draw(admitted[is_worse], self.labels[rows])[0]
        return logits
