"""The weights that come with the package. test_manual.py holds the README's example to its card."""

import socket

import pytest
import timm
import torch
from support import QUICK, same_tensors

from ra_blocks import export_model, get_spec, load_model
from ra_blocks.core.errors import InputError
from ra_blocks.evaluation.provenance import weights_hash
from ra_blocks.models.presets import SHIPPED, SHIPPED_FOLDER


def card(tag):
    return (SHIPPED_FOLDER / tag / "README.md").read_text()


def test_they_take_under_three_megabytes_and_timm_lists_them():
    assert sum(path.stat().st_size for path in SHIPPED_FOLDER.glob("*/*")) < 3_000_000
    assert sorted(path.name for path in SHIPPED_FOLDER.iterdir()) == sorted(SHIPPED)
    assert set(SHIPPED) <= set(timm.list_pretrained("ra_*"))


@pytest.mark.parametrize("tag", SHIPPED)
def test_a_tag_loads_without_a_network_as_the_one_on_its_card(tag, monkeypatch):
    monkeypatch.setattr(socket, "socket", None)
    model, exported = timm.create_model(tag, pretrained=True), load_model(tag)
    assert model.spec == exported.spec and same_tensors(model.state_dict(), exported.state_dict())
    assert model.pretrained_cfg["input_size"] == (model.spec.in_chans, *model.spec.input_size)
    assert {parameter.dtype for parameter in exported.parameters()} == {torch.float32}
    assert weights_hash(model) in card(tag) and "AutoAttack" in card(tag) and "\nra train " in card(tag)


def test_a_tag_is_the_default_only_of_the_preset_that_it_was_trained_in():
    assert timm.create_model("ra_wrn_mini", pretrained=True).pretrained_cfg["tag"] == "cifar10"
    assert timm.create_model("ra_wrn_tiny").spec == get_spec("ra_wrn_tiny")
    with pytest.raises(RuntimeError, match="No pretrained weights"):
        timm.create_model("ra_wrn_tiny", pretrained=True)
    with pytest.raises(InputError, match="do not fit"):
        timm.create_model("ra_wrn_mini.cifar10", pretrained=True, widths=[8, 16])


def test_timms_habits_work_on_them(tmp_path):
    whole, images = timm.create_model("ra_wrn_mini.cifar10", pretrained=True).eval(), torch.rand(2, 3, 32, 32)
    other = timm.create_model("ra_wrn_mini.cifar10", pretrained=True, num_classes=3).eval()
    backbone = timm.create_model("ra_wrn_mini.cifar10", pretrained=True, features_only=True).eval()
    assert other(images).shape == (2, 3) and torch.equal(
        other.forward_features(images), whole.forward_features(images)
    )
    assert torch.equal(whole.norm(backbone(images)[-1]), whole.forward_features(images))
    export_model(whole, "again")
    assert str(SHIPPED_FOLDER) not in (tmp_path / "again/config.json").read_text()


def test_the_commands_take_a_tag(ra):
    assert (
        "100.00%" in ra("eval", "checkpoint=ra_wrn_tiny.digits", "data=digits", "eps=0.01", "samples=5").out
    )
    ra(
        "train",
        *QUICK[2:],
        "init_from=ra_wrn_tiny.digits",
        "optimizer.lr=0",
        "method=natural",
        "output_dir=run",
    )
    assert torch.equal(load_model("run").head.fc.weight, load_model("ra_wrn_tiny.digits").head.fc.weight)
