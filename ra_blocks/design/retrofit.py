"""The design principles, applied to a network that exists already."""

import copy
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar, cast

import torch
from torch import Tensor, nn

from ra_blocks.core.arguments import check_bool, check_choice, check_number
from ra_blocks.core.errors import InputError, first_line
from ra_blocks.design.retrofit_steps import Plan, activation_plans, gate_plan, stem_plans
from ra_blocks.layers.activations import ACTIVATIONS
from ra_blocks.models.anatomy import Anatomy
from ra_blocks.models.descriptions import uncompiled
from ra_blocks.models.edits import Edit, apply_edits, feature_entries
from ra_blocks.models.timm_classifier import TimmClassifier
from ra_blocks.models.tracing import Trace, trace

Network = TypeVar("Network", bound=nn.Module)

logger = logging.getLogger("ra_blocks")


@dataclass
class RetrofitReport:
    """What `retrofit` did, which is the attribute `retrofit_report` of the network that it returns.

    Attributes:
        image_shape: The (channels, height, width) at which the network was traced and checked.
        changed: A sentence for each principle that was applied, under `stem`, `se` or `activation`.
        left: Under the same keys, a sentence for each part that was not changed, with the reason.
        keeps_function: Whether the new network starts with the old one's outputs.

    Examples:
        >>> import torchvision
        >>> from ra_blocks import retrofit
        >>> report = retrofit(torchvision.models.resnet18(), stem=False, verbose=False).retrofit_report
        >>> list(report.changed), report.keeps_function
        (['se', 'activation'], True)
    """

    image_shape: tuple[int, ...]
    changed: dict[str, list[str]] = field(default_factory=dict)
    left: dict[str, list[str]] = field(default_factory=dict)
    keeps_function: bool = True

    def __str__(self) -> str:
        if self.keeps_function:
            return f"{changes_in(self)}\n  The network starts with the same outputs as before."
        cause = "A new stem" if "stem" in self.changed else "This"
        return f"{changes_in(self)}\n  {cause} changes the function: fine-tune the network before using it."


def changes_in(report: RetrofitReport) -> str:
    """The report without its advice, for a network that has learned nothing yet."""
    lines = [f"Retrofit, traced on images of {'×'.join(map(str, report.image_shape))}:"]
    for word, sentences in (("Changed", report.changed), ("Left", report.left)):
        lines += [f"  {word}: {sentence}" for listed in sentences.values() for sentence in listed]
    return "\n".join(lines)


def _are_close(outputs: list[Tensor], wanted: list[Tensor]) -> bool:
    for found, expected in zip(outputs, wanted, strict=True):
        if found.is_floating_point() and not found.is_meta:
            tolerance = max(1e-3, 8 * torch.finfo(found.dtype).eps) * expected.abs().max()
            if (found - expected).abs().max() > tolerance:
                return False
    return True


def _copy(model: Network) -> Network:
    try:
        return copy.deepcopy(model)
    except (TypeError, RuntimeError) as error:
        raise InputError(
            f"The network cannot be copied ({first_line(error)}). Remove what it holds besides its layers, "
            "such as a lock or the features of an earlier pass."
        ) from error


def _grown_features(before: Trace, after: Trace) -> list[Edit]:
    """The edits that correct timm's `feature_info` where a stem's output is now twice as large."""
    old, new = ({name: step.shape for step in t.steps for name in step.made_by} for t in (before, after))
    return [
        {"do": "halve_reduction", "at": entry["module"]}
        for entry in feature_entries(after.model)
        for name in {entry.get("module", ""), entry.get("module", "").replace(".", "_")}
        if name and name in old and old[name] != new.get(name, old[name])
    ]


def _attempt(before: Trace, plan: Plan, *, keeps_function: bool) -> Trace | str:
    """The trace of a copy with the plan's edits, or why the plan does not work."""
    model = apply_edits(_copy(before.model), plan.edits)
    try:
        after = Trace(model, before.images)
    except (RuntimeError, AssertionError, AttributeError, TypeError, ValueError, IndexError) as error:
        return f"the network no longer ran ({first_line(error)})"
    # Only the last output must keep its shape: a backbone also returns the stem's, which may grow.
    if [output.shape for output in after.outputs][-1:] != [output.shape for output in before.outputs][-1:]:
        return "the network's output had another shape"
    if keeps_function and not _are_close(after.outputs, before.outputs):
        return "the network gave other outputs"
    apply_edits(model, _grown_features(before, after))
    return after


def _apply(
    before: Trace, plans: Iterable[Plan], name: str, report: RetrofitReport, *, keeps_function: bool
) -> Trace:
    """Take the first plan that works, note it in `report` under `name`, and return the new trace."""
    failure = "no way to apply it was found"
    for plan in plans:
        after = _attempt(before, plan, keeps_function=keeps_function) if plan.edits else before
        if isinstance(after, str):
            failure = f"with the change, {after}"
            continue
        if plan.changed:
            report.changed[name] = plan.changed
        if plan.left:
            report.left[name] = plan.left
        if plan.edits and not keeps_function:
            report.keeps_function = False
        return after
    report.left[name] = [f"The {name} step was left out: {failure}."]
    return before


def retrofit(
    module: Network,
    *,
    stem: bool = True,
    se_ratio: float | None = 4,
    activation: str | None = "silu",
    gradual: bool = True,
    input_size: int | Sequence[int] | None = None,
    verbose: bool = True,
) -> Network:
    """Copy a classifier, and apply the design principles of Peng et al. (2023) to the copy.

    The copy has the same class and weights. Its blocks are found by running it once, and each step is
    checked by running it again. Depths and widths stay; `robustify` designs a new network instead.

    Args:
        module: A network from torchvision or timm, or one of your own. It is left untouched.
        stem: Whether to postpone a pooling stem's downsampling to the first block, or to replace a patch
            stem with overlapping convolutions. **A new stem changes what the network computes.**
        se_ratio: The reduction r of the squeeze and excitation (SE) that goes after the last 3×3
            convolution of each residual block. `None` adds none.
        activation: The name of what replaces ReLU, ReLU6, leaky ReLU and hard swish. `None` keeps them.
        gradual: Whether SE starts as the identity, and the activation as the old one, so that trained
            weights keep their function. Our training methods then relax the activation; in a loop of your
            own, call `relax`. `False` inserts the final layers at once, as for training from scratch.
        input_size: The images to run it on: one side, (height, width) or (channels, height, width). `None`
            takes the size that the network states, or else the first of the usual sizes at which it runs.
        verbose: Whether to log the report.

    Returns:
        The copy. Its attribute `retrofit_report` says what was changed, and what was not and why.

    Raises:
        InputError: If the network cannot be copied, or does not run on images of that size.

    Examples:
        >>> import timm, torch
        >>> from ra_blocks import retrofit
        >>> original, images = timm.create_model("resnet18").eval(), torch.rand(2, 3, 64, 64)
        >>> model = retrofit(original, stem=False, verbose=False)
        >>> torch.allclose(model(images), original(images), atol=1e-5)
        True
        >>> print(model.retrofit_report.changed["activation"][0])
        silu replaces relu in 17 layers. It starts as exactly relu, and relaxes in training.
    """
    check_bool("stem", stem)
    check_bool("gradual", gradual)
    if se_ratio is not None:
        check_number("se_ratio (the reduction r, such as 4; None for no SE)", se_ratio, 1)
    if activation is not None:
        check_choice("activation", activation, ACTIVATIONS)
    if not isinstance(module, nn.Module):
        raise InputError(
            f"retrofit takes a built torch.nn.Module, such as timm.create_model gives, not {module!r}."
        )
    whole = _copy(uncompiled(module))
    if type(whole) is TimmClassifier:  # timm's own network holds the edits, so that it can be exported.
        traced = trace(whole.network, input_size or (whole.in_chans, *whole.input_size))
    else:
        traced = trace(whole, input_size)

    report = RetrofitReport(tuple(traced.images.shape[1:]))
    if stem:
        plans = stem_plans(Anatomy(traced), activation or "gelu")
        traced = _apply(traced, plans, "stem", report, keeps_function=False)
    if se_ratio is not None:
        plan = gate_plan(Anatomy(traced), se_ratio, activation or "relu", identity=gradual)
        traced = _apply(traced, [plan], "se", report, keeps_function=gradual)
    if activation is not None:
        plans = activation_plans(traced, activation, gradual=gradual)
        traced = _apply(traced, plans, "activation", report, keeps_function=gradual)

    if type(whole) is TimmClassifier:
        whole.network = traced.model
    else:
        whole = traced.model
    vars(whole)["retrofit_report"] = report
    if verbose:
        logger.warning("%s", report)
    return cast(Network, whole)
