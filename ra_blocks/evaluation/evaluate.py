"""The one entry point of evaluation, and its steps."""

import json
import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ra_blocks.attacks import Attack
from ra_blocks.attacks.aims import Aim, digest
from ra_blocks.attacks.classifier import ChannelValues, Statistics
from ra_blocks.attacks.norms import Threat, get_norm, parse_eps
from ra_blocks.core.arguments import check_bool, check_choice, check_int
from ra_blocks.core.distributed import waiting_group
from ra_blocks.core.errors import InputError
from ra_blocks.core.files import PathLike
from ra_blocks.core.guard import device_of, seed_globally, untouched
from ra_blocks.evaluation import png_files
from ra_blocks.evaluation.chunks import Chunk, Plan, Progress, run_chunks
from ra_blocks.evaluation.evaluator import full_precision, is_random
from ra_blocks.evaluation.inputs import Sample, checked_inputs, choose_samples
from ra_blocks.evaluation.probes import CHECKS, probe_warnings
from ra_blocks.evaluation.provenance import hardware, versions, weights_hash
from ra_blocks.evaluation.result import Result, rounded_shares, share, to_digits
from ra_blocks.evaluation.schema import CodedWarning, ProtocolRecord, Request, SavedFiles
from ra_blocks.evaluation.suite import AFTER, Columns, Conditions, Suite
from ra_blocks.evaluation.suites import CurveSuite, GivenAttacks, create_suite, name_of
from ra_blocks.evaluation.wrappers import (
    Counted,
    pixel_module,
    refuse_batch_statistics,
    scored_network,
    with_backward_pass,
    with_classes,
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
    target: Any = None,
    mask: Any = None,
    checks: str = "quick",
    compile: bool = False,
    progress_dir: PathLike | None = None,
    adversarial_dir: PathLike | None = None,
    save_adversarial: bool | str = True,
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
            with the method's `mean` and `std`. One output is taken as the logit or probability of class 1.
        images: Floats in [0, 1] of shape (N, C, H, W), or an object with a length that gives such a
            batch for a tensor of indices. It can also be a Dataset or DataLoader of images with labels. That
            is read once, unshuffled, into a temporary file, so it need not fit into memory. Rows of a table
            and signals can have any other shape.
        labels: The classes, of shape (N,), unless `images` brings them.
        eps: The budget in pixel units, as a number or as text such as `"8/255"`. Corruptions need none,
            and attacks that are given as `suite` bring their own.
        norm: The norm of the budget: `"Linf"`, `"L2"`, `"L1"` or a registered one.
        suite: `fast`, `curve`, `pgd`, `aa-compact`, `autoattack`, `nares`, `corruptions`, `transfer`,
            `torchattacks`, a registered name, a `Suite`, an `Attack`, or a list of attacks.
        batch_size: How many images the model is called on at a time.
        seed: Decides the attacks' noise.
        samples: Evaluate only this many images.
        sampling: Which those are: a seeded `"stratified"` sample across the classes, or the `"first"`
            ones, as RobustBench takes them.
        sampling_seed: Decides that sample. It is separate from `seed`, so that runs share their images.
        budgets: Further budgets, for `Result.curve`. They are read from `Result.distances`.
        target: The class to drive the images to, or one for each of `images`. The robust accuracy is then the
            share that could not be driven there.
        mask: 1 for the pixels that may change, and 0 for the others. It has the shape of one image, such as
            (H, W), or of all `images`. With it, an Linf budget of 1 is a patch.
        checks: How hard to look for false robustness: `"quick"`, `"full"` or `"none"`.
        compile: Compile the passes of our own attacks. It takes a minute or so to begin.
        progress_dir: Keep finished chunks here, and go on from those found. Chunks from other
            weights, images or settings are refused.
        adversarial_dir: Save the attacked images here.
        save_adversarial: `"png"` also saves them there as 8-bit files that still fool the model.
        distributed: Share the work over the default process group. Every process makes the same
            call, and gets the whole result.
        on_progress: Called with the fraction done.
        mean: If the images are normalised, the mean that was subtracted. A model that normalises inside is
            given the pixels, and any other the normalised images.
        std: The deviation that they were divided by. The budget stays in pixel units.
        random_draws: For a random model, the calls that each score and each gradient is averaged over.
        **options: The suite's own, such as `steps` and `restarts` for `pgd`, or `limit` for `curve`.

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
    threat, curve = _budgets(suite, name, eps, norm, budgets, is_masked=mask is not None)
    if not suite.can_aim and (target is not None or mask is not None):
        raise InputError(f"The {name} suite takes no target and no mask. Use suite=fast.")
    if save_adversarial not in (True, False, "png") or (
        save_adversarial == "png" and adversarial_dir is None
    ):
        raise InputError('save_adversarial is true, false or "png", which needs an adversarial_dir.')
    adversarial_dir = Path(adversarial_dir).expanduser() if save_adversarial and adversarial_dir else None
    checks, compile = check_choice("checks", checks, CHECKS), check_bool("compile", compile)
    seed, sampling_seed = check_int("seed", seed, 0), check_int("sampling_seed", sampling_seed, 0)
    batch_size, random_draws = check_int("batch_size", batch_size), check_int("random_draws", random_draws, 2)

    # Choose the images, and make the model a module that takes pixels.
    statistics = Statistics.parse(mean, std) or scored_network(model)[1]
    source, labels = checked_inputs(images, labels, batch_size, statistics)
    indices = choose_samples(labels, samples, sampling, sampling_seed)
    sample = Sample(source, labels, indices, sampling, sampling_seed, getattr(images, "class_names", ()))
    model = pixel_module(model, first := source[indices[:1]].detach().float(), statistics)
    aim = Aim.parse(target, mask, len(source), first.shape[1:])[indices]

    with untouched(model), full_precision(device := device_of(model, first)):
        # Try the model on one image, which settles how it is attacked.
        few = sample.load(torch.arange(min(len(sample), 16)), device)[0]
        image, (model, classes) = few[:1], with_classes(model, few, labels)
        if aim.targets is not None and aim.targets.max() >= classes:
            raise InputError(f"target={int(aim.targets.max())} is none of the model's {classes} classes.")
        suite.prepare(labels, image.shape[1:])
        suite._check_model(model, image, statistics)
        counted, draws, warnings = Counted(model), None, list[CodedWarning]()
        if suite.has_budget:
            seed_globally(seed)
            draws = random_draws if is_random(counted, image) else None
            if not draws and batch_size > 1:
                refuse_batch_statistics(counted, image)
            counted.model, warnings = with_backward_pass(model, image)
            counted.counter.passes += 2
            if suite.allows_stand_in:
                counted.speed_up(image, compile_for=batch_size if compile else None)
        if saves_png := save_adversarial == "png":
            png_files.check_savable(image.shape[1:], is_random=bool(draws), has_budget=suite.has_budget)
        limit = None if draws else _limit(suite, threat, curve)
        conditions = Conditions(threat, classes, batch_size, seed, draws, checks, statistics, limit)
        plan = _plan(name, suite, conditions, curve, counted, sample, image, distributed, aim, saves_png)

        # Attack the images chunk by chunk, and then look for signs that the attacks have failed.
        progress = Progress(progress_dir, plan, saves_images=adversarial_dir is not None)
        found = run_chunks(plan, progress, adversarial_dir, on_progress)
        metrics, started = suite.metrics(found["columns"]), time.perf_counter()
        warnings += suite._warnings(conditions, metrics) + _attack_warnings(plan, found)
        warnings += probe_warnings(plan, found["columns"])
        found["seconds"] += time.perf_counter() - started

    for warning in warnings if plan.rank == 0 else ():
        logger.warning("%s: %s", name, warning.text)
    result = _result(plan, found, metrics, warnings, _protocol(plan, found, progress.chunk_size))
    return (
        replace(result, png_files=_list_files(plan, found, adversarial_dir))
        if adversarial_dir and saves_png
        else result
    )


def _list_files(plan: Plan, found: Chunk, folder: Path) -> SavedFiles:
    columns, names = found["columns"], plan.sample.class_names
    saved = torch.stack([plan.sample.indices, plan.sample.labels, columns["png/answer"]], 1)[
        columns["png/kept"]
    ]
    if plan.rank == 0:
        png_files.write_overview(
            folder, saved.tolist(), names if len(names) == plan.conditions.classes else ()
        )
    return {"written": len(saved), "lost": int(columns["png/lost"].sum())}


def _limit(suite: Suite, threat: Threat, budgets: list[float]) -> float | None:
    """Up to which size distances are sought, if they are."""
    if not isinstance(suite, CurveSuite):
        return max(budgets, default=None)
    if suite.limit is None:
        return max([min(4 * threat.eps, math.nextafter(get_norm(threat.norm).eps_limit, 0)), *budgets])
    if (limit := parse_eps(suite.limit, threat.norm, "limit", is_masked=True)) < max([threat.eps, *budgets]):
        raise InputError(f"limit={suite.limit} must be at least eps, and at least each of the budgets.")
    return limit


def _curve(plan: Plan, columns: Columns) -> dict[float, Tensor]:
    """Each image's score at each budget. What one budget breaks counts as broken at all larger ones."""
    if "distance" in columns:
        return {eps: columns["distance"] > eps for eps in plan.request["budgets"]}
    main, at_main, scores, curve = plan.conditions.threat.eps, columns["robust"], None, {}
    for eps in plan.request["budgets"]:
        own = columns.get(f"budget/{eps!r}", at_main)
        scores = own if scores is None else scores.minimum(own)
        curve[eps] = scores = scores.maximum(at_main) if eps <= main else scores
    return curve


def _budgets(
    suite: Suite, name: str, eps: object, norm: str, budgets: object, *, is_masked: bool
) -> tuple[Threat, list[float]]:
    """The main budget, and those of the curve in rising order. The curve includes the main one."""
    if isinstance(budgets, str) or not isinstance(budgets, Sequence):
        raise InputError(f"budgets must be a list such as [2/255, 4/255], not {budgets!r}.")
    if not suite.has_budget:
        if budgets:
            raise InputError(f"The {name} suite has no budgets.")
        return Threat(0.0, norm), []
    threat = (
        suite.threat(eps, norm)
        if isinstance(suite, GivenAttacks)
        else Threat(parse_eps(eps, norm, is_masked=is_masked), norm)
    )
    others = {parse_eps(budget, threat.norm, "budgets", is_masked=is_masked) for budget in budgets}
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
    aim: Aim,
    saves_png: bool,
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
        labels_sha256=digest(sample.labels),
    )
    request |= cast(Request, aim.record() | ({} if conditions.limit is None else {"limit": conditions.limit}))
    return Plan(
        name,
        suite,
        conditions,
        model,
        image.device,
        sample,
        attacks,
        request,
        rank,
        processes,
        aim,
        saves_png,
    )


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
        "images_sha256": digest(found["columns"]["fingerprint"]),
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
        distances=columns.get("distance"),
        indices=plan.sample.indices,
        labels=plan.sample.labels,
        attacks=[
            {"name": name, "robust_accuracy": share(scores), "settings": plan.attacks.get(name, {})}
            for name, scores in after.items()
        ],
        curve=[
            {"eps": eps, "robust_accuracy": share(scores), "robust": to_digits(scores)}
            for eps, scores in _curve(plan, columns).items()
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
