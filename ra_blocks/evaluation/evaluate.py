"""The one entry point of evaluation, and its steps."""

import hashlib
import json
import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ra_blocks.attacks import Attack
from ra_blocks.attacks.classifier import ChannelValues, Statistics
from ra_blocks.attacks.norms import Threat, parse_eps
from ra_blocks.core.arguments import check_bool, check_choice, check_int
from ra_blocks.core.devices import Compiled
from ra_blocks.core.distributed import waiting_group
from ra_blocks.core.errors import InputError
from ra_blocks.core.files import PathLike
from ra_blocks.core.guard import device_of, seed_globally, untouched
from ra_blocks.evaluation.chunks import Chunk, Plan, Progress, run_chunks
from ra_blocks.evaluation.evaluator import full_precision, is_random
from ra_blocks.evaluation.inputs import Sample, checked_inputs, choose_samples
from ra_blocks.evaluation.probes import CHECKS, probe_warnings
from ra_blocks.evaluation.provenance import hardware, versions, weights_hash
from ra_blocks.evaluation.result import Result, rounded_shares, share, to_digits
from ra_blocks.evaluation.schema import CodedWarning, ProtocolRecord, Request
from ra_blocks.evaluation.suite import AFTER, Conditions, Suite
from ra_blocks.evaluation.suites import GivenAttacks, create_suite, name_of
from ra_blocks.evaluation.wrappers import (
    Counted,
    count_classes,
    pixel_module,
    scored_network,
    with_backward_pass,
)

logger = logging.getLogger("ra_blocks")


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
        mean: If the images are normalised, the mean that was subtracted. A model that normalises inside is
            given the pixels, and any other the normalised images.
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
    name = suite if isinstance(suite, str) else None
    suite = create_suite(suite, options)
    name = name or name_of(suite)
    threat, curve = _budgets(suite, name, eps, norm, budgets)
    checks, compile = check_choice("checks", checks, CHECKS), check_bool("compile", compile)
    seed, sampling_seed = check_int("seed", seed, 0), check_int("sampling_seed", sampling_seed, 0)
    batch_size, random_draws = check_int("batch_size", batch_size), check_int("random_draws", random_draws, 2)

    # Choose the images, and make the model a module that takes pixels.
    statistics = Statistics.parse(mean, std) or scored_network(model)[1]
    source, labels = checked_inputs(images, labels, batch_size, statistics)
    indices = choose_samples(labels, samples, sampling, sampling_seed)
    sample = Sample(source, labels, indices, sampling, sampling_seed, getattr(images, "class_names", ()))
    model = pixel_module(model, source[indices[:1]].detach().float(), statistics)

    with untouched(model), full_precision(device := device_of(model)):
        # Try the model on one image, which settles how it is attacked.
        image = sample.load(torch.tensor([0]), device)[0]
        classes = count_classes(model, image, labels)
        suite.prepare(labels, image.shape[1:])
        suite._check_model(model, image, statistics)
        counted, draws, warnings = Counted(model), None, list[CodedWarning]()
        if suite.has_budget:
            seed_globally(seed)
            draws = random_draws if is_random(counted, image) else None
            counted.model, warnings = with_backward_pass(model, image)
            counted.counter.passes += 2
            if compile and suite.allows_stand_in:
                counted.compiled = Compiled(counted.model, batch_size=batch_size)
        conditions = Conditions(threat, classes, batch_size, seed, draws, checks, statistics)
        plan = _plan(name, suite, conditions, curve, counted, sample, image, distributed)

        # Attack the images chunk by chunk, and then look for signs that the attacks have failed.
        progress = Progress(progress_dir, plan, saves_images=adversarial_dir is not None)
        found = run_chunks(plan, progress, adversarial_dir, on_progress)
        metrics, started = suite.metrics(found["columns"]), time.perf_counter()
        warnings += suite._warnings(conditions, metrics) + _attack_warnings(plan, found)
        warnings += probe_warnings(plan, found["columns"])
        found["seconds"] += time.perf_counter() - started

    for warning in warnings if plan.rank == 0 else ():
        logger.warning("%s: %s", name, warning.text)
    return _result(plan, found, metrics, warnings, _protocol(plan, found, progress.chunk_size))


def _budgets(suite: Suite, name: str, eps: object, norm: str, budgets: object) -> tuple[Threat, list[float]]:
    """The main budget, and those of the curve in rising order. The curve includes the main one."""
    if isinstance(budgets, str) or not isinstance(budgets, Sequence):
        raise InputError(f"budgets must be a list such as [2/255, 4/255], not {budgets!r}.")
    if not suite.has_budget:
        if budgets:
            raise InputError(f"The {name} suite has no budgets.")
        return Threat(0.0, norm), []
    threat = (
        suite.threat(eps, norm) if isinstance(suite, GivenAttacks) else Threat(parse_eps(eps, norm), norm)
    )
    others = {parse_eps(budget, threat.norm, "budgets") for budget in budgets}
    return threat, sorted({threat.eps, *others}) if others else []


def _plan(
    name: str,
    suite: Suite,
    conditions: Conditions,
    curve: list[float],
    model: Counted,
    sample: Sample,
    image: Tensor,
    distributed: bool,
) -> Plan:
    rank, processes = 0, 1
    if distributed:
        rank, processes = dist.get_rank(), dist.get_world_size()
        waiting_group()  # Every process must make the group at about the same time.
    attacks = {key: _as_plain_data(attack.settings()) for key, attack in suite.attacks(conditions).items()}
    request = Request(
        options=_as_plain_data(suite._options()),
        budgets=curve,
        seed=conditions.seed,
        batch_size=conditions.batch_size,
        sampling=sample.sampling if len(sample) < len(sample.source) else "all",
        sampling_seed=sample.seed,
        available=len(sample.source),
        classes=conditions.classes,
        image_shape=list(image.shape[1:]),
        weights_sha256=weights_hash(model),
        labels_sha256=_digest(sample.labels),
    )
    return Plan(name, suite, conditions, model, image.device, sample, attacks, request, rank, processes)


def _attack_warnings(plan: Plan, found: Chunk) -> list[CodedWarning]:
    """Where the attacks did not go as they usually do."""
    warnings = []
    for name, count in found["faults"].items():
        text = f"{name} returned {count} image(s) outside the budget or [0, 1]."
        warnings.append(CodedWarning("outside_budget", f"{text} They were projected back before scoring."))
    for name, why in found["left_out"].items():
        text = f"Reduced: {name} could not run on this model and these images, and was left out."
        warnings.append(CodedWarning("reduced", f"{text} It said: {why}"))
    if count := int(found["columns"]["not_finite"].sum()):
        text = f"NaN or infinite logits on {count} image(s), which count as misclassified."
        warnings.append(CodedWarning("not_finite", text))
    return warnings


def _protocol(plan: Plan, found: Chunk, chunk_size: int) -> ProtocolRecord:
    departures: Any = {"random_draws": plan.conditions.draws, "left_out": sorted(found["left_out"])}
    return {
        **plan.request,
        "images_sha256": _digest(found["columns"]["fingerprint"]),
        "checks": plan.conditions.checks,
        **{key: value for key, value in departures.items() if value},
        "chunk_size": chunk_size,
        "processes": plan.processes,
        "hardware": hardware(plan.device),
        "versions": versions(),
    }


def _result(
    plan: Plan, found: Chunk, metrics: dict[str, Any], warnings: list[CodedWarning], protocol: ProtocolRecord
) -> Result:
    columns, threat, has_budget = found["columns"], plan.conditions.threat, plan.suite.has_budget
    after = {key.removeprefix(AFTER): scores for key, scores in columns.items() if key.startswith(AFTER)}
    at_budget = {eps: columns[f"budget/{eps!r}"] for eps in plan.request["budgets"]}
    shares = {kind: rounded_shares(columns[kind]) for kind in ("clean", "robust") if plan.conditions.draws}
    if (means := plan.suite._mean_scores(columns)) is not None:
        shares["robust"], after = rounded_shares(means), dict.fromkeys(after, means)
    return Result(
        suite=plan.name,
        eps=threat.eps if has_budget else None,
        norm=threat.norm if has_budget else None,
        clean=columns["clean"] > 0.5,
        robust=columns["robust"] > 0.5,
        clean_shares=shares.get("clean"),
        robust_shares=shares.get("robust"),
        indices=plan.sample.indices,
        labels=plan.sample.labels,
        attacks=[
            {"name": name, "robust_accuracy": share(scores), "settings": plan.attacks.get(name, {})}
            for name, scores in after.items()
        ],
        curve=[
            {"eps": eps, "robust_accuracy": share(scores), "robust": to_digits(scores)}
            for eps, scores in at_budget.items()
        ],
        metrics=metrics,
        passes=plan.model.counter.passes,
        seconds=round(found["seconds"], 3),
        warnings=[warning.text for warning in warnings],
        warning_codes={warning.text: warning.code for warning in warnings},
        protocol=protocol,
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
