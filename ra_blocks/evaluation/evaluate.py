"""The one entry point of evaluation."""

import dataclasses
import hashlib
import json
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ra_blocks.attacks import Attack
from ra_blocks.attacks.classifier import ChannelValues, Statistics
from ra_blocks.attacks.guard import device_of, seed_globally, untouched
from ra_blocks.attacks.norms import Threat, parse_eps
from ra_blocks.core.arguments import check_bool, check_choice, check_int
from ra_blocks.core.devices import Compiled, is_accelerator
from ra_blocks.core.errors import InputError
from ra_blocks.core.files import PathLike
from ra_blocks.evaluation import inputs, provenance
from ra_blocks.evaluation.chunks import (
    Progress,
    even_chunk_size,
    gathered,
    merge,
    run_chunk,
    waiting_group,
    what_changed,
)
from ra_blocks.evaluation.evaluator import full_precision, is_random
from ra_blocks.evaluation.probes import CHECKS, false_robustness_warnings, majority_warnings
from ra_blocks.evaluation.result import Result, rounded_shares, share, to_digits
from ra_blocks.evaluation.schema import Request
from ra_blocks.evaluation.suite import Conditions, Suite
from ra_blocks.evaluation.suites import GivenAttacks, create_suite, name_of
from ra_blocks.evaluation.wrappers import (
    normalisation_warnings,
    pixel_module,
    scored_network,
    with_backward_pass,
)

logger = logging.getLogger("ra_blocks")

BATCHES_PER_CHUNK = 4
POOLED_VALUES = 2**24
"""The pixel values in a chunk of a suite that pools its images. That is 5,461 of CIFAR's."""


def evaluate(
    model: nn.Module | Callable[[Tensor], Any],
    images: Any,
    labels: Any = None,
    *,
    eps: float | str | None = None,
    norm: str = "Linf",
    suite: str | Suite | Attack | Sequence[Attack] = "fast",
    batch_size: int = 128,
    seed: int = 0,
    samples: int | None = None,
    sampling: str = "stratified",
    sampling_seed: int = 0,
    budgets: Sequence[float | str] = (),
    checks: str = "quick",
    compile: bool = False,
    progress_dir: PathLike | None = None,
    adversarial_dir: PathLike | None = None,
    distributed: bool = False,
    on_progress: Callable[[float], None] | None = None,
    mean: ChannelValues | None = None,
    std: ChannelValues | None = None,
    random_draws: int = 20,
    **options: Any,
) -> Result:
    """Measure clean and robust accuracy, in eval mode and float32, on the model's device.

    Every attacked image is checked against the budget and scored again, and each image's worst case counts.
    A model that draws noise is attacked with EOT, and scored over repeated draws.

    Args:
        model: From images to logits of shape (N, classes): a module, also a quantised, frozen or exported
            one, or a plain function. For a `Method`, the network that its validation scores is evaluated,
            with the method's `mean` and `std`.
        images: Floats in [0, 1] of shape (N, C, H, W), or an object with a length that gives such a
            batch for a tensor of indices. It can also be a Dataset or DataLoader of images with labels. That
            is read once, unshuffled, into a temporary file, so it need not fit into memory.
        labels: The classes, of shape (N,), unless `images` brings them.
        eps: The budget in pixel units, as a number or as text such as `"8/255"`. Corruptions need none,
            and attacks that are given as `suite` bring their own.
        norm: The norm of the budget: `"Linf"`, `"L2"`, `"L1"` or a registered one.
        suite: `fast`, `pgd`, `aa-compact`, `autoattack`, `nares`, `corruptions`, `transfer`,
            `torchattacks`, a registered name, a `Suite`, an `Attack`, or a list of attacks.
        batch_size: How many images the model is called on at a time.
        seed: Decides the attacks' noise.
        samples: Evaluate only this many images.
        sampling: Which those are: a seeded `"stratified"` sample across the classes, or the `"first"`
            ones, as RobustBench takes them.
        sampling_seed: Decides that sample. It is separate from `seed`, so that runs share their images.
        budgets: Further budgets, for `Result.curve`.
        checks: How hard to look for false robustness: `"quick"`, `"full"` or `"none"`.
        compile: Compile the passes of our own attacks. It takes a minute or so to begin.
        progress_dir: Keep finished chunks here, and go on from those found. Chunks from other
            weights, images or settings are refused.
        adversarial_dir: Save the attacked images here.
        distributed: Share the work over the default process group. Every process makes the same
            call, and gets the whole result.
        on_progress: Called with the fraction done.
        mean: If the images are normalised, as the model expects them, the mean that was subtracted. A model
            from `load_model`, or a `Classifier`, that applies the same values itself is given pixels.
        std: The deviation that they were divided by. The budget stays in pixel units.
        random_draws: For a random model, the calls that each score and each gradient is averaged over.
        **options: The suite's own, such as `steps` and `restarts` for `pgd`, or `source` for `transfer`.

    Examples:
        >>> import torch
        >>> from ra_blocks import evaluate
        >>> model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))
        >>> images = torch.rand(16, 1, 8, 8)
        >>> labels = model(images).argmax(1)
        >>> evaluate(model, images, labels, eps=0.3, suite="pgd", steps=10)
        Result(pgd, Linf 0.3: clean 100.00%, robust 0.00% on 16 images, 0 warnings)
    """
    chosen = create_suite(suite, options)
    name = suite if isinstance(suite, str) else name_of(chosen)
    has_budget = chosen.has_budget
    if isinstance(budgets, str) or not isinstance(budgets, Sequence):
        raise InputError(f"budgets must be a list such as [2/255, 4/255], not {budgets!r}.")
    if budgets and not has_budget:
        raise InputError(f"The {name} suite has no budgets.")
    if isinstance(chosen, GivenAttacks):
        eps, norm = dataclasses.astuple(chosen.threat(eps, norm))
    threat = Threat(parse_eps(eps, norm) if has_budget else 0.0, norm)
    curve = sorted({threat.eps, *(parse_eps(b, norm, "budgets") for b in budgets)}) if budgets else []
    check_choice("checks", checks, CHECKS)
    seed, sampling_seed = check_int("seed", seed, 0), check_int("sampling_seed", sampling_seed, 0)
    batch_size = check_int("batch_size", batch_size)
    random_draws = check_int("random_draws", random_draws, 2)
    statistics = scored_network(model, Statistics.parse(mean, std))[1]
    warnings = normalisation_warnings(model, statistics)
    source, all_labels = inputs.checked_inputs(images, labels, batch_size, statistics)
    indices = inputs.choose_samples(all_labels, samples, sampling, sampling_seed)
    model = pixel_module(model, source[indices[:1]].detach().float(), statistics)
    device = device_of(model)
    rank, world_size = (dist.get_rank(), dist.get_world_size()) if distributed else (0, 1)
    if distributed:
        waiting_group()  # Every process must make the group at about the same time.

    def load(rows: Tensor) -> tuple[Tensor, Tensor]:
        return inputs.load_batch(source, indices[rows], device), all_labels[indices[rows]].to(device)

    with untouched(model), full_precision(device):
        first = load(torch.tensor([0]))[0]
        classes = inputs.count_classes(model, first, all_labels)
        chosen.prepare(all_labels, first.shape[1:])
        counted, draws = provenance.Counted(model), None
        if has_budget:
            seed_globally(seed)
            draws = random_draws if is_random(counted, first) else None
            counted.model, faults = with_backward_pass(model, first)
            warnings += faults
            counted.passes += 2
        if chosen.allows_stand_in and check_bool("compile", compile):
            counted.stand_in = Compiled(counted.model, batch_size=batch_size)
        conditions = Conditions(threat, classes, batch_size, seed, draws, checks, statistics)
        attacks = {
            key: _as_plain_data(attack.settings()) for key, attack in chosen.attacks(conditions).items()
        }
        request: Request = {
            "options": _as_plain_data(chosen._options()),
            "budgets": curve,
            "seed": seed,
            "batch_size": batch_size,
            "sampling": sampling if len(indices) < len(source) else "all",
            "sampling_seed": sampling_seed,
            "available": len(source),
            "classes": conditions.classes,
            "image_shape": list(first.shape[1:]),
            "weights_sha256": provenance.weights_hash(model),
            "labels_sha256": _digest(all_labels[indices]),
        }
        identity: dict[str, object] = {
            "suite": name,
            "eps": threat.eps,
            "norm": norm,
            "samples": len(indices),
            "attacks": attacks,
            **request,
            "adversarial_dir": adversarial_dir is not None,
            "random_draws": draws,
            "full_checks": (chosen.looks_past_masking and checks == "full") or None,
        }
        largest = BATCHES_PER_CHUNK * batch_size
        if chosen.pools_images and is_accelerator(device):
            largest = max(largest, POOLED_VALUES // first.numel())
        chunk_size = even_chunk_size(len(indices), largest, world_size)
        progress = Progress(progress_dir, identity, chunk_size, write=rank == 0)

        passes_before, done = counted.passes, dict[int, Any]()
        mine = list(enumerate(torch.arange(len(indices)).split(progress.chunk_size)))[rank::world_size]
        for index, rows in mine:
            batch = load(rows)
            chunk = progress.load(index)
            if chunk is None:
                file = None if adversarial_dir is None else Path(adversarial_dir) / f"{index:05}.pt"
                if on_progress:
                    on_progress(len(done) / len(mine))
                chunk = run_chunk(
                    counted,
                    *batch,
                    indices[rows],
                    suite=chosen,
                    conditions=conditions,
                    budgets=curve,
                    adversarial_file=file,
                )
                progress.save(index, chunk)
            elif changed := what_changed(chunk, counted, *batch, indices[rows], conditions):
                raise progress.refusal(changed)
            done[index] = chunk
        for part in gathered(done) if distributed else ():
            done |= part
        total = merge([chunk for _, chunk in sorted(done.items())])

        columns, started, counted.passes = total["columns"], time.perf_counter(), passes_before
        metrics = chosen.metrics(columns)
        seed_globally(seed)
        warnings += chosen.notes(conditions) + chosen._cautions(request)
        warnings += _run_warnings(total, draws) + chosen._findings(metrics)
        names = getattr(images, "class_names", ())  # `ra` gives its splits those.
        warnings += majority_warnings(all_labels[indices], share(columns["clean"]), names, classes)
        warnings += false_robustness_warnings(
            counted, load, columns["robust"] > 0.5, columns["margin"], conditions, chosen
        )
    if rank == 0:
        for warning in warnings:
            logger.warning("%s: %s", name, warning)

    stages = {
        key.removeprefix("standing/"): value for key, value in columns.items() if key.startswith("standing/")
    }
    shares = {kind: columns[kind] if draws else None for kind in ("clean", "robust")}
    if (mean_scores := chosen._shares(columns)) is not None:
        shares["robust"], stages = mean_scores, dict.fromkeys(stages, mean_scores)
    departures: Any = {"random_draws": draws, "left_out": sorted(total["left_out"])}
    return Result(
        suite=name,
        eps=threat.eps if has_budget else None,
        norm=norm if has_budget else None,
        clean=columns["clean"] > 0.5,
        robust=columns["robust"] > 0.5,
        clean_shares=None if shares["clean"] is None else rounded_shares(shares["clean"]),
        robust_shares=None if shares["robust"] is None else rounded_shares(shares["robust"]),
        indices=indices,
        labels=all_labels[indices],
        attacks=[
            {"name": n, "robust_accuracy": share(v), "settings": attacks.get(n, {})}
            for n, v in stages.items()
        ],
        curve=[
            {"eps": b, "robust_accuracy": share(v := columns[f"budget/{b!r}"]), "robust": to_digits(v)}
            for b in curve
        ],
        metrics=metrics,
        passes=total["passes"] + counted.passes,
        seconds=round(total["seconds"] + time.perf_counter() - started, 3),
        warnings=warnings,
        protocol={
            **request,
            "images_sha256": _digest(columns["fingerprint"]),
            "checks": checks,
            **{key: value for key, value in departures.items() if value},
            "chunk_size": progress.chunk_size,
            "processes": world_size,
            "hardware": provenance.hardware(device),
            "versions": provenance.versions(),
        },
    )


def _as_plain_data(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings of a user's attack or suite, in a form that JSON can hold.

    Arrays become lists, and paths and infinities become text. Any other object is recorded by its name, or
    else by its type's.
    """

    def recorded(value: Any) -> object:
        if isinstance(value, Path):
            return str(value)
        if hasattr(value, "tolist"):
            return value.tolist()
        return getattr(value, "__name__", type(value).__name__)

    return json.loads(json.dumps(settings, default=recorded, skipkeys=True), parse_constant=str)


def _digest(values: Tensor) -> str:
    return hashlib.sha256(values.numpy().tobytes()).hexdigest()


def _run_warnings(total: Mapping[str, Any], draws: int | None) -> list[str]:
    warnings = [
        f"{name} returned {count} image(s) outside the budget or [0, 1]. "
        "They were projected back before scoring."
        for name, count in total["faults"].items()
    ]
    warnings += [
        f"Reduced: {name} could not run on this model and these images, and was left out. It said: {why}"
        for name, why in total["left_out"].items()
    ]
    if draws:
        warnings.append(
            "Random model: the same image gives different logits in eval mode. It was attacked with EOT, "
            f"and each figure is the mean of {draws} new draws."
        )
    if count := int(total["columns"]["not_finite"].sum()):
        warnings.append(f"NaN or infinite logits on {count} image(s), which count as misclassified.")
    return warnings
