"""The design principles of Peng et al. (2023): checking them, and applying them to a network."""

from ra_blocks.arguments import check_choice
from ra_blocks.design.allocator import WD_RANGE, Budget, Stages, fit_stages
from ra_blocks.models.cost import cost
from ra_blocks.models.presets import get_spec
from ra_blocks.models.spec import NetworkSpec

RA_STEM_WIDTH = 96


def principles_met(spec: NetworkSpec) -> dict[str, bool]:
    ratio, (*body, last) = cost(spec).wd_ratio, spec.depths
    return {
        f"WD ratio in {list(WD_RANGE)}": ratio is not None and WD_RANGE[0] <= ratio <= WD_RANGE[1],
        "shallow last stage": bool(body) and last < body[-1] and (last == 1 or last < min(body)),
        "convolutional stem without pooling": spec.stem in ("postponed", "cifar"),
        "stem of 96 channels or more": spec.stem_width >= RA_STEM_WIDTH,
        "SE with r of 4 or less": spec.se_ratio is not None and spec.se_ratio <= 4,
        "SiLU or GELU throughout the blocks": spec.activation in ("silu", "gelu")
        and not spec.omit_activations,
    }


def _changes(baseline: NetworkSpec) -> dict[str, dict[str, object]]:
    # A stem of 96 channels would cost a very narrow network most of its budget.
    first_output = baseline.widths[0] * (
        baseline.groups * baseline.expansion if baseline.block == "bottleneck" else 1
    )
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


def _budget(baseline: NetworkSpec, match: str) -> Budget:
    return Budget(**{check_choice("match", match, ("params", "macs")): getattr(cost(baseline), match)})


def roadmap(
    network: NetworkSpec | str, *, match: str = "params", multiple: int = 1
) -> dict[str, NetworkSpec]:
    """Apply the design principles of Peng et al. (2023) to a network one at a time, as in their Table 1.

    Each step builds on the one before, and stays within 3% of the baseline's budget. To hold the budget,
    the depths and widths are chosen again after any step that leaves the cost more than 1% away from it.

    Args:
        network: The baseline, as a `NetworkSpec` or a name. It needs 2 to 8 stages.
        match: The budget to hold: `"params"` or `"macs"`.
        multiple: The width of every stage is rounded to a multiple of this.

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
    spec = baseline = get_spec(network)
    budget, steps = _budget(baseline, match), {"baseline": baseline}
    for label, changes in _changes(baseline).items():
        spec = spec.replace(**changes)
        # A step that costs next to nothing keeps the stages, so that it changes one thing only.
        if label == "depth_and_width" or budget.miss(spec, Stages(spec.depths, spec.widths)) > 0.01:
            spec = fit_stages(spec, budget, len(spec.depths), multiple)
        steps[label] = spec
    return steps


def robustify(network: NetworkSpec | str, *, match: str = "params", multiple: int = 1) -> NetworkSpec:
    """Apply all the design principles of Peng et al. (2023) to a ResNet or WRN, at the same size.

    The result has a WD ratio from 7.5 to 13.5, a convolutional stem without pooling, squeeze and excitation,
    and SiLU. It is the last step of `roadmap`.

    Args:
        network: The baseline, as a `NetworkSpec` or a name. It needs 2 to 8 stages.
        match: The budget to hold to within 3%: `"params"` or `"macs"`.
        multiple: The width of every stage is rounded to a multiple of this.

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
    return list(roadmap(network, match=match, multiple=multiple).values())[-1]
