"""Our own attack: its stages in order, and the record of what each did.

It aims to break what AutoAttack breaks in far fewer passes, also where gradients fail.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from ra_blocks.attacks import noise
from ra_blocks.attacks.attack import AimableAttack
from ra_blocks.attacks.bpda import Approximated, BeforeHead, saturating_head
from ra_blocks.attacks.fast import black_box, choices, gradient
from ra_blocks.attacks.fast.margins import MarginSearch
from ra_blocks.attacks.noise import Generators
from ra_blocks.attacks.objectives import likeliest_targets, logits_of
from ra_blocks.core.arguments import check_int
from ra_blocks.core.errors import first_line
from ra_blocks.core.guard import is_device_error

PROTOCOL = 2
"""The version in a result's record. Raise it with any change that can alter a verdict."""

STAGES = ("gradient", "bpda", "choices", "smoothed", "black-box")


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
class Fast(AimableAttack):
    """The attack of the `fast` suite. It looks for any misclassified point, and spends little on sure cases.

    It raises the margin of each of the nine likeliest wrong classes over the true one, and gives further
    steps only to the (image, target) pairs that could still close it. Where gradients fail, it goes on with
    approximate backward passes, an attack on the model's hard choices, and a black-box search. Every
    threshold is a share of the clean margin, so the logits' scale does not matter. It is not meant for
    training, since it returns an image that it cannot break unchanged, nor for a random model, which
    `evaluate` attacks in another way.

    Call it as `attack(model, images, labels)`. It takes images of shape (N, C, H, W) in [0, 1] with labels
    of shape (N,), and returns attacked images of the same shape.

    Args:
        eps, norm, batchnorm: The budget in pixel units, its norm, and the model's mode. See `Attack`.
        target, mask: The class to drive the images to, and the pixels that may change. See `Attack`.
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
        model, logits = with_logits(model, images, self.batch_size, self.clean_outputs)
        search = MarginSearch(model, images, labels, logits, self.threat, self.batch_size)
        run_stages(search, noise.image_seeds(generator, len(images)), log, last_stage)
        return search.adversarial


def with_logits(
    model: nn.Module, images: Tensor, batch_size: int, outputs: Tensor | None
) -> tuple[nn.Module, Tensor]:
    """`model` without any saturating head, and its logits. `outputs` are its own, if they are known."""
    if saturating_head(model, images[:1]):
        model, outputs = BeforeHead(model), None
    if outputs is None:
        outputs = torch.cat([logits_of(model, batch) for batch in images.split(batch_size)])
    return model, outputs


def run_stages(search: MarginSearch, seeds: list[int], log: StageLog, last_stage: str = STAGES[-1]) -> None:
    if not search.robust.any():
        return
    targets = likeliest_targets(search.logits, search.labels, gradient.TARGETS)
    with log.stage("gradient", search):
        nonlinearity = gradient.ascend_in_rounds(search, targets, seeds)
    if not search.robust.any():
        return
    approximated, levers = Approximated(search.model), 0
    with log.stage("bpda", search):
        levers = choices.count_levers(approximated, search.images, search.batch_size)
        search.model = approximated
        # Gradients pass straight through masks at first. A width of 0 then makes the masks soft.
        soft_masks = [search.images.new_zeros(1)] if "a mask" in approximated.obstacles else []
        for widths in (None, *soft_masks):
            if approximated.obstacles and search.robust.any():
                approximated.widths = widths
                nonlinearity = torch.fmax(nonlinearity, gradient.ascend_in_rounds(search, targets, seeds))
    with log.stage("choices", search):
        if levers and search.robust.any():
            approximated.widths = None
            choices.pull_levers(search, approximated)
    if last_stage == "choices":
        return
    with log.stage("smoothed", search):
        if (approximated.has_kinks or approximated.obstacles) and "bpda" not in log.failed:
            search.model = approximated
            gradient.ascend_smoothed(search, approximated, targets, gradient.roughness(nonlinearity), seeds)
    with log.stage("black-box", search):
        black_box.search_in_rounds(search, gradient.roughness(nonlinearity), seeds)


@dataclass(frozen=True, kw_only=True)
class LoggedFast(Fast):
    """`Fast` up to `last_stage`, with a `log` that the caller can read afterwards."""

    log: StageLog | None = None
    last_stage: Literal["choices", "black-box"] = "black-box"

    def perturb(self, model: nn.Module, images: Tensor, labels: Tensor, generator: Generators) -> Tensor:
        return self._run_stages(model, images, labels, generator, self.log or StageLog(), self.last_stage)


LoggedFast.__name__ = Fast.__name__  # An attack's noise is keyed on its name.
