import json
import random

import pytest
import torch
import torchvision
from support import TINY
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import ra_blocks
from ra_blocks import InputError, NetworkSpec, RaNet, cost, get_spec, wd_ratio
from ra_blocks.design.edge import CHOICES, edge_spec
from ra_blocks.search import edge_space

# Counted on the authors' definitions: WD ratio, parameters, MACs.
PUBLISHED = {
    "ra_resnet50": (8.99, 26_143_228, 6_174_026_824),
    "ra_resnet101": (7.62, 45_901_928, 11_187_687_904),
    "ra_wrn101_2": (11.59, 104_065_776, 25_504_396_544),
    "ra_wrn22_10": (12.62, 26_845_324, 7_833_328_608),
    "ra_wrn28_10": (12.57, 36_902_698, 9_809_974_272),
    "ra_wrn34_12": (11.20, 66_643_906, 16_219_946_880),
    "ra_wrn70_16": (10.57, 267_240_802, 60_467_537_664),
    "resnet50": (32, 25_557_032, 4_089_184_256),
    "wrn22_10": (80, 26_797_914, 3_827_751_168),
    "wrn28_10": (60, 36_479_194, 5_243_328_768),
    "wrn34_10": (48, 46_160_474, 6_658_906_368),
    "wrn34_12": (57.6, 66_457_818, 9_582_337_536),
    "wrn70_16": (34.91, 266_796_506, 38_764_210_176),
}


def counted(model, shape):
    """Parameters, and MACs by PyTorch's own counter."""
    with FlopCounterMode(display=False) as counter:
        model.eval()(torch.empty(1, *shape, device="meta"))
    return sum(p.numel() for p in model.parameters()), counter.get_total_flops() // 2


def counted_spec(spec):
    return counted(RaNet(spec, device="meta"), (spec.in_chans, *spec.input_size))


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_sizes(name):
    ratio, *size = PUBLISHED[name]
    found = cost(name)
    assert [found.params, found.macs] == list(counted_spec(get_spec(name))) == size
    assert found.wd_ratio == pytest.approx(ratio, abs=0.005)


@pytest.mark.parametrize("name", ["resnet18", "resnet34", "resnet101", "resnet152", "wrn50_2", "wrn101_2"])
def test_baselines_have_torchvisions_published_counts(name):
    published = torchvision.models.get_model_weights(name.replace("wrn", "wide_resnet")).DEFAULT.meta
    assert cost(name).params == published["num_params"]
    assert cost(name).macs / 1e9 == pytest.approx(published["_ops"], abs=6e-4)


@pytest.mark.parametrize(("name", "scale"), [("ra_edge_s", 1), ("ra_edge_m", 2), ("ra_edge_l", 4)])
def test_the_edge_family_follows_one_rule(name, scale):
    wrn = get_spec("wrn10_1").replace(first_stride=2)
    design = dict(zip(CHOICES, ["strided", 16 * scale, "fused", 4, 1, 1.5, 1.5, "pssilu", 2], strict=True))
    assert get_spec(name) == edge_spec(wrn, budget := scale**2 * counted_spec(wrn)[1], **design)
    assert 0.999 * budget < counted_spec(get_spec(name))[1] <= budget


@pytest.mark.parametrize("seed", range(20))
def test_edge_designs_fill_their_budget_by_pytorchs_count(seed):
    space = edge_space(get_spec("wrn10_1").replace(input_size=30 + seed), macs="4M")
    spec = space.spec(space.sample(random.Random(seed)))
    params, macs = counted_spec(spec)
    assert (cost(spec).params, cost(spec).macs) == (params, macs) and 3.85e6 < macs <= 4e6


@pytest.mark.parametrize("seed", range(30))
def test_formula_matches_counting(seed):
    pick = random.Random(seed).choice
    stages, activations = pick([1, 2, 3, 5]), ["relu", "prelu", "psilu", "pssilu"]
    bottleneck = {
        "block": "bottleneck",
        "groups": pick([1, 2]),
        "expansion": pick([1, 4]),
        "first_norm": seed % 4 == 1,
    }
    spec = NetworkSpec(
        depths=[pick([1, 2, 3]) for _ in range(stages)],
        widths=[pick([3, 8, 13]) for _ in range(stages)],
        stem=pick(["resnet", "postponed", "patchify", "cifar"]),
        stem_width=pick([8, 12]),
        stem_kernel=pick([None, 2, 5]),
        stem_stride=pick([None, 1, 3]),
        stem_activation=pick(activations),
        activation=pick(activations),
        omit_activations=pick([[], [1], [1, 2]]),
        se_ratio=pick([None, 2.5, 64]),
        se_activation=pick(activations),
        padding=pick(["symmetric", "right_bottom"]),
        in_chans=pick([1, 3]),
        num_classes=pick([0, 7]),
        input_size=(pick([9, 32]), pick([16, 23])),
        **bottleneck if seed % 2 else {},
    )
    assert (cost(spec).params, cost(spec).macs) == counted_spec(spec)


def test_wd_ratio_leaves_out_the_last_stage():
    assert wd_ratio(depths=[2, 4, 1], widths=[20, 80, 999]) == 15
    with pytest.raises(InputError, match="at least 2 stages"):
        wd_ratio([2], [20])


def test_registered_parts_are_built_and_costed():
    class Block(nn.Conv2d):
        def __init__(self, spec, in_channels, width, stride, drop_path):
            super().__init__(in_channels, width, 3, stride, 1)

    def stem(spec):
        module = nn.Conv2d(spec.in_chans, spec.stem_width, 4, 4)
        module.reduction = 4
        return module

    ra_blocks.register_activation("test_mish", nn.Mish)
    ra_blocks.register_block("test_block", Block, preactivation=True)
    ra_blocks.register_stem("test_stem", stem)
    spec = TINY.replace(block="test_block", stem="test_stem", activation="test_mish", depths=[2, 3])
    assert isinstance(RaNet(spec).norm[1], nn.Mish)
    assert (cost(spec).params, cost(spec).macs) == counted_spec(spec)
    with pytest.raises(InputError, match="exists already"):
        ra_blocks.register_activation("relu", nn.Mish)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"depths": [1]}, "one entry each"),
        ({"depths": [0, 1]}, "Each of depths must be .* not 0"),
        ({"widths": [8.5, 8]}, r"Each of widths must be .* not 8\.5"),
        ({"widths": 8}, "must be a list"),
        ({"activation": "sliu"}, "Did you mean 'silu'"),
        ({"activaton": "silu"}, "Did you mean 'activation'"),
        ({"se_ratio": 0.25}, "reduction r"),
        ({"omit_activations": [3]}, "from 1 to 2"),
        ({"groups": 2}, "would do nothing"),
        ({"mean": [0.1, 0.2]}, "in_chans=1"),
        ({"std": [0]}, "std must be a number of at least 1e-06"),
        ({"se_residual": "no"}, "true or false"),
    ],
)
def test_bad_specs_are_refused(change, message):
    with pytest.raises(InputError, match=message):
        TINY.replace(**change)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_spec_file_round_trip(tmp_path, encoding):
    spec, path = get_spec("ra_resnet50"), tmp_path / "spec.json"
    spec.save(path)
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert NetworkSpec.load(path) == spec


def test_a_newer_spec_is_refused_by_name(tmp_path):
    (tmp_path / "new.json").write_text(json.dumps(TINY.to_dict() | {"format_version": 2}))
    with pytest.raises(InputError, match=r"new\.json has format version 2"):
        NetworkSpec.load(tmp_path / "new.json")


def test_a_registered_block_keeps_its_own_start_and_every_product_is_counted():
    class Mixer(nn.Module):
        def __init__(self, spec, in_channels, width, stride, drop_path):
            super().__init__()
            self.out_channels, self.mix = width, nn.Linear(in_channels, width)

        def init_weights(self):
            nn.init.zeros_(self.mix.weight)

        def forward(self, x):
            return nn.functional.conv2d(x, self.mix.weight[:, :, None, None])

    ra_blocks.register_block("test_mixer", Mixer)
    spec = TINY.replace(block="test_mixer", depths=[1], widths=[5])
    assert cost(spec).macs == 64 * 8 * 9 + 64 * 8 * 5 + 5 * 10
    assert not RaNet(spec).stages[0][0].mix.weight.any()


def test_a_registered_spec_is_known_by_its_name():
    ra_blocks.register_spec("test_by_name", TINY)
    assert RaNet("test_by_name").spec == TINY and cost("test_by_name") == cost(TINY)


def test_the_home_folder_is_the_same_for_writing_and_reading(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    TINY.save("~/spec.json")
    assert NetworkSpec.load("~/spec.json") == TINY and (tmp_path / "home/spec.json").exists()
