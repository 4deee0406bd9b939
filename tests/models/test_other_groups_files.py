"""Stand-ins for other groups' checkpoints. Their networks are written out here as plain functions."""

import argparse
import copy
import re
from collections import OrderedDict

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from support import random_images, same_tensors
from torch import nn

from ra_blocks import InputError, RaNet, get_spec, load_model

IMAGES = random_images(2, 3, 32, 32)
WIDTHS = (4, 8, 16, 32)


def normalised(mean, std):
    return (IMAGES - torch.tensor(mean).view(-1, 1, 1)) / torch.tensor(std).view(-1, 1, 1)


class Tensors(dict):
    """Layers that draw their tensors when they are first called, under the names that they are given."""

    def draw(self, name, *shape, low=-0.3, high=0.3):
        generator = torch.Generator().manual_seed(len(self))
        return self.setdefault(name, torch.empty(shape).uniform_(low, high, generator=generator))

    def conv(self, name, x, width, kernel=3, stride=1, padding=None):
        weight = self.draw(f"{name}.weight", width, x.shape[1], kernel, kernel)
        return F.conv2d(x, weight, None, stride, kernel // 2 if padding is None else padding)

    def norm(self, name, x):
        self[f"{name}.num_batches_tracked"] = torch.tensor(5)
        parts = ("running_mean", "running_var", "weight", "bias")
        lows = (-0.3, 0.5, 0.5, -0.3)
        drawn = [
            self.draw(f"{name}.{p}", x.shape[1], low=low, high=1) for p, low in zip(parts, lows, strict=True)
        ]
        return F.batch_norm(x, *drawn)

    def head(self, name, x, classes=10):
        return F.linear(
            x.mean((2, 3)),
            self.draw(f"{name}.weight", classes, x.shape[1]),
            self.draw(f"{name}.bias", classes),
        )


def trades_wrn(x):
    t = Tensors()
    x = t.conv("conv1", x, 4)
    for stage, width in enumerate(WIDTHS[1:], 1):
        for index in range(2):
            name, stride = f"block{stage}.layer.{index}", 1 + (stage > 1 and not index)
            active = F.relu(t.norm(f"{name}.bn1", x))
            inner = F.relu(t.norm(f"{name}.bn2", t.conv(f"{name}.conv1", active, width, 3, stride)))
            shortcut = x if index else t.conv(f"{name}.convShortcut", active, width, 1, stride)
            x = shortcut + t.conv(f"{name}.conv2", inner, width)
    logits = t.head("fc", F.relu(t.norm("bn1", x)))
    return t | {f"sub_{name}": -t[name] for name in t if name.startswith("block1.")}, logits


def preact_resnet(x, *, raw_shortcut, classes=10):
    t = Tensors()
    x = t.conv("conv1", x, 4)
    for stage, width in enumerate(WIDTHS, 1):
        for index in range(2):
            name, stride = f"layer{stage}.{index}", 1 + (stage > 1 and not index)
            active = F.relu(t.norm(f"{name}.bn1", x))
            inner = F.relu(t.norm(f"{name}.bn2", t.conv(f"{name}.conv1", active, width, 3, stride)))
            if stride == 2:
                x = t.conv(f"{name}.shortcut.0", x if raw_shortcut else active, width, 1, 2)
            x = x + t.conv(f"{name}.conv2", inner, width)
    logits = t.head("linear", F.relu(t.norm("bn", x)), classes)
    return dict(t), logits


def swish_wrn(x):
    t = Tensors()
    x = t.conv("init_conv", x, 4)
    for stage, width in enumerate(WIDTHS[1:]):
        name, stride = f"layer.{stage}.block.0", 1 + (stage > 0)
        active = F.silu(t.norm(f"{name}.batchnorm_0", x))
        padded = F.pad(active, (2 - stride, 1, 2 - stride, 1))
        inner = F.silu(t.norm(f"{name}.batchnorm_1", t.conv(f"{name}.conv_0", padded, width, 3, stride, 0)))
        x = t.conv(f"{name}.shortcut", active, width, 1, stride) + t.conv(f"{name}.conv_1", inner, width)
    logits = t.head("logits", F.silu(t.norm("batchnorm", x)))
    return dict(t), logits


def under(prefix, weights):
    return OrderedDict((prefix + name, tensor) for name, tensor in weights.items())


def assert_loads(content, logits, name="w.pt", **options):
    torch.save(content, name)
    torch.testing.assert_close(load_model(name, **options)(IMAGES), logits, atol=1e-4, rtol=1e-4)


def test_trades_with_its_unused_stage():
    assert_loads(*trades_wrn(IMAGES))


def test_wongs_shortcut_takes_the_raw_input_and_the_old_preset_keeps_its_own():
    spec = get_spec("preact_resnet18_wong")
    saved = preact_resnet(normalised(spec.mean, spec.std), raw_shortcut=True)
    with pytest.raises(InputError, match="which mean, std, block") as refusal:
        assert_loads(*saved)
    assert_loads(*saved, **eval(f"dict({re.search(r'layout have (.*?)[.] Pass', str(refusal.value))[1]})"))
    assert spec.block != get_spec("preact_resnet18").block == "basic"


def test_sets_of_weights_that_nothing_tells_apart_must_be_named():
    weights, logits = trades_wrn(IMAGES)
    content = {"student": weights, "teacher": weights | {"fc.bias": weights["fc.bias"] + 1}}
    with pytest.raises(InputError, match=r"w\.pt:student or w\.pt:teacher"):
        assert_loads(content, logits)
    torch.testing.assert_close(load_model("w.pt:teacher")(IMAGES), logits + 1, atol=1e-4, rtol=1e-4)
    assert_loads({"loss": {"weight": torch.ones(10)}, "model": weights, "copy": weights}, logits)


def test_robustbench_files_are_told_apart_by_their_names():
    images = normalised((0.507075, 0.486549, 0.440918), (0.267334, 0.256438, 0.27615))
    assert_loads(*preact_resnet(images, raw_shortcut=False, classes=100), "Rice2020Overfitting.pt")
    assert_loads(*trades_wrn(2 * IMAGES - 1), "Hendrycks2019Using.pt")
    torch.save(trades_wrn(IMAGES)[0], "Pang2020Boosting.pt")
    with pytest.raises(InputError, match="normalises its features"):
        load_model("Pang2020Boosting.pt")


def test_a_stored_mean_and_std_are_applied():
    weights, logits = trades_wrn(normalised([0.1, 0.2, 0.3], [0.5, 0.6, 0.7]))
    stored = {"mu": torch.tensor([0.1, 0.2, 0.3]), "sigma": torch.tensor([0.5, 0.6, 0.7])}
    assert_loads(under("module.", weights | {k: v.view(1, 3, 1, 1) for k, v in stored.items()}), logits)


def test_dm_improves_at_keeps_its_average_under_the_usual_name():
    weights, logits = swish_wrn(normalised((0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)))
    live = weights | {"logits.bias": weights["logits.bias"] + 1}
    content = {"model_state_dict": under("module.0.", weights), "epoch": 400}
    content["unaveraged_model_state_dict"] = under("module.0.", live)
    assert_loads(content, logits)
    assert_loads(content, logits + 1, weights="live")


def small_resnet(classes=5):
    torch.manual_seed(0)
    return torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1], classes).eval()


def test_the_ra_authors_baselines_with_a_numpy_score():
    model = small_resnet(1000)
    content = {"state_dict": under("module.", model.state_dict()), "best_prec1": np.float64(56.05)}
    assert_loads(content, model(normalised((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))))


@pytest.mark.parametrize("is_given", [False, True])
def test_madrylab_keeps_two_copies_and_its_normaliser(is_given):
    model, statistics = small_resnet(), {"new_mean": [0.4, 0.5, 0.6], "new_std": [0.2, 0.3, 0.4]}
    stored = {name: torch.tensor(values).view(3, 1, 1) for name, values in statistics.items()}
    weights = under("normalizer.", stored) | under("model.", model.state_dict())
    weights |= under("attacker.normalize.", stored) | under("attacker.model.", model.state_dict())
    content, logits = (
        {"model": under("module.", weights), "epoch": 90},
        model(normalised(*statistics.values())),
    )
    assert_loads(content, logits, into=copy.deepcopy(model) if is_given else None)


def test_timms_training_script_names_its_network(caplog):
    live, averaged = (timm.create_model("test_efficientnet", num_classes=4).eval() for _ in range(2))
    arguments = {
        "model": "test_efficientnet",
        "num_classes": 4,
        "crop_pct": None,
        "mean": [0.5],
        "std": [0.5],
    }
    content = {"state_dict": live.state_dict(), "state_dict_ema": averaged.state_dict(), "version": 2}
    content["args"] = argparse.Namespace(**arguments)
    nn.init.ones_(averaged.classifier.bias)
    assert_loads(content, averaged(2 * IMAGES - 1))
    assert not caplog.text
    assert_loads(content, live(2 * IMAGES - 1), weights="state_dict")
    with pytest.raises(InputError, match="state_dict_ema"):
        load_model("w.pt", weights="ema")


class WithExtraState(nn.Linear):
    note = None

    def get_extra_state(self):
        return {"note": self.note}

    def set_extra_state(self, state):
        self.note = state["note"]


@pytest.mark.parametrize(
    "saved",
    [
        lambda state: state,
        lambda state: {name: value for name, value in state.items() if "num_batches" not in name},
        lambda state: {n: v.half() if "weight" in n else v for n, v in state.items()},
    ],
    ids=["as it is", "before BatchNorm counted", "in half precision"],
)
def test_what_pytorch_loads_strictly_is_accepted(saved):
    def build():
        return nn.Sequential(nn.BatchNorm2d(3), nn.Flatten(), nn.LazyLinear(4), WithExtraState(4, 2))

    (model := build())(IMAGES)
    model[3].note = "kept"
    torch.save(state := saved(model.state_dict()), "w.pt")
    (theirs := build()).load_state_dict(state)
    ours = load_model("w.pt", into=build())
    assert torch.equal(ours(IMAGES), theirs.eval()(IMAGES)) and ours[3].note == "kept"


@pytest.mark.parametrize(("kernel", "stride", "side"), [(4, 4, 8), (4, 2, 16), (4, 1, 31), (2, 2, 16)])
def test_a_padded_patch_stem_has_the_authors_size_and_the_same_tensors(kernel, stride, side):
    spec = get_spec("ra_resnet_tiny").replace(stem="patchify", stem_kernel=kernel, stem_stride=stride)
    plain, padded = RaNet(spec), RaNet(spec.replace(stem_args={"padded": True}))
    assert plain.stem(IMAGES).shape[-1] == (32 - kernel) // stride + 1
    assert padded.stem(IMAGES).shape[-1] == side
    padded.load_state_dict(plain.state_dict())
    assert same_tensors(padded.state_dict(), plain.state_dict())
