"""Adversarial training in other libraries: ART's trainers, secml-torch's, and a loop around torchattacks.

All get their batches from memory and their schedule from a hook, so that neither can hold them back.
"""

import contextlib
import importlib.util
import io
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.speed.race import Turns
from lightning_modules.methods import Optimizer
from lightning_modules.runtime.processes import Placement
from ra_blocks import RaNet

EPS, BETA = 8 / 255, 6.0
ATTACKS = {"sat": (10, EPS / 4), "trades": (10, EPS / 4), "fast_at": (1, 1.25 * EPS)}
"""Each method's number of steps, and their size."""

Batches = Iterator[tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Recipe:
    """How a library trains. `tuned` adds channels-last, and bfloat16 where the device has it."""

    library: str
    method: str
    batch_size: int
    optimizer: str = "sgd"
    lr: float = 0.01
    tuned: bool = False


def _art(
    model: nn.Module, optimizer: torch.optim.Optimizer, batches: Batches, recipe: Recipe, updates: int
) -> None:
    from art.attacks.evasion import ProjectedGradientDescent
    from art.data_generators import DataGenerator
    from art.defences import trainer
    from art.estimators.classification import PyTorchClassifier

    class Source(DataGenerator):
        def get_batch(self) -> tuple[np.ndarray, np.ndarray]:
            images, labels = next(batches)
            return images.cpu().numpy(), F.one_hot(labels, 10).float().cpu().numpy()

    device = "gpu" if next(model.parameters()).is_cuda else "cpu"
    classifier = PyTorchClassifier(
        model, nn.CrossEntropyLoss(), (3, 32, 32), 10, optimizer, clip_values=(0, 1), device_type=device
    )
    steps, size = ATTACKS[recipe.method]
    attack = ProjectedGradientDescent(
        classifier, eps=EPS, eps_step=size, max_iter=steps, num_random_init=1, batch_size=recipe.batch_size
    )
    attack.set_params(verbose=False)
    trainers = {  # The first is what its AdversarialTrainerMadryPGD makes, but attacks whole batches.
        "sat": lambda: trainer.AdversarialTrainer(classifier, attack, ratio=1.0),
        "trades": lambda: trainer.AdversarialTrainerTRADESPyTorch(classifier, attack, BETA),
        "fast_at": lambda: trainer.AdversarialTrainerFBFPyTorch(classifier, EPS),
    }
    trainers[recipe.method]().fit_generator(
        Source(updates * recipe.batch_size, recipe.batch_size), nb_epochs=1
    )


def _secml(
    model: nn.Module, optimizer: torch.optim.Optimizer, batches: Batches, recipe: Recipe, _: int
) -> None:
    from secmlt.adv.evasion.pgd import PGD
    from secmlt.defenses.adv_training.pytorch.adversarial_trainer import AdversarialTrainer

    # Its native backend never returns the last step's point, so one step there would be no attack.
    attack = PGD("linf", EPS, *ATTACKS[recipe.method], random_start=True, backend="foolbox")
    AdversarialTrainer(optimizer, epochs=1).train(model, batches, attack)


def _torchattacks(
    model: nn.Module, optimizer: torch.optim.Optimizer, batches: Batches, recipe: Recipe, _: int
) -> None:
    import torchattacks

    (steps, size), is_trades = ATTACKS[recipe.method], recipe.method == "trades"
    attack = (torchattacks.TPGD if is_trades else torchattacks.PGD)(model, EPS, size, steps)
    attack.set_model_training_mode(model_training=not is_trades, batchnorm_training=not is_trades)
    device = next(model.parameters()).device.type
    is_mixed = recipe.tuned and Placement(device, 1, 1, None).has_bf16
    for images, labels in batches:
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=is_mixed, cache_enabled=False):
            logits = model(attack(images, labels))
            clean = model(images) if is_trades else logits
            loss = F.cross_entropy(clean, labels)
            if is_trades:
                loss += BETA * F.kl_div(logits.log_softmax(1), clean.softmax(1), reduction="batchmean")
        loss.backward()
        optimizer.step()


LIBRARIES: dict[str, tuple[str, Callable[..., None], tuple[str, ...]]] = {
    "ART": ("art", _art, ("fast_at", "sat", "trades")),
    "secml-torch": ("secmlt", _secml, ("fast_at", "sat")),
    "torchattacks": ("torchattacks", _torchattacks, ("fast_at", "sat", "trades")),
}
"""The module of each, its training, and the methods that it has."""


def installed(method: str = "fast_at") -> list[str]:
    """The libraries that are here and have the method."""
    return [
        name
        for name, (module, _, has) in LIBRARIES.items()
        if method in has and importlib.util.find_spec(module)
    ]


def _batches(pixels: Tensor, labels: Tensor, size: int) -> Batches:
    """Shuffled and flipped at random, without end."""
    while True:
        for rows in torch.randperm(len(labels))[: len(labels) // size * size].split(size):
            is_flipped = torch.rand(size, 1, 1, 1, device=pixels.device) < 0.5
            yield torch.where(is_flipped, pixels[rows].flip(3), pixels[rows]), labels[rows]


def train(
    recipe: Recipe,
    network: str,
    pixels: Tensor,
    labels: Tensor,
    updates: int,
    before_update: Callable[[int], None] = lambda _: None,
) -> nn.Module:
    """Train on the device of `pixels`. The rate has the sprint's schedule."""
    torch.manual_seed(0)
    np.random.seed(0)
    layout = torch.channels_last if recipe.tuned else torch.contiguous_format
    model = RaNet(network).to(pixels.device, memory_format=layout)
    optimizer = Optimizer(name=recipe.optimizer, lr=recipe.lr, nesterov=recipe.optimizer != "adamw").build(
        model
    )
    made = itertools.count()

    def schedule(*_: object) -> None:
        rate = recipe.lr * float(np.interp(next(made) / updates, [0, 0.1, 1], [0.05, 1, 0]))
        for group in optimizer.param_groups:
            group["lr"] = rate

    def batches() -> Batches:
        for update, (images, classes) in zip(
            range(updates), _batches(pixels, labels, recipe.batch_size), strict=False
        ):
            before_update(update)
            yield images.contiguous(memory_format=layout), classes

    optimizer.register_step_pre_hook(schedule)
    with contextlib.redirect_stderr(io.StringIO()):  # Progress bars, and a warning for each batch.
        LIBRARIES[recipe.library][1](model, optimizer, batches(), recipe, updates)
    return model.eval()


def train_in_turns(turns: Turns, *, recipe: Recipe, network: str, steps: int) -> None:
    """A side of a race. What the images show does not change the time of a step."""
    pixels, labels = torch.rand(1024, 3, 32, 32), torch.arange(1024) % 10
    train(
        recipe,
        network,
        pixels.to(turns.device),
        labels.to(turns.device),
        updates=10**6,
        before_update=lambda update: None if update % steps else turns.wait(),
    )
