"""Bad input is an `InputError` with a remedy. An error in the user's own code keeps its traceback."""

import traceback

import huggingface_hub
import pytest
import timm
import torch
from safetensors import SafetensorError
from support import TINY
from torch import nn

import ra_blocks
from ra_blocks import InputError, RaNet, TimmClassifier, export_model, load_model
from ra_blocks.layers import BasicBlock, Bottleneck, ConvStem, Normalize, SqueezeExcite
from ra_blocks.layers.activations import ACTIVATIONS
from ra_blocks.models.loading import HEADER, header
from ra_blocks.models.parts import BLOCKS, STEMS
from ra_blocks.models.spec import BlockKind
from ra_blocks.records import export


def save(model, **changes):
    content = header(model, weights=model.state_dict())
    content["model"] |= changes
    torch.save({HEADER: content}, "w.pt")
    return "w.pt"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: BasicBlock(8.0, 8), "in_channels must be a whole number"),
        (lambda: Bottleneck(8, 8, stride=0), "stride must be a whole number of at least 1"),
        (lambda: BasicBlock(8, 8, stride=(2, 1)), "stride must be a whole number"),
        (lambda: BasicBlock(8, 8, drop_path=2), "drop_path must be a number from 0 to 1"),
        (lambda: BasicBlock(8, 8, omit_activations=2), "omit_activations must be a list"),
        (lambda: BasicBlock(8, 8, activation=nn.Mish()), "activation must be a class .* not a Mish object"),
        (lambda: ConvStem(0), "in_channels must be a whole number"),
        (lambda: SqueezeExcite("8"), "^channels must be a whole number"),
        (lambda: Normalize(0.5, 0.2), "must be lists of numbers"),
        (lambda: Normalize([0.5] * 2, [0.2] * 3), "one value, or one per channel"),
        (lambda: Normalize([0.5], [0]), "divide by zero"),
        (lambda: RaNet(TINY, global_pool="mean"), "Unknown global_pool 'mean'"),
        (lambda: RaNet(TINY).reset_classifier(3, "mean"), "Unknown global_pool 'mean'"),
        (lambda: RaNet(TINY, drop_rate=2), "drop_rate must be a number from 0 to 1"),
        (lambda: TINY.from_dict(None), "must be a dictionary of its fields"),
        (lambda: timm.create_model("ra_net", spec=3), "Unknown model 3"),
        (lambda: ra_blocks.register_activation("test_bad", nn.Mish()), "factory must be a class"),
        (lambda: ra_blocks.register_block("test_bad", "basic"), "build must be a class .* not a str"),
        (lambda: ra_blocks.register_stem("test_bad", ConvStem()), "build must be a class .* not a ConvStem"),
        (lambda: ra_blocks.register_spec("test_bad", TINY.to_dict()), "spec must be a NetworkSpec"),
        (lambda: ra_blocks.register_spec(TINY, "test_bad"), "A timm name has"),
        (lambda: load_model("w.pt", into=RaNet), "into= must be a built"),
        (lambda: TimmClassifier(None), "timm has no model None"),
        (lambda: TimmClassifier("test_resnet", pretrained="no"), "pretrained must be true or false"),
        (lambda: TimmClassifier("test_resnet", input_size=[3, 8, 8]), r"input_size must be .*height, width"),
        (lambda: TimmClassifier("test_resnet", depht=3), "timm cannot build .*depht.*Check the name"),
        (lambda: TimmClassifier("test_resnet", output_stride=7), "timm cannot build .*output_stride"),
        (lambda: TimmClassifier("test_resnet", act_layer="nope"), "timm cannot build .*nope"),
        (
            lambda: TimmClassifier("local-dir:nowhere"),
            "cannot fetch or read the files of 'local-dir:nowhere'",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments(make, message):
    with pytest.raises(InputError, match=message) as caught:
        make()
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("pooling", ["avg", "max", "avgmax", "catavgmax", "fast", "fastmax", "AVG"])
def test_timms_poolings_are_accepted(pooling):
    assert RaNet(TINY, global_pool=pooling)(torch.rand(2, 1, 8, 8)).shape == (2, 10)


def test_published_weights_that_cannot_be_fetched(monkeypatch):
    def offline(*_, **__):
        raise ConnectionError("No route.\nMore detail.")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    with pytest.raises(InputError, match=r"Cannot fetch ra_resnet50_imagenet\.pt .*\(No route\).*load_model"):
        timm.create_model("ra_resnet50", pretrained=True)


def test_a_saved_pooling_that_does_not_exist():
    with pytest.raises(InputError, match=r"w\.pt: Unknown global_pool"):
        load_model(save(RaNet(TINY), global_pool=[1]))


def test_an_export_to_a_full_disk_leaves_nothing(tmp_path, monkeypatch):
    def fill_disk(*_, **__):
        raise SafetensorError("No space left on device")

    monkeypatch.setattr(export, "save_file", fill_disk)
    with pytest.raises(InputError, match=r"Cannot write the weights to out .*No space left"):
        export_model(save(RaNet(TINY)), "out")
    assert [path.name for path in tmp_path.iterdir()] == ["w.pt"]


@pytest.mark.parametrize("kind", [KeyError, TypeError, ValueError, InputError])
@pytest.mark.parametrize("field", ["activation", "block", "stem"])
def test_an_error_in_a_registered_part_keeps_its_traceback(monkeypatch, field, kind):
    def users_part(*_):
        raise kind("a bug of the user's")

    registry = {"activation": ACTIVATIONS, "block": BLOCKS, "stem": STEMS}[field]
    monkeypatch.setitem(registry, "broken", BlockKind(users_part, True) if field == "block" else users_part)
    spec = TINY.replace(**{field: "broken"})
    path = save(RaNet(TINY), spec=spec.to_dict())
    for use in (lambda: RaNet(spec), lambda: ra_blocks.cost(spec), lambda: load_model(path)):
        with pytest.raises(kind, match="a bug of the user's") as caught:
            use()
        assert type(caught.value) is kind
        assert "in users_part" in "".join(traceback.format_exception(caught.value))


def test_an_error_in_a_users_network_keeps_its_traceback():
    class Mine(nn.Linear):
        def load_state_dict(self, weights):
            raise InputError("a refusal of the user's")

    torch.save(Mine(2, 2).state_dict(), "w.pt")
    with pytest.raises(InputError, match=r"^a refusal of the user's") as caught:
        load_model("w.pt", into=Mine(2, 2))
    assert caught.traceback[-1].name == "load_state_dict"
