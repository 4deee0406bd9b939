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
    """The steps of the paper's Table 1, each on top of the last and within 3% of the baseline's budget.

    The keys are `baseline`, `depth_and_width`, `stem`, `squeeze_excite` and `activation`. Bottleneck
    networks end with `released_block`: the two groups and the dropped BatchNorm of the released
    networks, which no row of the paper owns.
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
    """A ResNet or WRN with all three principles applied, within 3% of its `"params"` or its `"macs"`."""
    return list(roadmap(network, match=match, multiple=multiple).values())[-1]
