"""How many updates each library needs for a robust accuracy on CIFAR-10. Nothing here is timed.

Each side chooses its settings in short trials, on validation images. Its runs then double or halve in length
until two lie on either side of the target, on test images.
"""

import contextlib
import dataclasses
import functools
import io
import math
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import lightning_modules
import ra_blocks
from benchmarks.speed import peers
from benchmarks.speed.peers import Recipe
from lightning_modules.data import Split, Splits, read_folder
from ra_blocks.evaluation.provenance import hardware

NETWORK, BATCH_SIZE, TARGET = "ra_wrn_micro", 64, 0.3
OURS, TUNED = "ours", "torchattacks with our Muon, precision and layout"
SPRINT = ["experiment=cifar10_sprint", "data=digits"]  # The reader of that data is replaced.
TRIAL_PASSES, TEST_IMAGES = 64_000, 4000
PASSES = {"fast_at": 5, "sprint": 5, "sat": 23, "trades": 27}
EPOCH, LONGEST = 768, 16 * 768
_PLAIN_RATES = (("sgd", 0.05), ("sgd", 0.2), ("adamw", 0.002), ("adamw", 0.008))
_MUON_RATES = (0.02, 0.04)


@functools.cache
def read_cifar(root: str) -> Splits:
    """The last 2,000 of the shuffled training images validate."""
    splits = read_folder(root)
    whole = splits.present()["train"]
    order = torch.randperm(len(whole), generator=torch.Generator().manual_seed(0))
    train, val = (Split(whole.take(rows), whole.labels[rows]) for rows in (order[:-2000], order[-2000:]))
    return Splits(classes=splits.classes, train=train, val=val, test=splits.test)


def _trained(recipe: Recipe, updates: int, root: str, device: str) -> nn.Module:
    if recipe.library != OURS:
        train = read_cifar(root).present()["train"]
        pixels, labels = train[torch.arange(len(train))].to(device), train.labels.to(device)
        return peers.train(recipe, NETWORK, pixels, labels, updates)
    data = [f"data._target_={__name__}.read_cifar", "~data.size", f"+data.root={root}"]
    run = [f"optimizer.lr={recipe.lr}", f"trainer.max_steps={updates}"]
    unscored = ["trainer.limit_val_batches=0", "eval.samples=1", f"trainer.accelerator={device}"]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        lightning_modules.train(
            *SPRINT, *data, *run, *unscored, "trainer.max_epochs=null", f"output_dir={folder}"
        )
        return ra_blocks.load_model(folder).to(device)


def _score(recipe: Recipe, updates: int, split: str, *, root: str, device: str) -> float:
    model, scored = _trained(recipe, updates, root, device), read_cifar(root).present()[split]
    samples = min(TEST_IMAGES, len(scored))
    accuracy = ra_blocks.evaluate(
        model, scored, scored.labels, eps=peers.EPS, samples=samples
    ).robust_accuracy
    print(f"{recipe}, {updates} updates: {accuracy:.1%} on {split}", flush=True)
    return accuracy


def updates_to_target(score: Callable[[int], float], first: int) -> tuple[float | None, dict[int, float]]:
    """The updates, interpolated on a log scale, or `None` if no run reaches it. And each run's score."""
    scores = {first: score(updates := first)}
    while len({each >= TARGET for each in scores.values()}) == 1:
        updates = updates // 2 if scores[updates] >= TARGET else 2 * updates
        if not 0 < updates <= LONGEST:
            return None, scores
        scores[updates] = score(updates)
    short, long = sorted(list(scores)[-2:])
    share = (TARGET - scores[short]) / (scores[long] - scores[short])
    return short * math.pow(long / short, share), scores


def sides() -> list[str]:
    return [OURS, *peers.installed(), TUNED]


def find(side: str, root: str, device: str) -> dict[str, Any]:
    """The side's trials, the recipe that won them, and its runs up to the target."""
    ra_blocks.keep_freed_memory()
    score, trials = functools.partial(_score, root=root, device=device), dict[Recipe, float]()

    def best_with(recipes: list[Recipe]) -> Recipe:
        for each in recipes:
            trials[each] = score(each, TRIAL_PASSES // (PASSES[each.method] * BATCH_SIZE), "val")
        return max(trials, key=trials.__getitem__)

    if side in peers.LIBRARIES:
        best = best_with([Recipe(side, "fast_at", BATCH_SIZE, *rate) for rate in _PLAIN_RATES])
        best = best_with([dataclasses.replace(best, method=other) for other in peers.LIBRARIES[side][2][1:]])
    else:
        names = (OURS, "sprint") if side == OURS else ("torchattacks", "fast_at")
        best = best_with([Recipe(*names, BATCH_SIZE, "muon", lr, tuned=True) for lr in _MUON_RATES])
    updates, scores = updates_to_target(
        lambda count: score(best, count, "test"), EPOCH * (1 if best.tuned else 4)
    )
    return {
        "hardware": hardware(torch.device(device)),
        "trials": [vars(recipe) | {"accuracy": accuracy} for recipe, accuracy in trials.items()],
        "recipe": vars(best),
        "runs": scores,
        "updates": updates,
    }
