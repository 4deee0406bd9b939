"""The design principles of Peng et al. (2023): checking them, and applying them to a network."""

import logging
from collections.abc import Mapping
from typing import Any

from torch import nn

from ra_blocks.core.arguments import check_choice
from ra_blocks.core.errors import InputError
from ra_blocks.design.allocator import WD_RANGE, Budget, Stages, fit_stages, fit_widths
from ra_blocks.layers.activations import ACTIVATIONS
from ra_blocks.layers.normalization import Normalize
from ra_blocks.models.cost import (
    ImageSize,
    Network,
    anatomy_of,
    cost,
    measured_cost,
    part_costs,
    ratio_of,
    spec_or_module,
)
from ra_blocks.models.presets import IMAGENET_STATISTICS
from ra_blocks.models.spec import NetworkSpec
from ra_blocks.models.tracing import Anatomy

RA_STEM_WIDTH = 96
SMALL_NETWORK = 5_000_000
"""In parameters. The WD rule is from 25 million and more, and undid the gain of SE and SiLU on 78,000."""

logger = logging.getLogger("ra_blocks")


def principles_met(network: NetworkSpec | Anatomy) -> dict[str, bool]:
    """Whether the network meets each principle, by its name. It is empty for a module without stages."""
    if not network.depths:
        return {}
    if isinstance(network, NetworkSpec):
        ratio, stem = cost(network).wd_ratio, network.stem
        activations = [] if network.omit_activations else [network.activation]
    else:
        ratio, stem, activations = ratio_of(network), network.stem_kind, network.activations
    *body, last = network.depths
    return {
        f"WD ratio in {list(WD_RANGE)}": ratio is not None and WD_RANGE[0] <= ratio <= WD_RANGE[1],
        "shallow last stage": bool(body) and last < body[-1] and (last == 1 or last < min(body)),
        "convolutional stem without pooling": stem in ("postponed", "cifar"),
        "stem of 96 channels or more": network.stem_width >= RA_STEM_WIDTH,
        "SE with r of 4 or less": network.se_ratio is not None and network.se_ratio <= 4,
        "SiLU or GELU throughout the blocks": bool(activations) and set(activations) <= {"silu", "gelu"},
    }


def _normalisation(model: nn.Module) -> Mapping[str, Any]:
    """The `mean` and `std` that the network applies to pixels itself, or else that it expects a loader to."""
    for layer in model.modules():
        if isinstance(layer, Normalize):
            return {"mean": layer._mean, "std": layer._std}
    is_from_torchvision = type(model).__module__.startswith("torchvision.")
    return getattr(model, "pretrained_cfg", IMAGENET_STATISTICS if is_from_torchvision else {})


def _nearest_spec(anatomy: Anatomy) -> NetworkSpec:
    """The spec most like a traced network. It is exact for torchvision's ResNets, ResNeXts and wide ones."""
    trace = anatomy.trace
    blocks = [residual for residual in anatomy.residuals if residual.convs]
    if len(anatomy.stages) < 2 or 2 * len(blocks) < len(anatomy.residuals):
        raise InputError(
            f"A {type(trace.model).__name__} has no stages of convolutional residual blocks to redesign. "
            "To apply the other principles to it, use ra_blocks.retrofit."
        )
    last, (_, channels, *size) = anatomy.stages[-1][-1], trace.images.shape
    fields: dict[str, Any] = {"block": "basic"}
    if last.is_bottleneck:
        expansion = max(round(last.shape[0] / (last.width * last.groups)), 1)
        fields = {"block": "bottleneck", "groups": last.groups, "expansion": expansion}
    elif any(user.kink or user.function in ("silu", "gelu") for user in blocks[0].total.users):
        fields = {"block": "post_activation"}
    stated = _normalisation(trace.model)
    fields |= {key: stated[key] for key in ("mean", "std") if len(stated.get(key, ())) in (1, channels)}
    logits = trace.outputs[0] if trace.outputs else trace.images
    return NetworkSpec(
        depths=anatomy.depths,
        widths=anatomy.widths,
        stem=anatomy.stem_kind,
        stem_width=anatomy.stem_width,
        activation=next((name for name in anatomy.activations if name in ACTIVATIONS), "relu"),
        se_ratio=anatomy.se_ratio,
        padding="symmetric",
        in_chans=channels,
        num_classes=logits.shape[1] if logits.dim() == 2 else 0,
        input_size=(size[0], size[1]),
        **fields,
    )


def _changes(baseline: NetworkSpec) -> dict[str, dict[str, object]]:
    """The fields that each step of a roadmap sets, by the step's name."""
    # A stem of 96 channels would cost a very narrow network most of its budget.
    first_output = part_costs(baseline, baseline.depths, baseline.widths)[1].shape[0]
    width = max(min(RA_STEM_WIDTH, max(baseline.stem_width * 3 // 2, first_output)), baseline.stem_width)
    kind = "cifar" if baseline.stem == "cifar" or max(baseline.input_size) <= 32 else "postponed"
    steps: dict[str, dict[str, object]] = {
        "depth_and_width": {},
        "stem": {"stem": kind, "stem_width": width, "stem_kernel": None, "stem_stride": None},
        "squeeze_excite": {"se_ratio": 4, "se_residual": False},
        "activation": {"activation": "silu", "omit_activations": ()},
    }
    if baseline.block == "bottleneck":
        steps["released_block"] = {"groups": max(baseline.groups, 2), "expansion": 4, "first_norm": False}
    return steps


def _starting_point(
    network: Network, match: str, input_size: ImageSize
) -> tuple[NetworkSpec, NetworkSpec, Budget]:
    """The baseline's spec, the one to redesign, and the budget to hold."""
    check_choice("match", match, ("params", "macs"))
    found = spec_or_module(network)
    if isinstance(found, NetworkSpec):
        spec = baseline = found if input_size is None else found.replace(input_size=input_size)
        size = cost(baseline)
    else:
        anatomy = anatomy_of(found, input_size)
        baseline, size = _nearest_spec(anatomy), measured_cost(anatomy)
        # A ResNeXt's many narrow groups would put the WD range beyond its budget.
        spec = baseline.replace(groups=min(baseline.groups, 2))
    return baseline, spec, Budget(**{match: getattr(size, match)})


def roadmap(
    network: Network, *, match: str = "params", multiple: int = 1, input_size: ImageSize = None
) -> dict[str, NetworkSpec]:
    """Apply the design principles of Peng et al. (2023) to a network one at a time, as in their Table 1.

    Each step builds on the one before, and stays within 3% of the baseline's budget. To hold the budget,
    the depths and widths are chosen again after any step that leaves the cost more than 1% away from it.

    Args:
        network: The baseline, with 2 to 8 stages: a `NetworkSpec`, a residual `nn.Module`, or the name of a
            preset or of a ResNet in timm or torchvision. A module's own cost is the budget, and the steps
            start from the nearest spec, which lacks extras such as a deep stem or attention.
        match: The budget to hold: `"params"` or `"macs"`.
        multiple: The width of every stage is rounded to a multiple of this.
        input_size: The images' size, if it should differ from the one that the network states.

    Returns:
        The spec after each step, in order, under the keys `baseline`, `depth_and_width`, `stem`,
        `squeeze_excite` and `activation`. A bottleneck network has one more step, `released_block`. It
        adds the second group and drops the first BatchNorm, as the released networks do, although the
        paper's table has no row for that.

    Examples:
        >>> from ra_blocks import cost, roadmap
        >>> steps = roadmap("wrn28_10")
        >>> list(steps)
        ['baseline', 'depth_and_width', 'stem', 'squeeze_excite', 'activation']
        >>> [spec.se_ratio for spec in steps.values()]
        [None, None, None, 4, 4]
        >>> all(abs(cost(spec).params / cost("wrn28_10").params - 1) <= 0.03 for spec in steps.values())
        True
    """
    return _steps(*_starting_point(network, match, input_size), multiple)


def _steps(baseline: NetworkSpec, spec: NetworkSpec, budget: Budget, multiple: int) -> dict[str, NetworkSpec]:
    steps = {"baseline": baseline}
    for label, changes in _changes(spec).items():
        spec = spec.replace(**changes)
        # A step that costs next to nothing keeps the stages, so that it changes one thing only.
        if label == "depth_and_width" or budget.miss(spec, Stages(spec.depths, spec.widths)) > 0.01:
            spec = fit_stages(spec, budget, len(spec.depths), multiple)
        steps[label] = spec
    return steps


def robustify(
    network: Network, *, match: str = "params", multiple: int = 1, input_size: ImageSize = None
) -> NetworkSpec:
    """Apply the design principles of Peng et al. (2023) to a ResNet or WRN, at the same size.

    The result has a WD ratio from 7.5 to 13.5, a convolutional stem without pooling, squeeze and excitation,
    and SiLU. It is the last step of `roadmap`. A network of under 5 million parameters keeps its depths and
    its stem, and gets the last two alone, since the WD rule undid their gain on the one that we measured.

    Args:
        network: The baseline, with 2 to 8 stages: a `NetworkSpec`, a residual `nn.Module`, or the name of a
            preset or of a ResNet in timm or torchvision. A module's own cost is the budget, and the steps
            start from the nearest spec, which lacks extras such as a deep stem or attention.
        match: The budget to hold to within 3%: `"params"` or `"macs"`.
        multiple: The width of every stage is rounded to a multiple of this.
        input_size: The images' size, if it should differ from the one that the network states.

    Returns:
        The `NetworkSpec` of the new network. No weights are carried over.

    Examples:
        >>> from ra_blocks import cost, robustify
        >>> spec = robustify("resnet50", match="macs")
        >>> spec.stem, spec.se_ratio, spec.activation
        ('postponed', 4, 'silu')
        >>> round(cost(spec).macs / cost("resnet50").macs, 1)
        1.0
    """
    baseline, spec, budget = _starting_point(network, match, input_size)
    if cost(baseline).params >= SMALL_NETWORK:
        return list(_steps(baseline, spec, budget, multiple).values())[-1]
    logger.warning(
        "A network this small keeps its depths and its stem, and gets SE and SiLU alone. The paper's WD rule "
        "undid their gain on the small network that we measured. The roadmap still applies it."
    )
    changes = _changes(baseline)
    return fit_widths(baseline.replace(**changes["squeeze_excite"] | changes["activation"]), budget, multiple)
