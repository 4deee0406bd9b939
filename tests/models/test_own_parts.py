"""Blocks, stems and norm layers of the user's own, with options; and ours inside timm."""

import copy
import json
import pickle
import random
from pathlib import Path

import pytest
import timm
import torch
from support import QUICK, TINY, random_images
from torch import nn

import ra_blocks
from ra_blocks import (
    InputError,
    NetworkSpec,
    RaNet,
    Result,
    allocate,
    cost,
    export_model,
    get_spec,
    load_model,
)
from ra_blocks.layers import PostponedStem, PSiLU, PSSiLU, SqueezeExcite
from ra_blocks.models.cost import measure
from ra_blocks.search import load_space
from ra_blocks.search.spaces import space_of


def wide_block(spec, in_channels, width, stride, drop_path, kernel=3, slopes=(0.1,)):
    block = nn.Sequential(nn.Conv2d(in_channels, width, kernel, stride, kernel // 2), nn.LeakyReLU(slopes[0]))
    block.out_channels = width
    return block


def flat_stem(spec, kernel=3):
    stem = nn.Conv2d(spec.in_chans, spec.stem_width, kernel, padding=kernel // 2)
    stem.reduction = 1
    return stem


@pytest.fixture(autouse=True)
def _registered():
    ra_blocks.register_block("wide", wide_block)
    ra_blocks.register_stem("flat", flat_stem)


def test_options_travel_with_the_spec():
    spec = TINY.replace(
        block="wide", block_args={"kernel": 5, "slopes": [0.3]}, stem="flat", stem_args={"kernel": 7}
    )
    spec.save("spec.json")
    assert {spec} == {NetworkSpec.load("spec.json"), copy.deepcopy(spec), pickle.loads(pickle.dumps(spec))}
    model, images = RaNet(spec).eval(), random_images(2, 1, 8, 8)
    assert (model.stages[0][0][0].kernel_size, model.stem.body.kernel_size) == ((5, 5), (7, 7))
    assert cost(spec).params == sum(p.numel() for p in model.parameters())
    export_model(model, "export")
    for loaded in (load_model("export"), timm.create_model("local-dir:export", pretrained=True).eval()):
        assert loaded.spec == spec and torch.equal(loaded(images), model(images))
    assert timm.create_model("ra_wrn_tiny", block="wide", block_args={"kernel": 7}).stages[0][0][
        0
    ].padding == (3, 3)
    with pytest.raises(InputError, match="block_args="):
        load_model("export", into=RaNet(spec.replace(block_args={"kernel": 5})))
    assert not spec.replace(block="basic").block_args
    with pytest.raises(TypeError, match="frozen"):
        spec.block_args["kernel"] = 3


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"block": "wide", "block_args": {"kernal": 3}}, "Did you mean 'kernel'"),
        ({"block_args": {"kernel": 3}}, "It takes none"),
        ({"block": "wide", "block_args": {"kernel": nn.ReLU}}, "saved as JSON"),
        ({"stem": "flat", "stem_args": 3}, "keys with values"),
    ],
)
def test_bad_options_are_refused(fields, message):
    with pytest.raises(InputError, match=message):
        TINY.replace(**fields)


def test_registering_again_replaces_a_part_and_its_cost():
    spec = TINY.replace(block="wide")
    before = cost(spec).params
    ra_blocks.register_block("wide", lambda *given: wide_block(*given, kernel=5))
    assert before < cost(spec).params == sum(p.numel() for p in RaNet(spec).parameters())
    for width in (8, 12):
        ra_blocks.register_spec("rerun", TINY.replace(stem_width=width))
        assert timm.create_model("rerun").spec.stem_width == get_spec("rerun").stem_width == width
    with pytest.raises(InputError, match="one of ours"):
        ra_blocks.register_block("basic", wide_block)


def test_a_stem_of_stride_one_keeps_the_resolution_unless_the_first_release_saved_it():
    spec = TINY.replace(stem="flat")
    assert RaNet(spec).feature_info[1]["reduction"] == 1
    old, images = RaNet(spec.replace(first_stride=2)).eval(), random_images(2, 1, 8, 8)
    export_model(old, "export")
    config = json.loads(Path("export/config.json").read_text())
    for saved in (config["ra_blocks"]["model"]["spec"], config["model_args"]["spec"]):
        del saved["first_stride"]
    Path("export/config.json").write_text(json.dumps(config))
    Path("old.json").write_text(json.dumps({"format_version": 1, **saved}))
    assert NetworkSpec.load("old.json") == old.spec
    for loaded in (load_model("export"), timm.create_model("local-dir:export", pretrained=True).eval()):
        assert torch.equal(loaded(images), old(images))
    with pytest.raises(InputError, match="first_stride=2"):
        load_model("export", into=RaNet(spec))


def test_a_sweep_over_an_option_holds_its_budget(unsaved_figures, ra):
    sweep = ["model.block=wide", "model.block_args.kernel=3,5", "model.params=60K", "output_dir=sweep"]
    ra("train", "-m", *QUICK, "method=natural", *sweep)
    models = [Result.load(path).context["model"] for path in sorted(Path("sweep").glob("*/result.json"))]
    assert [model["spec"]["block_args"] for model in models] == [{"kernel": 3}, {"kernel": 5}]
    assert [model["params"] for model in models] == pytest.approx([60e3, 60e3], rel=0.03)
    assert "model.block_args.kernel" in ra("report", "sweep").out
    ra("train", "model.block=wide", "model.block_args.kernal=3", fails="Did you mean 'kernel'")
    ra("train", "model=timm", "model.name=resnet18", "+model.params=1M", fails="has none")


def test_the_allocator_and_a_search_space_take_options():
    spec = allocate(macs="80M", block="wide", block_args={"kernel": 5})
    assert measure(RaNet(spec), random_images(1, 3, 32, 32)).macs == pytest.approx(80e6, rel=0.03)
    Path("space.yaml").write_text("choices: {block_args.kernel: [3, 5], depth1: [1, 2]}")
    space = load_space("space.yaml", base=TINY.replace(block="wide", block_args={"slopes": [0.2]}))
    assert space.spec([5, 1]).block_args == {"kernel": 5, "slopes": (0.2,)}
    assert space_of([space.spec(vector) for vector in space])[0].choices["block_args.kernel"] == (3, 5)


@pytest.mark.parametrize("seed", range(12))
def test_every_block_and_norm_layer_costs_what_pytorch_counts(seed):
    ra_blocks.register_norm_layer("bare", lambda channels: nn.InstanceNorm2d(channels))
    rng, block = random.Random(seed), ("basic", "post_activation", "bottleneck", "robust_res")[seed % 4]
    spec = TINY.replace(
        block=block,
        block_args={"scales": rng.randint(2, 5), "cardinality": rng.randint(1, 3)}
        if block == "robust_res"
        else {},
        depths=[2, 1],
        widths=[rng.randint(4, 40), rng.randint(4, 40)],
        norm_layer=("group", "layer", "bare")[seed % 3],
        se_ratio=rng.choice([None, 3, 64]),
        activation=rng.choice(["relu", "pssilu"]),
        input_size=rng.randint(9, 16),
    )
    model = RaNet(spec)
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules())
    assert measure(model, random_images(1, 1, *spec.input_size))[:2] == (cost(spec).params, cost(spec).macs)


def test_our_layers_serve_as_timms():
    narrow = {"layers": (1, 1, 1, 1), "channels": (8, 8, 16, 16)}
    options = [
        ("resnet10t", {"act_layer": PSiLU, "block_args": {"attn_layer": SqueezeExcite}, **narrow}),
        ("resnet26", {"act_layer": PSSiLU, "block_args": {"attn_layer": SqueezeExcite}, **narrow}),
        ("test_efficientnet", {"act_layer": PSiLU, "se_layer": SqueezeExcite}),
    ]
    for name, args in options:
        model = timm.create_model(name, dtype=torch.float64, **args)
        model(random_images(2, 3, 32, 32).double()).sum().backward()
        assert {type(layer) for layer in model.modules()} >= {args["act_layer"], SqueezeExcite}
        assert all(p.grad is not None for p in model.parameters())


def test_the_postponed_stem_is_that_of_the_ra_resnets():
    stem, built = PostponedStem(), RaNet("ra_resnet50", device="meta").stem.body
    assert repr(stem).replace("PostponedStem", "ConvStem") == repr(built)


@pytest.mark.parametrize(("name", "millions"), [("a1", "19.2"), ("a2", "39"), ("a3", "75.9"), ("a4", "147")])
def test_the_robust_resnets_have_their_published_sizes(name, millions):
    model = timm.create_model(f"robust_resnet_{name}", device="meta")
    params = sum(p.numel() for p in model.parameters())
    assert f"{params / 1e6:.3g}" == millions and params == cost(f"robust_resnet_{name}").params


def test_every_trainable_parameter_of_a_robust_resnet_gets_a_gradient():
    model = RaNet(get_spec("robust_resnet_a1").replace(depths=[2, 1], widths=[16, 16]))
    model(random_images(2, 3, 8, 8)).sum().backward()
    assert all(p.grad is not None for p in model.parameters() if p.requires_grad)
