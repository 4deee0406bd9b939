"""Our own attack: its four stages in order, and the record of what each did.

It aims to break what AutoAttack breaks in far fewer passes, also where gradients fail.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from ra_blocks.attacks import noise
from ra_blocks.attacks.attack import Attack
from ra_blocks.attacks.bpda import Approximated, BeforeHead, saturating_head
from ra_blocks.attacks.fast import black_box, gradient
from ra_blocks.attacks.fast.margins import MarginSearch
from ra_blocks.attacks.noise import Generators
from ra_blocks.attacks.objectives import input_gradient, likeliest_targets, logits_of, margin
from ra_blocks.core.arguments import check_int
from ra_blocks.core.errors import first_line
from ra_blocks.core.guard import is_device_error

PROTOCOL = 2
"""The version in a result's record. Raise it with any change that can alter a verdict."""

STAGES = ("gradient", "bpda", "smoothed", "black-box")


class StageLog:
    """What each stage of a call did.

    Attributes:
        passes, broken: By stage, for each image: the passes spent on it, and whether the stage broke it.
        failed: The message of each stage that stopped with an error. What it had found by then still counts.
    """

    def __init__(self) -> None:
        self.passes: dict[str, Tensor] = {}
        self.broken: dict[str, Tensor] = {}
        self.failed: dict[str, str] = {}

    @contextmanager
    def stage(self, name: str, search: MarginSearch) -> Iterator[None]:
        robust, passes, model = search.robust.clone(), search.passes.clone(), search.model
        try:
            yield
        except Exception as error:
            # The later stages run the user's code in ways that it was not written for.
            if name == STAGES[0] or is_device_error(error):
                raise
            self.failed[name] = first_line(error)
        search.model = model
        self.passes[name], self.broken[name] = search.passes - passes, robust & ~search.robust


@dataclass(frozen=True, kw_only=True)
class Fast(Attack):
    """The attack of the `fast` suite. It looks for any misclassified point, and spends little on sure cases.

    It raises the margin of each of the nine likeliest wrong classes over the true one, and gives further
    steps only to the (image, target) pairs that could still close it. Where gradients fail, it goes on with
    approximate backward passes and a black-box search. Every threshold is a share of the clean margin, so
    the logits' scale does not matter. It is not meant for training, since it returns an image that it cannot
    break unchanged, nor for a random model, which `evaluate` attacks in another way.

    Call it as `attack(model, images, labels)`. It takes images of shape (N, C, H, W) in [0, 1] with labels
    of shape (N,), and returns attacked images of the same shape.

    Args:
        eps, norm, batchnorm: The budget in pixel units, its norm, and the model's mode. See `Attack`.
        batch_size: It takes any number of images, and calls the model on this many at a time.
        clean_outputs: The model's outputs (N, classes) for the clean images, which spare it one pass.

    Examples:
        >>> import torch
        >>> from ra_blocks.attacks import Fast
        >>> model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))
        >>> images = torch.rand(16, 1, 8, 8)
        >>> attacked = Fast(0.3)(model, images, labels := model(images).argmax(1))
        >>> int((model(attacked).argmax(1) == labels).sum())  # Still correct.
        0
    """

    makes_own_batches = True

    batch_size: int = 128
    clean_outputs: Tensor | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int("batch_size", self.batch_size)

    def settings(self) -> dict[str, object]:
        def listed(rounds: tuple[tuple[float, ...], ...]) -> list[str]:
            return [" ".join(map(str, round_)) for round_ in rounds]

        return {name: value for name, value in super().settings().items() if name != "clean_outputs"} | {
            "targets": gradient.TARGETS,
            "spread": gradient.SPREAD,
            "rounds": listed((gradient.OPENING, *gradient.ROUNDS)),
            "protocol": PROTOCOL,
            "smoothed": listed(gradient.SMOOTHED_ROUNDS),
            "black_box": listed(black_box.ROUNDS),
        }

    def perturb(self, model: nn.Module, images: Tensor, labels: Tensor, generator: Generators) -> Tensor:
        return self._run_stages(model, images, labels, generator, StageLog())

    def _run_stages(
        self,
        model: nn.Module,
        images: Tensor,
        labels: Tensor,
        generator: Generators,
        log: StageLog,
        last_stage: str = STAGES[-1],
    ) -> Tensor:
        """Run the stages up to `last_stage`, and note in `log` what each did."""
        logits = self.clean_outputs
        if saturating_head(model, images[:1]):
            model, logits = BeforeHead(model), None
        if logits is None:
            logits = torch.cat([logits_of(model, batch) for batch in images.split(self.batch_size)])
        search = MarginSearch(model, images, labels, logits, self.threat, self.batch_size)
        if not search.robust.any():
            return images
        targets = likeliest_targets(logits, labels, gradient.TARGETS)
        seeds = noise.image_seeds(generator, len(images))

        with log.stage("gradient", search):
            nonlinearity = gradient.ascend_in_rounds(search, targets, seeds)
        if not search.robust.any():
            return search.adversarial
        approximated = Approximated(model)
        with log.stage("bpda", search):
            input_gradient(approximated, images[:1], margin, labels[:1])  # To see what the model calls.
            search.model = approximated
            # Gradients pass straight through masks at first. A width of 0 then makes the masks soft.
            soft_masks = [images.new_zeros(1)] if "a mask" in approximated.obstacles else []
            for widths in (None, *soft_masks):
                if approximated.obstacles and search.robust.any():
                    approximated.widths = widths
                    nonlinearity = torch.fmax(nonlinearity, gradient.ascend_in_rounds(search, targets, seeds))
        if last_stage == "bpda":
            return search.adversarial
        with log.stage("smoothed", search):
            if (approximated.has_kinks or approximated.obstacles) and "bpda" not in log.failed:
                search.model = approximated
                gradient.ascend_smoothed(
                    search, approximated, targets, gradient.roughness(nonlinearity), seeds
                )
        with log.stage("black-box", search):
            black_box.search_in_rounds(search, gradient.roughness(nonlinearity), seeds)
        return search.adversarial


@dataclass(frozen=True, kw_only=True)
class LoggedFast(Fast):
    """`Fast` up to `last_stage`, with a `log` that the caller can read afterwards."""

    log: StageLog | None = None
    last_stage: Literal["bpda", "black-box"] = "black-box"

    def perturb(self, model: nn.Module, images: Tensor, labels: Tensor, generator: Generators) -> Tensor:
        return self._run_stages(model, images, labels, generator, self.log or StageLog(), self.last_stage)


LoggedFast.__name__ = Fast.__name__  # An attack's noise is keyed on its name.
