"""Other libraries' attacks behind our signature and guard."""

import inspect
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ra_blocks.attacks.attack import Attack
from ra_blocks.attacks.classifier import Network, forward_logits
from ra_blocks.attacks.noise import Generators, draw_seed
from ra_blocks.attacks.norms import DEFAULT_NORM, NORMS
from ra_blocks.attacks.objectives import logits_of
from ra_blocks.core.arguments import check_choice, check_mapping, check_options
from ra_blocks.core.errors import InputError
from ra_blocks.core.guard import seed_globally

AUTOATTACK_STAGES = ("apgd-ce", "apgd-t", "fab-t", "square")
RAND_STAGES = ("apgd-ce", "apgd-dlr")
_REFERENCE_NORMS = ("Linf", "L2", "L1")


class _FixedMode(nn.Module):
    """torchattacks switches modes as it likes, and would undo the one that the guard set."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        # torchattacks finds the device from the first parameter.
        self.anchor = nn.Parameter(torch.empty(0), requires_grad=False)

    def train(self, mode: bool = True) -> "_FixedMode":
        return self

    def forward(self, x: Tensor) -> Tensor:
        return forward_logits(self.model, x).float()


@dataclass(frozen=True, kw_only=True)
class TorchAttack(Attack):
    """An attack of the torchattacks library, which is the extra `torchattacks`.

    It gets `eps`, `norm`, a seed and the class count where it takes them, and its default step is
    scaled to `eps`. Some of these attacks know no budget, so the result can lie outside ours:
    evaluation and training project it back.

    Call it as `attack(model, images, labels)`. It takes images of shape (N, C, H, W) in [0, 1] with labels
    of shape (N,), and returns attacked images of the same shape.

    Args:
        eps, norm, batchnorm: The budget in pixel units, its norm, and the model's mode. See `Attack`.
        name: The attack's class in torchattacks.
        args: Its other arguments.

    Examples:
        >>> import torch
        >>> from ra_blocks.attacks import TorchAttack
        >>> model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))
        >>> images = torch.rand(16, 1, 8, 8)
        >>> attack = TorchAttack("8/255", name="MIFGSM", args={"steps": 5})
        >>> attacked = attack(model, images, labels := model(images).argmax(1))
        >>> round((attacked - images).abs().max().item() * 255)
        8
    """

    name: str
    args: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "args", check_mapping("attack_args", self.args))
        takes = inspect.signature(self._class()).parameters
        # torchattacks ends a name with its norm, as in PGDL2, unless that is Linf.
        own_norm = next((norm for norm in NORMS if self.name.endswith(norm)), DEFAULT_NORM)
        if "eps" in takes and "norm" not in takes and own_norm != self.norm:
            raise InputError(
                f"torchattacks.{self.name} is an {own_norm} attack. Set norm={own_norm}, and eps to match."
            )
        check_options(
            f"torchattacks.{self.name}", self._class(), self.args, supplied=("model", "eps", "norm")
        )

    def _class(self) -> Any:
        try:
            import torchattacks
        except ImportError:
            raise InputError(f"{self.name} needs torchattacks. Install the extra `torchattacks`.") from None
        return getattr(torchattacks, check_choice("torchattacks attack", self.name, torchattacks.__all__))

    def perturb(self, model: nn.Module, images: Tensor, labels: Tensor, generator: Generators) -> Tensor:
        if self._mask is not None:
            raise InputError(
                "The attacks of torchattacks change the whole image. For a mask, use one of ours."
            )
        attack_class, seed = self._class(), draw_seed(generator)
        accepted = inspect.signature(attack_class).parameters
        offered: dict[str, Any] = {"eps": self.eps, "norm": self.norm, "seed": seed}
        if "n_classes" in accepted:
            offered["n_classes"] = logits_of(model, images).shape[1]
        if "eps" in accepted and "alpha" in accepted:
            offered["alpha"] = accepted["alpha"].default * self.eps / accepted["eps"].default
        arguments = {name: value for name, value in offered.items() if name in accepted} | dict(self.args)
        wrapped = _FixedMode(model)
        wrapped.anchor.data = wrapped.anchor.data.to(images.device)
        attack = attack_class(wrapped, **arguments)
        seed_globally(seed)
        return attack(images.clone(), labels)


@contextmanager
def _silenced(name: str) -> Iterator[None]:
    logger = logging.getLogger(name)
    disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = disabled


def _on_canvas(
    search: Callable[[Network, Tensor], Tensor], model: Network, images: Tensor, norm: str
) -> Tensor:
    """Run the reference's Square attack as `search`, within a margin that the model never sees if need be.

    Under L2 and L1 it starts from tiles of a fifth of the height, and fails where those overhang the image.
    """
    height, width = images.shape[-2:]
    tile, offset = height // 5, height % 5 // 2
    fits = tile == 1 or (tile > 1 and all(offset <= side % tile for side in (height, width)))
    if norm == "Linf" or (fits and width >= 5):
        return search(model, images)
    tile = math.ceil(height / 5)
    canvas = F.pad(images, (0, max(-width % tile, 5 - width), 0, -height % 5))
    return search(lambda x: model(x[..., :height, :width].contiguous()), canvas)[..., :height, :width]


@dataclass(frozen=True, kw_only=True)
class AutoAttackStage(Attack):
    """One attack of AutoAttack, run by the reference code in pyautoattack.

    Attributes:
        draws: For a random model, the EOT draws of the version `rand`. `None` is the standard version.
    """

    makes_own_batches = averages_draws = _is_optional = True

    stage: str
    seed: int
    batch_size: int
    targets: int = 9
    draws: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.norm not in _REFERENCE_NORMS:
            raise InputError(f"AutoAttack knows no norm {self.norm!r}. Use the suite aa-compact or fast.")

    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in super().settings().items() if value is not None}

    @_silenced("auto-attack")  # It would repeat, for every stage and chunk, what our checks say once.
    def perturb(self, model: nn.Module, images: Tensor, labels: Tensor, generator: Generators) -> Tensor:
        def logits(x: Tensor) -> Tensor:
            found = forward_logits(model, x).to(torch.float32, copy=True)  # Square writes into them.
            if self.stage in ("apgd-t", "apgd-dlr") and (missing := 4 - found.shape[1]) > 0:
                # The DLR loss reads the four highest logits. These classes never win, and are no targets.
                return torch.cat([found, (found.amin(1, keepdim=True) - 1).expand(-1, missing)], 1)
            return found

        def run(network: Network, x: Tensor) -> Tensor:
            reference = self._reference(network, x.device)
            return reference.run_standard_evaluation(x, labels, batch_size=self.batch_size)[0]

        return _on_canvas(run, logits, images, self.norm) if self.stage == "square" else run(logits, images)

    def _reference(self, model: Network, device: torch.device) -> Any:
        from pyautoattack import AutoAttack

        version = "standard" if self.draws is None else "rand"
        reference = AutoAttack(
            model, norm=self.norm, eps=self.eps, seed=self.seed, version=version, device=device
        )
        reference.attacks_to_run = [self.stage]
        reference.apgd.eot_iter = self.draws or 1
        for targeted in (reference.apgd_targeted, reference.fab):  # Under L1, APGD-T has five to begin with.
            targeted.n_target_classes = min(targeted.n_target_classes, self.targets)
        return reference


@dataclass(frozen=True, kw_only=True)
class Square(Attack):
    """The black-box Square attack (Andriushchenko et al. 2020) from pyautoattack, cut to `queries`."""

    _is_optional = True

    queries: int

    @staticmethod
    def suits(images: Tensor, norm: str) -> bool:
        """Whether the reference can run: it knows three norms, and takes only images."""
        return norm in _REFERENCE_NORMS and images.dim() == 4

    def perturb(self, model: nn.Module, images: Tensor, labels: Tensor, generator: Generators) -> Tensor:
        from pyautoattack.square import SquareAttack

        def run(network: Network, x: Tensor) -> Tensor:
            attack = SquareAttack(
                network,
                norm=self.norm,
                eps=self.eps,
                n_queries=self.queries,
                seed=draw_seed(generator),
                resc_schedule=self.queries >= 500,
                device=x.device,
            )
            return attack.perturb(x, labels)

        return _on_canvas(run, lambda x: logits_of(model, x), images, self.norm)
