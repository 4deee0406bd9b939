"""`retrofit` on networks that we did not write."""

import copy
import csv
import io
import sys
import threading
from collections import Counter

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from home_made import BareSumBlock, PreActResNet, with_statistics
from PIL import Image
from processes import run_process
from support import random_images, same_tensors
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torchvision.models import convnext, regnet, resnet

from ra_blocks import (
    InputError,
    RaNet,
    SqueezeExcite,
    TimmClassifier,
    export_model,
    load_model,
    relax,
    retrofit,
    start_from,
)
from ra_blocks.models.edits import relaxation
from ra_blocks.models.fine_tuning import has_new_classifier

SMALL_SWIN = {"img_size": 64, "window_size": 2, "embed_dim": 24, "depths": (2, 1, 1, 1)}
SMALL_VIT = {
    "image_size": 64,
    "patch_size": 16,
    "num_layers": 2,
    "num_heads": 2,
    "hidden_dim": 32,
    "mlp_dim": 64,
}


def from_timm(name, **args):
    return lambda: timm.create_model(name, num_classes=7, **args)


def small_resnet(block, **args):
    return lambda: resnet.ResNet(block, [2, 1, 1, 1], num_classes=7, **args)


def small_regnet():
    stages = {"depths": [1, 2], "widths": [16, 32], "group_widths": [8, 8], "strides": [2, 2]}
    return regnet.RegNet(regnet.BlockParams(**stages, bottleneck_multipliers=[1, 1]))


def small_mobilenet():
    stages = [[1, 16, 1, 1], [4, 24, 2, 2], [4, 32, 2, 2]]  # The first block of each has no shortcut.
    return torchvision.models.MobileNetV2(7, inverted_residual_setting=stages)


def small_convnext():
    return convnext.ConvNeXt([convnext.CNBlockConfig(16, 32, 2), convnext.CNBlockConfig(32, None, 1)])


NARROW = {"layers": (2, 1, 1, 1), "channels": (64, 32, 32, 32)}
ALL_STEPS = {"stem", "se", "activation"}
# The residual blocks that have a 3×3 convolution and no SE, counted from each family's paper or its depths.
FAMILIES = {
    "timm resnet18": (from_timm("resnet18", **NARROW), 5, ALL_STEPS),
    "timm resnet26d": (from_timm("resnet26d", **NARROW), 5, ALL_STEPS),
    "timm resnetv2": (from_timm("resnetv2_18", **NARROW), 5, ALL_STEPS),
    "timm resnext": (from_timm("resnext50_32x4d", **NARROW), 5, ALL_STEPS),
    "timm regnetx": (from_timm("regnetx_002"), 13, {"se", "activation"}),
    "timm regnety": (from_timm("regnety_002"), 0, {"activation"}),
    "timm densenet": (from_timm("densenet121", block_config=(2, 1, 1, 1)), 0, {"activation"}),
    "timm mobilenetv2": (from_timm("mobilenetv2_050"), 10, {"se", "activation"}),
    "timm mobilenetv3": (from_timm("mobilenetv3_small_100"), 1, {"se", "activation"}),
    "timm convnext": (from_timm("convnext_atto", depths=(2, 1, 1, 1)), 0, {"stem"}),
    "timm vit": (from_timm("vit_tiny_patch16_224", img_size=64, depth=3, embed_dim=48), 0, {"stem"}),
    "timm swin": (from_timm("swin_tiny_patch4_window7_224", **SMALL_SWIN), 0, {"stem"}),
    "torchvision resnet18": (small_resnet(resnet.BasicBlock), 5, ALL_STEPS),
    "torchvision resnext": (small_resnet(resnet.Bottleneck, groups=4, width_per_group=2), 5, ALL_STEPS),
    "torchvision regnet": (small_regnet, 3, {"se", "activation"}),
    "torchvision densenet": (lambda: torchvision.models.DenseNet(8, (2, 2), 16), 0, {"activation"}),
    "torchvision mobilenet": (small_mobilenet, 2, {"se", "activation"}),
    "torchvision convnext": (small_convnext, 0, {"stem"}),
    "torchvision vit": (lambda: torchvision.models.VisionTransformer(**SMALL_VIT), 0, {"stem"}),
    "torchvision swin": (
        lambda: torchvision.models.SwinTransformer([4, 4], 16, [2, 2], [2, 2], [4, 4]),
        0,
        {"stem"},
    ),
    "home-made": (PreActResNet, 3, {"se", "activation"}),
    "home-made with pooling": (lambda: PreActResNet(pool=True), 3, ALL_STEPS),
}
KINKS = (
    "aten::relu",
    "aten::relu_",
    "aten::hardtanh",
    "aten::hardtanh_",
    "aten::hardswish",
    "aten::hardswish_",
)


def operators(model, images):
    """What PyTorch's profiler saw, which owes nothing to our own tracing."""
    with profile(activities=[ProfilerActivity.CPU]) as profiler, torch.no_grad():
        model(images)
    return Counter(event.name for event in profiler.events())


def quiet(model, **options):
    return retrofit(model, verbose=False, **options)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_trains_keeps_its_shape_and_is_reported_truly(family):
    build, gates, steps = FAMILIES[family]
    torch.manual_seed(0)
    original, images = with_statistics(build(), 64), random_images(2, 3, 64, 64)
    weights, layers, before = copy.deepcopy(original.state_dict()), repr(original), original(images)
    model = quiet(original, input_size=64)
    report = model.retrofit_report

    assert same_tensors(original.state_dict(), weights) and repr(original) == layers
    assert isinstance(model, type(original)) and not any(layer.training for layer in model.modules())
    assert set(report.changed) == steps and {*report.changed, *report.left} == {"stem", "se", "activation"}
    assert sum(isinstance(layer, SqueezeExcite) for layer in model.modules()) == gates
    assert not gates or f"in {gates} residual block" in report.changed["se"][0]
    assert report.keeps_function == ("stem" not in steps) != ("changes the function" in str(report))
    torch.testing.assert_close(quiet(original, stem=False, input_size=64)(images), before)

    relaxes = "activation" in steps
    if relaxes:
        relax(model, 0.5)
    logits = model.train()(images)
    F.cross_entropy(logits, torch.tensor([0, 1])).backward()
    assert logits.shape == before.shape
    assert all(p.grad is not None and p.grad.isfinite().all() for p in model.parameters())

    if relaxes:
        relax(model)
    was, now = operators(original, images), operators(model.eval(), images)
    assert not any(now[name] for name in KINKS) and not now["aten::lerp"]
    assert now["aten::silu"] >= max(was[name] for name in KINKS)
    if "stem" in steps:
        assert not now["aten::max_pool2d"]


@pytest.mark.parametrize(
    "family", ["resnet18", "resnetv2", "regnetx", "densenet", "mobilenetv3", "convnext", "vit", "swin"]
)
def test_timms_keep_their_feature_maps_through_an_export(family):
    original, images = FAMILIES[f"timm {family}"][0]().eval(), random_images(2, 3, 64, 64)
    name, args = original.pretrained_cfg["architecture"], timm.models.get_model_args(original)
    args.pop("global_pool", None)
    backbone = timm.create_model(name, features_only=True, **args).eval()
    shapes = [maps.shape for maps in backbone(images)]
    assert [maps.shape for maps in quiet(backbone, input_size=64)(images)] == shapes

    export_model(model := quiet(original, input_size=64), "export")
    torch.testing.assert_close(load_model("export")(images), model(images))
    features = timm.create_model("local-dir:export", pretrained=True, features_only=True).eval()
    assert [maps.shape for maps in features(images)] == shapes
    assert features.feature_info.reduction() == backbone.feature_info.reduction()


def test_feature_info_follows_a_stem_that_no_longer_pools():
    model = quiet(timm.create_model("ra_resnet_tiny", stem="resnet", features_only=True), input_size=64)
    assert [
        64 // maps.shape[-1] for maps in model(random_images(1, 3, 64, 64))
    ] == model.feature_info.reduction()


def test_exports_load_in_a_new_process_with_the_same_logits(tmp_path):
    images, logits = random_images(2, 3, 64, 64), {}
    for family in ("resnet18", "mobilenetv3", "vit"):
        model = quiet(with_statistics(FAMILIES[f"timm {family}"][0](), 64), input_size=64)
        if family != "vit":
            relax(model, 1 if family == "resnet18" else 0.4)
        export_model(model, family)
        logits[family] = model(images).detach()
    export_model(ours := RaNet("ra_wrn_tiny").eval(), "ours")
    logits["ours"] = ours(images).detach()
    torch.save((images, logits), "expected.pt")
    script = """
import ra_blocks, timm, torch
images, logits = torch.load("expected.pt")
for name, expected in logits.items():
    for model in (ra_blocks.load_model(name), timm.create_model(f"local-dir:{name}", pretrained=True).eval()):
        torch.testing.assert_close(model(images), expected)
print(ra_blocks.load_model("resnet18").act1)
"""
    assert run_process(sys.executable, "-c", script, cwd=tmp_path).stdout.strip() == "SiLU()"


def test_a_relaxed_network_is_the_one_written_with_silu():
    torch.manual_seed(0)
    original, images = with_statistics(timm.create_model("resnet10t")), random_images(2, 3, 32, 32)
    written = timm.create_model("resnet10t", act_layer="silu").eval()
    written.load_state_dict(original.state_dict())
    model = quiet(original, stem=False, se_ratio=None)
    relax(model, 0.5)
    halfway, state = model(images), copy.deepcopy(model.state_dict())
    relax(model)
    assert repr(model).replace("SiLU()", "SiLU(inplace=True)") == repr(written)
    torch.testing.assert_close(model(images), written(images))

    fresh = quiet(original, stem=False, se_ratio=None)
    fresh.load_state_dict(model.state_dict())
    assert type(fresh.act1) is nn.SiLU
    model.load_state_dict(state)
    assert torch.equal(model(images), halfway)


def test_the_originals_state_dict_loads_into_every_old_layer():
    original = with_statistics(torchvision.models.resnet18())
    model = quiet(torchvision.models.resnet18().eval(), stem=False)
    assert not model.load_state_dict(original.state_dict(), strict=False).unexpected_keys
    torch.testing.assert_close(model(images := random_images(2, 3, 32, 32)), original(images))


def test_rerouted_calls_survive_copying_pickling_and_direct_calls():
    model, images = quiet(with_statistics(PreActResNet())), random_images(2, 3, 32, 32)
    relax(model)
    torch.save(model, file := io.BytesIO())
    for other in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert torch.equal(other(images), model(images))
    assert model.features(images).min() < 0  # A ReLU gives nothing below zero.
    assert torch.equal(torch.compile(model, backend="eager")(images), model(images))
    assert PreActResNet().features(images).min() == 0


def test_a_network_that_relies_on_an_overwritten_input_keeps_its_function():
    class Overwriting(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.act, self.second = nn.Conv2d(3, 4, 3), nn.ReLU(inplace=True), nn.Conv2d(4, 5, 3)

        def forward(self, x):
            self.act(x := self.first(x))
            return self.second(x).mean((2, 3))

    original, images = Overwriting(), random_images(2, 3, 32, 32)
    model = quiet(original)
    torch.testing.assert_close(model(images), original(images))
    relax(model)
    torch.testing.assert_close(model(images), original.second(F.silu(original.first(images))).mean((2, 3)))


def test_what_cannot_be_changed_is_named_with_its_reason():
    class HardSigmoid(nn.Module):
        def forward(self, x):
            return F.relu6(x + 3) / 6

    class Odd(PreActResNet):
        def features(self, x):
            return self.bn(self.blocks(self.pool(F.max_pool2d(self.conv(x), 2))))

    odd = Odd()
    odd.pool = nn.Sequential(HardSigmoid(), nn.PReLU())
    text = str(quiet(odd).retrofit_report)
    assert (
        "Make it an nn.MaxPool2d" in text
        and "pool.0 stays: relu6(x + 3)" in text
        and "no rule for prelu" in text
    )

    report = quiet(PreActResNet(pool=True, first=BareSumBlock(16))).retrofit_report
    assert (
        "now follows blocks.0" in report.changed["stem"][0]
        and "leaky_relu" in report.changed["activation"][0]
    )


@pytest.mark.parametrize("left_out", [{"stem": False}, {"se_ratio": None}, {"activation": None}])
def test_each_principle_can_be_left_out(left_out, capsys):
    model = retrofit(PreActResNet(pool=True), **left_out)
    found = {
        "stem": type(model.pool) is not nn.MaxPool2d,
        "se_ratio": any(isinstance(layer, SqueezeExcite) for layer in model.modules()),
        "activation": hasattr(model, "rerouted"),
    }
    assert found == {name: name not in left_out for name in found}
    assert capsys.readouterr().out.count("Changed:") == 2


def test_patch_stems_keep_their_shape_at_any_size_and_patch():
    for patch, size in ((4, 35), (14, 45), (16, 64)):
        original = nn.Sequential(nn.Conv2d(1, 20, patch, patch))
        model = quiet(original, input_size=(1, size, size))
        assert model(images := random_images(1, 1, size, size + 5)).shape == original(images).shape
        assert all(c.kernel_size > c.stride for c in model.modules() if isinstance(c, nn.Conv2d))


def test_dtype_and_frozen_weights_stay_and_a_second_retrofit_finds_nothing():
    original = torchvision.models.resnet18().double()
    original.conv1.requires_grad_(False)
    model = quiet(original, input_size=32)
    assert {p.dtype for p in model.parameters()} == {torch.float64} and not model.conv1.weight.requires_grad
    assert not quiet(model, input_size=32).retrofit_report.changed


def test_what_cannot_be_retrofitted_is_refused_with_a_remedy():
    locked = PreActResNet()
    locked.lock = threading.Lock()
    faults = {
        "built torch.nn.Module": "resnet18",
        "cannot be copied": locked,
        "TorchScript": torch.jit.script(nn.Conv2d(3, 3, 1)),
        "input_size=": nn.Sequential(nn.Flatten(), nn.Linear(77, 2)),
    }
    for message, model in faults.items():
        with pytest.raises(InputError, match=message):
            retrofit(model)
    with pytest.raises(InputError, match="no activation to relax"):
        relax(PreActResNet())


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "resnet50.a1_in1k"])
def test_pretrained_networks_keep_their_predictions(name, reference_data):
    original, folder = TimmClassifier(name, pretrained=True).eval(), reference_data / "data/imagenet-sample"
    crop = timm.data.create_transform(224, crop_pct=0.95, interpolation="bicubic", mean=[0] * 3, std=[1] * 3)
    with (folder / "labels.csv").open() as file:
        images = torch.stack(
            [crop(Image.open(folder / row[0]).convert("RGB")) for row in [*csv.reader(file)][1:]]
        )
    with torch.no_grad():
        before, after = original(images), quiet(original, stem=False)(images)
    assert len(images) == 64 and torch.equal(before.argmax(1), after.argmax(1))
    assert (after - before).norm() <= 1e-5 * before.norm()


@pytest.mark.parametrize(
    ("name", "size", "halvings"),
    [
        ("resnet18", 224, 0),
        ("resnet18", 64, 0),
        ("resnet18", 32, 1),
        ("resnet18", 16, 2),
        ("test_efficientnet", 32, 1),
        ("test_convnext", 32, 1),
    ],
)
def test_the_strides_fit_small_images(name, size, halvings):
    model = retrofit(timm.create_model(name), input_size=size, verbose=False).eval()
    assert len(model.retrofit_report.changed.get("strides", ())) == halvings
    assert model.forward_features(torch.rand(1, 3, size, size)).shape[2] == size * 2**halvings // 32
    assert model.feature_info[-1]["reduction"] == 32 // 2**halvings


def test_strides_that_cannot_fit_are_reported_and_can_be_left():
    network = timm.create_model("test_resnet")
    assert (
        "no halving left" in retrofit(network, input_size=4, verbose=False).retrofit_report.left["strides"][0]
    )
    for option in ("strides", "stem"):
        report = retrofit(network, input_size=32, verbose=False, **{option: False}).retrofit_report
        assert "strides" not in report.changed


@pytest.mark.parametrize("is_new", [True, False])
def test_the_start_is_gradual_only_where_the_last_layer_is_kept(is_new):
    trained = RaNet(load_model("ra_wrn_tiny.digits").spec.replace(activation="relu"))
    start_from(trained, "ra_wrn_tiny.digits")
    if is_new:
        trained.reset_classifier(3)
    model = retrofit(trained, stem=False, verbose=False)
    assert relaxation(model) == is_new and model.retrofit_report.keeps_function != is_new
    assert model.state_dict().keys() == retrofit(trained, stem=False, gradual=True).state_dict().keys()


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_convnext", "test_vit"])
def test_a_new_last_layer_is_known_in_each_family(name):
    torch.save(timm.create_model(name).state_dict(), "weights.pt")
    start_from(model := timm.create_model(name, num_classes=5), "weights.pt")
    assert has_new_classifier(model)
    model(torch.rand(2, *model.pretrained_cfg["input_size"]))[:, 0].sum().backward()
    torch.optim.Adam(model.parameters(), 0.01).step()
    assert not has_new_classifier(model)


def test_weights_do_not_load_into_other_strides():
    def network(**options):
        return retrofit(torchvision.models.resnet18(num_classes=2), se_ratio=None, verbose=False, **options)

    small, large = network(input_size=32), network()
    for name, model in {"small": small, "large": large}.items():
        export_model(model, name)
    load_model("small", into=small)
    with pytest.raises(InputError, match="Pass input_size"):
        load_model("small", into=large)
    with pytest.raises(InputError, match="Pass strides=False"):
        load_model("large", into=small)
