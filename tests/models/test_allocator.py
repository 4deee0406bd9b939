import itertools
import math
import random
import re

import pytest

from ra_blocks import InputError, allocate, cost, get_spec, roadmap, robustify
from ra_blocks.design.principles import principles_met
from ra_blocks.models.presets import PRESETS

PROMISED = [("basic", 2, 5e5), ("basic", 3, 5e5), ("basic", 4, 4e6), ("basic", 5, 15e6), ("basic", 6, 15e6)]
PROMISED += [("bottleneck", stages, 4e6 if stages <= 4 else 15e6) for stages in range(2, 7)]
BASELINES = [name for name in PRESETS if not name.startswith("ra_")]


def budgets(low, high, count, seed):
    draw = random.Random(seed)
    return [low, high, *(math.exp(draw.uniform(math.log(low), math.log(high))) for _ in range(count))]


def assert_meets(spec, **budget):
    *body, last = spec.depths
    assert 7.5 <= sum(w / d for w, d in zip(spec.widths, body, strict=False)) / len(body) <= 13.5
    assert last < body[-1] and (last == 1 or last < min(body))
    assert list(spec.widths) == sorted(spec.widths)
    for name, wanted in budget.items():
        assert getattr(cost(spec), name) == pytest.approx(wanted, rel=0.03)


@pytest.mark.parametrize(("block", "stages", "low"), PROMISED)
def test_parameter_budgets(block, stages, low):
    for params in budgets(low, 3e8, 25, stages):
        spec = allocate(params=params, stages=stages, block=block)
        assert len(spec.depths) == stages
        assert_meets(spec, params=params)


@pytest.mark.parametrize(("block", "stages"), list(itertools.product(["basic", "bottleneck"], [2, 3, 4, 6])))
def test_mac_budgets(block, stages):
    for macs in budgets(1e9, 6e10, 8, stages):
        assert_meets(allocate(macs=macs, stages=stages, block=block), macs=macs)


@pytest.mark.parametrize("name", ["ra_resnet50", "ra_wrn28_10", "ra_wrn70_16", "resnet50", "wrn28_10"])
def test_both_budgets_at_once(name):
    budget, like = {"params": cost(name).params, "macs": cost(name).macs}, get_spec(name)
    assert_meets(allocate(**budget, block=like.block), **budget)


@pytest.mark.parametrize("multiple", [8, 16])
def test_widths_round_to_a_multiple(multiple):
    for params, block in itertools.product(budgets(1e7, 3e8, 6, multiple), ["basic", "bottleneck"]):
        spec = allocate(params=params, block=block, multiple=multiple)
        assert all(width % multiple == 0 for width in spec.widths)
        assert_meets(spec, params=params)
        assert spec == allocate(params=params, block=block, multiple=multiple)


@pytest.mark.parametrize(
    "request_",
    [
        {"params": 1e3},
        {"params": 1e5, "stages": 6, "block": "bottleneck"},
        {"macs": 1e5},
        {"params": 1e8, "macs": 1e8},
    ],
)
def test_an_impossible_budget_names_one_that_works(request_):
    with pytest.raises(InputError, match="nearest budget") as error:
        allocate(**request_)
    nearest = {k: int(v) for k, v in re.findall(r"(\w+)=(\d+)", str(error.value).partition("nearest")[2])}
    assert nearest.keys() == request_.keys() & {"params", "macs"}
    assert_meets(allocate(**request_ | nearest), **nearest)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "^allocate needs a budget"),
        ({"params": -1}, "^params must be a number from 1 to .*, not -1"),
        ({"macs": math.nan}, "^macs must be a number from 1 to .*, not nan"),
        ({"params": 1e6, "stages": 1}, "^stages must be a whole number from 2 to 8, not 1"),
    ],
)
def test_bad_requests(arguments, message):
    with pytest.raises(InputError, match=message):
        allocate(**arguments)


@pytest.mark.parametrize("match", ["params", "macs"])
@pytest.mark.parametrize("name", BASELINES)
def test_every_roadmap_step_holds_the_budget(name, match):
    baseline, *steps = roadmap(name, match=match).values()
    assert baseline == get_spec(name)
    for spec in steps:
        assert_meets(spec, **{match: getattr(cost(name), match)})
    if name != "wrn10_1":
        assert steps[-1] == robustify(get_spec(name), match=match) and all(principles_met(steps[-1]).values())


@pytest.mark.parametrize("match", ["params", "macs"])
@pytest.mark.parametrize("fields", [{"first_stride": 2}, {"depths": [3, 3, 3]}, {"widths": [64, 128, 256]}])
def test_a_small_network_keeps_its_shape_and_is_told_so(match, fields, caplog):
    baseline = get_spec("wrn10_1").replace(**fields)
    spec = robustify(baseline, match=match)
    assert spec.replace(widths=baseline.widths) == baseline.replace(activation="silu", se_ratio=4)
    assert getattr(cost(spec), match) == pytest.approx(getattr(cost(baseline), match), rel=0.03)
    assert spec.widths[:2] == baseline.widths[:2] and "keeps its depths" in caplog.text


def test_each_step_changes_what_its_label_says():
    steps = roadmap("resnet50")
    changed = {
        label: {k for k, v in spec.to_dict().items() if v != before.to_dict()[k]} - {"depths", "widths"}
        for before, (label, spec) in zip(steps.values(), list(steps.items())[1:], strict=False)
    }
    assert changed == {
        "depth_and_width": set(),
        "stem": {"stem", "stem_width"},
        "squeeze_excite": {"se_ratio"},
        "activation": {"activation"},
        "released_block": {"groups", "first_norm"},
    }
    published = get_spec("ra_resnet50")
    assert steps["released_block"].replace(depths=published.depths, widths=published.widths) == published
