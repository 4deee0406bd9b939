"""What is saved comes back the same, or is recorded as custom."""

import copy
import json
import types
from pathlib import Path

import pytest
import timm
import torch
import torchvision
from home_made import PreActResNet, with_statistics
from lightning.pytorch.callbacks import ModelCheckpoint
from support import TINY, fit, random_images, same_tensors, snapshot
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_modules import FastAT
from lightning_modules.callbacks import BestAndLast, Relax, WeightAveraging
from ra_blocks import (
    Classifier,
    InputError,
    Normalize,
    RaNet,
    TimmClassifier,
    evaluate,
    export_model,
    load_model,
    register_activation,
    retrofit,
)
from ra_blocks.models.descriptions import describe
from ra_blocks.models.edits import relaxation
from ra_blocks.models.loading import HEADER, header
from ra_blocks.models.tracing import note_image_shape

IMAGES = random_images(8, 3, 32, 32)
LOADER = DataLoader(TensorDataset(IMAGES, torch.arange(8) % 4), 4)
SPEC = TINY.replace(in_chans=3, input_size=32, num_classes=4)


def first(model, kind):
    return next(layer for layer in model.modules() if isinstance(layer, kind))


def swap_activations(model):
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.ReLU | nn.SiLU):
                setattr(parent, name, nn.ReLU6())


def patch_features(model):
    network = getattr(model, "network", model)
    network.forward_features = types.MethodType(
        lambda self, x: type(self).forward_features(self, 1 - x), network
    )


EDITS = {
    "activation": swap_activations,
    "stride": lambda model: setattr(first(model, nn.Conv2d), "stride", (3, 3)),
    "padding mode": lambda model: setattr(first(model, nn.Conv2d), "padding_mode", "reflect"),
    "eps": lambda model: setattr(first(model, nn.BatchNorm2d), "eps", 0.5),
    "statistics": lambda model: first(model, Normalize).mean.add_(0.3),
    "hook": lambda model: first(model, nn.Conv2d).register_forward_hook(lambda _, __, out: out.abs()),
    "method": patch_features,
}
HARMLESS = {
    "observer": lambda model: first(model, nn.Conv2d).register_forward_hook(lambda *_: None),
    "frozen": lambda model: model.requires_grad_(False),
    "layout": lambda model: model.to(memory_format=torch.channels_last),
    "momentum": lambda model: setattr(first(model, nn.BatchNorm2d), "momentum", 0.3),
    "synchronised": nn.SyncBatchNorm.convert_sync_batchnorm,
    "note": lambda model: setattr(model, "note", "mine"),
    "new head": lambda model: getattr(model, "network", model).reset_classifier(9),
}
NETWORKS = {
    "spec": lambda: with_statistics(RaNet(SPEC, drop_path_rate=0.2)),
    "timm": lambda: with_statistics(TimmClassifier("test_resnet", num_classes=4, input_size=(32, 32))),
}


@pytest.mark.parametrize("kind", NETWORKS)
@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_network_is_exported_as_custom(kind, edit):
    model = NETWORKS[kind]()
    assert describe(model)["kind"] == kind
    EDITS[edit](model)
    export_model(model, "export")
    with pytest.raises(InputError, match="into=model"):
        load_model("export")
    EDITS[edit](alike := NETWORKS[kind]())
    torch.testing.assert_close(load_model("export", into=alike)(IMAGES), model(IMAGES))
    assert "code is not in this folder" in Path("export/README.md").read_text()


@pytest.mark.parametrize("kind", NETWORKS)
@pytest.mark.parametrize("change", HARMLESS)
def test_a_change_that_keeps_the_function_keeps_the_description(kind, change):
    HARMLESS[change](model := NETWORKS[kind]())
    state = torch.get_rng_state()
    export_model(model, "export")
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(load_model("export")(IMAGES), model(IMAGES))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_network_of_another_precision_keeps_its_description(dtype):
    assert describe(NETWORKS["spec"]().to(dtype))["kind"] == "spec"


def test_describing_leaves_a_training_network_as_it_was():
    model = NETWORKS["spec"]().train()
    before = snapshot(model)
    assert describe(model)["kind"] == "spec" and snapshot(model) == before


def test_a_registered_part_may_be_random_and_keep_constants_outside_its_state():
    class Noisy(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("scale", torch.tensor(0.1), persistent=False)

        def forward(self, x):
            return x + self.scale * torch.randn_like(x)

    register_activation("test_noisy", Noisy)
    assert describe(RaNet(SPEC.replace(activation="test_noisy")))["kind"] == "spec"


def test_networks_that_an_earlier_release_pickled_whole_give_its_outputs():
    """The file holds a RobustResNet, and a half-relaxed retrofit with every kind of new layer."""
    stored = torch.load(Path(__file__).with_name("pickled_by_0_2.pt"), weights_only=False)
    assert relaxation(stored["networks"][1]) == 0.5
    outputs = [network(stored["images"]) for network in stored["networks"]]
    torch.testing.assert_close(outputs, stored["outputs"])


@pytest.mark.parametrize("kind", NETWORKS)
def test_a_network_of_other_layers_is_refused_and_left_as_it_was(kind):
    swap_activations(edited := NETWORKS[kind]())
    plain = NETWORKS[kind]()
    for folder, saved, other in (("edited", edited, plain), ("plain", plain, edited)):
        export_model(saved, folder)
        before = snapshot(other)
        with pytest.raises(InputError, match="ReLU6 layer"):
            load_model(folder, into=other)
        assert snapshot(other) == before
    with pytest.raises(RuntimeError, match="load_model"):
        timm.create_model("local-dir:edited", pretrained=True)


@pytest.mark.parametrize(
    "build", [*NETWORKS.values(), lambda: timm.create_model("test_resnet", num_classes=4)]
)
def test_an_export_states_the_size_that_was_trained_on(build):
    note_image_shape(model := build(), (3, 16, 24))
    export_model(model, "export")
    config = timm.data.resolve_model_data_config(timm.create_model("local-dir:export"))
    assert config["input_size"] == (3, 16, 24) and config["crop_pct"] == 1
    assert "16, 24" in Path("export/README.md").read_text()


def test_a_subclass_rebuilds_itself_where_it_is_defined():
    class Tempered(RaNet):
        def forward(self, x):
            return super().forward(x) / 3

    fit(method := FastAT(Tempered(SPEC)), LOADER, callbacks=[BestAndLast("saved")])
    loaded = load_model("saved/last.ckpt")
    assert type(loaded) is Tempered and torch.equal(loaded(IMAGES), method.model.eval()(IMAGES))
    assert type(FastAT.load_from_checkpoint("saved/last.ckpt").model) is Tempered
    export_model("saved/last.ckpt", "export")
    assert type(load_model("export")) is Tempered
    Tempered.__qualname__ = "Renamed"
    with pytest.raises(InputError, match="Import the module that defines it"):
        load_model("export")


def test_a_network_in_memory_is_exported_with_its_own_results_alone():
    model = with_statistics(torchvision.models.resnet18(num_classes=4))
    model.twin = model.fc  # Shared tensors, which safetensors refuses.
    wrapped = Classifier(model, mean=0.5, std=0.25)
    result = evaluate(wrapped, IMAGES, torch.arange(8) % 4, eps=0.01, suite="pgd", steps=1, checks="none")
    assert export_model(wrapped, "export", results=[result]) == [result]
    assert "| pgd" in Path("export/README.md").read_text()
    other = copy.deepcopy(model)
    nn.init.zeros_(other.fc.weight)
    with pytest.raises(InputError, match="not measured on the weights"):
        export_model(other, "other", results=[result])
    torch.testing.assert_close(load_model("export", into=other)(IMAGES), wrapped(IMAGES))


@pytest.mark.parametrize("kind", [*NETWORKS, "timm_network"])
def test_a_loaders_statistics_travel_with_an_export_from_memory(kind):
    model = NETWORKS[kind]() if kind in NETWORKS else with_statistics(timm.create_model("test_resnet"))
    export_model(FastAT(model, mean=0.5, std=0.25), "export")
    expected = model(IMAGES if kind == "timm" else (IMAGES - 0.5) / 0.25)  # It alone normalises inside.
    torch.testing.assert_close(load_model("export")(IMAGES), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", NETWORKS)
def test_a_network_that_was_trained_behind_a_second_normalisation_keeps_it(kind):
    model = NETWORKS[kind]()
    stated = header(model, weights=model.state_dict(), loader={"mean": [0.5], "std": [0.25]})
    torch.save({HEADER: stated}, "w.ckpt")
    export_model("w.ckpt", "export")
    for loaded in (load_model("w.ckpt"), load_model("w.ckpt", into=NETWORKS[kind]()), load_model("export")):
        torch.testing.assert_close(loaded(IMAGES), model((IMAGES - 0.5) / 0.25), atol=1e-4, rtol=1e-4)


def test_a_network_straight_from_timm_comes_back_from_its_checkpoint():
    method = FastAT(timm.create_model("test_resnet", num_classes=4, act_layer="gelu"))
    fit(method, LOADER, callbacks=[BestAndLast("saved")])
    assert torch.equal(load_model("saved/last.ckpt")(IMAGES), method.model.eval()(IMAGES))
    assert same_tensors(FastAT.load_from_checkpoint("saved/last.ckpt").state_dict(), method.state_dict())
    export_model("saved/last.ckpt", "export")
    export_model(method.model, "from_memory")
    configs = [
        json.loads(Path(f, "config.json").read_text())["pretrained_cfg"] for f in ("export", "from_memory")
    ]
    assert configs[0]["std"] == [1, 1, 1] and all(config["input_size"] == [3, 32, 32] for config in configs)


@pytest.mark.parametrize("build", [PreActResNet, *NETWORKS.values()])
def test_a_method_relaxes_a_retrofit_by_itself(build):
    method = FastAT(retrofit(build(), verbose=False))
    assert relaxation(method) == 0
    fit(method, LOADER, max_epochs=2, callbacks=[WeightAveraging(0.5)])
    assert relaxation(method.model) == relaxation(method.scored_model) == 1
    fit(method, LOADER, max_steps=1, callbacks=[Relax(1)])
    assert relaxation(method.model) == 1


def test_a_run_stopped_while_it_relaxes_resumes_exactly():
    def start():
        torch.manual_seed(0)
        return FastAT(retrofit(NETWORKS["timm"](), verbose=False), seed=0)

    each_epoch = ModelCheckpoint("saved", "{epoch}", save_top_k=-1)
    fit(whole := start(), LOADER, max_epochs=4, callbacks=[Relax(0.5), each_epoch])
    assert relaxation(load_model("saved/epoch=0.ckpt")) == 0.5
    fit(resumed := start(), LOADER, max_epochs=4, callbacks=[Relax(0.5)], ckpt_path="saved/epoch=0.ckpt")
    assert same_tensors(resumed.state_dict(), whole.state_dict())
    assert torch.equal(load_model("saved/epoch=3.ckpt")(IMAGES), whole.model.eval()(IMAGES))
