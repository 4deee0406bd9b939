"""Starting from weights as people have them. timm's own loading of pretrained weights is the reference."""

import json
from pathlib import Path

import pytest
import timm
import torch
import torchvision
from support import TINY, random_images, same_tensors, snapshot
from timm.models._hub import save_for_hf
from torch import nn

from ra_blocks import InputError, RaNet, TimmClassifier, cost, export_model, load_model, start_from
from ra_blocks.models.class_names import class_namings

SWIN = {"embed_dim": 8, "depths": (1, 1), "num_heads": (1, 2)}


@pytest.mark.parametrize(
    ("name", "args", "before", "after", "said"),
    [
        ("test_resnet", {}, {"num_classes": 0}, {}, "starts fresh"),
        ("test_resnet", {}, {}, {"in_chans": 1}, "from 3 to 1 input"),
        ("test_convnext", {}, {"in_chans": 1}, {"in_chans": 4, "num_classes": 3}, "from 1 to 4 input"),
        ("test_vit", {}, {"num_classes": 0}, {"img_size": 32, "in_chans": 1}, "pos_embed resized"),
        ("swin_tiny_patch4_window7_224", SWIN, {}, {"img_size": 32}, "relative_position_bias_table"),
    ],
)
def test_weights_are_adapted_as_timm_adapts_them(name, args, before, after, said):
    source = timm.create_model(name, **args, **before)
    torch.save(source.state_dict(), "w.pt")
    stated = {"num_classes": source.num_classes, "input_size": (before.get("in_chans", 3), 224, 224)}
    after = {"num_classes": 1000, "in_chans": 3, **args, **after}
    theirs = timm.create_model(name, True, pretrained_cfg_overlay={"file": "w.pt", **stated}, **after)
    ours = TimmClassifier(name, **after)
    if source.num_classes != theirs.num_classes:
        theirs.get_classifier().load_state_dict(ours.network.get_classifier().state_dict())
    assert said in start_from(ours, "w.pt")
    assert same_tensors(ours.network.state_dict(), theirs.state_dict())


def test_a_backbone_leaves_the_classifier_out():
    source, backbone = (timm.create_model("test_resnet", num_classes=n) for n in (5, 0))
    torch.save(source.state_dict(), "w.pt")
    assert "fc.bias left out" in start_from(backbone, "w.pt").replace(" and ", ", ")
    assert torch.equal(backbone.conv1[0].weight, source.conv1[0].weight)


def test_a_folder_that_names_no_architecture_is_refused():
    Path("config.json").write_text('{"model_type": "resnet"}')
    with pytest.raises(InputError, match="no model of timm's"):
        TimmClassifier("local-dir:.")


def test_older_names_and_a_background_class():
    source = timm.create_model("swin_tiny_patch4_window7_224", num_classes=4, **SWIN)
    older = {
        name.replace("layers.1.downsample", "layers.0.downsample").replace("head.fc", "head"): tensor
        for name, tensor in source.state_dict().items()
    }
    torch.save({"model": older}, "w.pt")
    offset = {"label_offset": 1}
    model = timm.create_model("swin_tiny_patch4_window7_224", False, None, offset, num_classes=3, **SWIN)
    assert "timm's names; head.fc loses the background class" in start_from(model, "w.pt")
    assert torch.equal(model.head.fc.weight, source.head.fc.weight[1:])


def narrow_resnet(depths, classes):
    return timm.create_model("test_resnet", layers=depths, num_classes=classes)


@pytest.mark.parametrize("depths", [[1, 1, 1, 1], [1, 1, 3, 1]])
def test_another_depth_is_refused_even_without_a_classifier(depths):
    torch.save(narrow_resnet(depths, 0).state_dict(), "w.pt")
    before = snapshot(model := narrow_resnet([1, 1, 2, 1], 3))
    with pytest.raises(InputError, match="do not fit"):
        start_from(model, "w.pt")
    assert snapshot(model) == before


def test_a_network_of_ones_own_loses_the_head_of_its_pretraining():
    source, model = (torchvision.models.shufflenet_v2_x0_5(num_classes=3) for _ in range(2))
    source.fc = nn.Sequential(nn.Linear(1024, 4), nn.Linear(4, 2))
    torch.save(source.state_dict() | {"projector.weight": torch.ones(2)}, "w.pt")
    assert "left out" in start_from(model, "w.pt")
    assert same_tensors(model.stage4.state_dict(), source.stage4.state_dict())


def test_our_weights_take_other_channels_classes_and_activations():
    source = load_model("ra_wrn_tiny.digits")
    model = RaNet(source.spec.replace(in_chans=3, num_classes=4, activation="gelu"))
    assert "trained with activation=silu, not gelu" in start_from(model, "ra_wrn_tiny.digits")
    images = random_images(2, 1, 8, 8)
    torch.testing.assert_close(model.stem(images.expand(-1, 3, -1, -1)), source.stem(images))
    grey = RaNet("ra_wrn_mini", in_chans=1)
    assert start_from(grey, "ra_wrn_mini.cifar10").endswith("from 3 to 1 input channel(s).")
    assert start_from(TimmClassifier("ra_wrn_tiny", in_chans=1), "ra_wrn_tiny.digits").count("Adapted") == 0


def test_a_folder_of_timms_loads_exports_and_keeps_its_names():
    source, images = timm.create_model("test_resnet", num_classes=2).eval(), random_images(2, 3, 32, 32)
    labels = {"label_names": ["a", "b"], "label_descriptions": {"a": "ant, emmet", "b": "bee"}}
    save_for_hf(source, "theirs", labels, safe_serialization=True)
    logits = source(2 * images - 1)
    export_model("local-dir:theirs", "ours")
    for folder in ("theirs", "ours"):
        torch.testing.assert_close((model := load_model(folder))(images), logits)
        assert class_namings(model) == [["a", "b"], ["ant, emmet", "bee"], ["ant", "bee"]]
    into = timm.create_model("test_resnet", num_classes=2)
    torch.testing.assert_close(load_model("theirs", into=into)(images), logits)
    with pytest.raises(InputError, match="ReLU layer"):
        load_model("theirs", into=timm.create_model("test_resnet", num_classes=2, act_layer="gelu"))
    configs = [json.loads(Path(f, "config.json").read_text())["pretrained_cfg"] for f in ("theirs", "ours")]
    assert all(configs[0][key] == configs[1][key] for key in ("crop_pct", "input_size", "mean"))


def test_a_tag_names_weights_and_their_network():
    name, images = "ra_wrn_tiny.digits", random_images(2, 1, 8, 8)
    assert torch.equal(TimmClassifier(name).eval()(images), load_model(name)(images))
    with pytest.raises(InputError, match=name):
        load_model("ra_wrn_tiny.digit")
    assert cost(name) == cost(load_model(name).spec)


def test_imagenet_classes_have_their_ids_and_words():
    assert [names[0] for names in class_namings(RaNet(TINY, num_classes=1000))] == [
        "n01440764",
        "tench, Tinca tinca",
        "tench",
    ]
    assert class_namings(RaNet(TINY)) == []
    assert class_namings(RaNet(TINY, num_classes=2), ["n01443537", "n01440764"])[-1] == ["goldfish", "tench"]
