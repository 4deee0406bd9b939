"""What every attack shares: its signature, its guard, and keeping the worst of several runs."""

import copy
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from ra_blocks.attacks.aims import Aim, aimed
from ra_blocks.attacks.classifier import (
    ChannelValues,
    OneOutputError,
    Statistics,
    as_labels,
    check_label_values,
    check_logits,
    check_pixels,
    class_numbers,
    on_pixels,
    refuse_training_twice,
    two_classes,
)
from ra_blocks.attacks.noise import Generators, fresh_generator, select
from ra_blocks.attacks.norms import NarrowedThreat, Threat, parse_eps
from ra_blocks.attacks.objectives import logits_of
from ra_blocks.core.arguments import check_choice
from ra_blocks.core.errors import InputError
from ra_blocks.core.guard import BATCHNORM_MODES, is_device_error, untouched


@dataclass(frozen=True)
class Attack(ABC):
    """The base of every attack. Subclass it and override `perturb`.

    Call it as `attack(model, images, labels)`. It takes images of shape (N, C, H, W) in [0, 1] with labels
    of shape (N,), and returns attacked images of the same shape. The call also takes `target=`, the class to
    drive the images to or one for each, and `mask=`, which is 1 for the pixels that may change.

    An attack leaves no trace, even after an exception: weights, gradients, modes and the global random
    state are as they were. It works under `no_grad` and inference mode too.

    Args:
        eps: The budget in pixel units, as a number or as text such as `"8/255"`.
        norm: The norm of the budget: `"Linf"`, `"L2"`, `"L1"` or a registered one.
        batchnorm: The model's mode under attack: `"eval"`, `"batch"` (batch statistics, with the running
            ones kept) or `"train"` (running statistics updated).

    Examples:
        >>> import torch
        >>> from ra_blocks.attacks import Attack
        >>> class Noise(Attack):
        ...     def perturb(self, model, images, labels, generator):
        ...         return self.random_start(images, generator)
        >>> images, labels = torch.rand(16, 1, 8, 8), torch.zeros(16, dtype=torch.long)
        >>> attacked = Noise("8/255")(torch.nn.Identity(), images, labels)
        >>> round((attacked - images).abs().max().item() * 255)
        8
    """

    makes_own_batches: ClassVar[bool] = False
    """Whether evaluation hands it all images at once, because it calls the model on batches of its own."""
    averages_draws: ClassVar[bool] = False
    """Whether it averages a random model's gradients itself. If not, it is handed an averaged model."""
    _is_optional: ClassVar[bool] = False
    """Whether evaluation goes on without it, and says so, if it cannot run on a model."""
    _mask = None

    eps: float
    _: KW_ONLY
    norm: str = "Linf"
    batchnorm: str = "eval"

    def __post_init__(self) -> None:
        object.__setattr__(self, "eps", parse_eps(self.eps, self.norm, is_masked=self._aim[1] is not None))
        check_choice("batchnorm", self.batchnorm, BATCHNORM_MODES)

    @property
    def threat(self) -> Threat:
        """The budget, with its `size`, `direction` and `project` for an attack to step with."""
        return (
            Threat(self.eps, self.norm)
            if self._mask is None
            else NarrowedThreat(self.eps, self.norm, self._mask)
        )

    @property
    def _aim(self) -> tuple[Any, Any]:
        """The target and the mask that it was made with."""
        return None, None

    @property
    def takes_soft_labels(self) -> bool:
        """Whether `perturb` takes mixed labels of shape (N, classes), as from MixUp and CutMix."""
        return False

    def normalized(self, mean: ChannelValues, std: ChannelValues) -> "NormalizedAttack":
        """This attack for a loader that normalises with `mean` and `std`.

        It is called like an attack. It takes and returns normalised images, and `eps` stays in pixel units.
        A model that normalises inside is attacked on the pixels.
        """
        if (statistics := Statistics.parse(mean, std)) is None:
            raise InputError("Pass mean and std, as the loader's Normalize has them.")
        return NormalizedAttack(self, statistics)

    def settings(self) -> dict[str, Any]:
        """The attack's name and options as plain data, for a result's record."""
        return {"attack": type(self).__name__, **dataclasses.asdict(self)}

    def __call__(
        self,
        model: nn.Module,
        images: Tensor,
        labels: Tensor,
        *,
        generator: Generators | None = None,
        target: Any = None,
        mask: Any = None,
    ) -> Tensor:
        """Attack a batch. Without a `generator`, each call draws new noise, which follows PyTorch's seed."""
        if len(images) != len(labels):
            raise InputError(f"There are {len(images)} images and {len(labels)} labels.")
        if len(images) == 0:
            return images.clone()
        check_pixels(images)
        given, labels = labels, as_labels(labels)
        check_label_values(given)
        try:
            return self.on_checked(model, images, labels, generator, target, mask)
        except OneOutputError:
            return self(
                two_classes(model, images), images, labels, generator=generator, target=target, mask=mask
            )
        except (IndexError, RuntimeError) as error:
            if not is_device_error(error):  # Checking the labels beforehand would cost every call a pass.
                with untouched(model):
                    check_logits(logits_of(model, images), labels)
            raise

    def on_checked(
        self,
        model: nn.Module,
        images: Tensor,
        labels: Tensor,
        generator: Generators | None,
        target: Any = None,
        mask: Any = None,
    ) -> Tensor:
        """The same call for a batch known to be sound. Checking pixels makes the host wait for a GPU."""
        with untouched(model, self.batchnorm):
            # Copies made here can enter a graph even if the batch was made in inference mode.
            images, labels = images.as_subclass(Tensor).detach().clamp(0, 1), as_labels(labels).clone()
            if not self.takes_soft_labels:
                labels = class_numbers(labels, f"This {type(self).__name__} attack")
            if self.eps == 0:
                return images
            generator = generator or fresh_generator(images.device)
            asked = (
                own if given is None else given for given, own in zip((target, mask), self._aim, strict=True)
            )
            if not (aim := Aim.parse(*asked, len(images), images.shape[1:])):  # type: ignore[call-arg]
                return self.perturb(model, images, labels, generator).detach()
            for rows, goal, allowed in aim.groups(len(images), images.device):
                attack, clean = masked(self, allowed), images[rows]
                network, classes = aimed(model, clean, labels[rows], goal)
                found = attack.perturb(network, clean, classes, select(generator, rows)).detach()
                images[rows] = found if allowed is None else found.where(allowed, clean)
            return images

    @abstractmethod
    def perturb(self, model: nn.Module, images: Tensor, labels: Tensor, generator: Generators) -> Tensor:
        """The attack itself. Call the attack, not this: that checks the batch and guards the model.

        Args:
            model: From images to logits of shape (N, classes), with its weights frozen.
            images: Clean images of shape (N, C, H, W) in [0, 1].
            labels: Their classes, of shape (N,). See `takes_soft_labels` for mixed ones.
            generator: The source of all noise. It can be a list with one for each image, and
                `random_start` takes either.
        """

    def random_start(self, images: Tensor, generator: Generators) -> Tensor:
        """A random point within the budget around each of `images` and within [0, 1], from `generator`."""
        return self.threat.start_within(images, generator)


@dataclass(frozen=True, kw_only=True)
class AimableAttack(Attack):
    """An attack that can be given its `target` and `mask` when it is made, as well as when it is called."""

    target: Any = None
    mask: Any = None

    @property
    def _aim(self) -> tuple[Any, Any]:
        return self.target, self.mask

    def settings(self) -> dict[str, Any]:
        return {k: v for k, v in super().settings().items() if v is not None or k not in ("target", "mask")}


def masked(attack: Attack, mask: Tensor | None) -> Attack:
    """A copy whose `threat` leaves alone all pixels but those in `mask`."""
    if mask is not None:
        vars(attack := copy.copy(attack))["_mask"] = mask
    return attack


@dataclass(frozen=True)
class NormalizedAttack:
    """What `Attack.normalized` returns."""

    attack: Attack
    statistics: Statistics

    def __call__(self, model: nn.Module, images: Tensor, labels: Tensor, **options: Any) -> Tensor:
        if getattr(model, "training", False):
            refuse_training_twice(model, self.statistics)
        pixels = self.statistics.to_pixels(images)
        if len(pixels):
            check_pixels(pixels, self.statistics)
        attacked = self.attack(on_pixels(model, self.statistics), pixels, labels, **options)
        return self.statistics.normalize(attacked)


def changed(attack: Attack, **values: object) -> Attack:
    """A copy with those of `values` that `attack` has. A user's subclass can have any constructor."""
    attack = copy.copy(attack)
    vars(attack).update({name: value for name, value in values.items() if name in vars(attack)})
    return attack


class Outcome(NamedTuple):
    """What a run found for each image: the attacked image, its loss, and whether it is misclassified."""

    images: Tensor
    loss: Tensor
    fooled: Tensor


def worst_of(
    runs: int, count: int, run: Callable[[Tensor, Tensor], Outcome], device: torch.device, batch_size: int = 0
) -> Tensor:
    """Repeat a run on the images not yet fooled; keep the first fooling point, else the highest loss.

    Args:
        runs: How many runs an image gets at most.
        count: The number of images.
        run: Takes the number of each row's run, counted from 0, and the index of each row's image.
        batch_size: Several runs share a call, as long as they make no more than this many rows.
    """

    def next_runs(rows: Tensor, done: int) -> list[Outcome]:
        together = min(max(batch_size // len(rows), 1), runs - done)
        numbers = torch.arange(done, done + together, device=device).repeat_interleave(len(rows))
        columns = [column.split(len(rows)) for column in run(numbers, rows.repeat(together))]
        return [Outcome(*parts) for parts in zip(*columns, strict=True)]

    rows = torch.arange(count, device=device)
    worst, *later = next_runs(rows, 0)  # The first run covers every image, and the others are merged into it.
    done = 1
    while True:
        for new in later:
            is_worse = ~worst.fooled[rows] & (new.fooled | (new.loss > worst.loss[rows]))
            for kept, values in zip(worst, new, strict=True):
                kept[rows[is_worse]] = values[is_worse]
        done += len(later)
        # Asking which images are left makes the host wait for a GPU, so the last run does not ask.
        if done == runs or len(rows := (~worst.fooled).nonzero()[:, 0]) == 0:
            return worst.images
        later = next_runs(rows, done)
