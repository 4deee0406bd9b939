import json
import re
import runpy

import huggingface_hub
import pytest
import timm
import torch
from support import TINY, WEB_PAGE, RunsCode, same_tensors

from ra_blocks import InputError, RaNet, get_spec, load_model
from ra_blocks.models.loading import HEADER, header
from ra_blocks.models.nares import nares_spec

WRN = get_spec("ra_wrn28_10").replace(
    depths=[2, 11, 1], widths=[8, 16, 40], stem_width=12, se_ratio=8, num_classes=7
)
RESNET = get_spec("ra_resnet50").replace(depths=[1, 11, 2, 1], widths=[4, 6, 8, 10], stem_width=16)


def authors_name(name, block):
    """From our tensor names to the published ones: the other way than the reader goes."""
    if match := re.fullmatch(r"stages\.(\d+)\.(\d+)\.(\w+)\.(.*)", name):
        stage, index, part, rest = int(match[1]), match[2], match[3], match[4]
        if block == "basic":
            parts = {"norm1": "batchnorm_0", "norm2": "batchnorm_1", "conv1": "conv_0", "conv2": "conv_1"}
            return f"layer.{stage}.block.{index}.{parts.get(part, part)}.{rest}"
        parts = {
            f"{kind}{i}": f"F.{x}.{j}"
            for j, kind in enumerate(["conv", "norm"])
            for i, x in enumerate("abc", 1)
        }
        part = (parts | {"se": "F.se", "shortcut": "proj"})[part]
        return f"stages.stage{stage + 1}.stage{stage + 1}-block{index}.{part}.{rest}"
    module, _, tensor = name.rpartition(".")
    if block == "basic":
        return {"stem.body.conv": "init_conv", "norm.0": "batchnorm", "head.fc": "logits"}[
            module
        ] + f".{tensor}"
    return {"stem.body.conv": "stem.stem.stem.0", "stem.body.norm": "stem.stem.stem.1", "head.fc": "fc"}[
        module
    ] + f".{tensor}"


def as_published(model, prefix=""):
    return {prefix + authors_name(name, model.spec.block): t for name, t in model.state_dict().items()}


@pytest.mark.parametrize(
    ("spec", "prefix", "wrapped"),
    [
        (WRN, "", False),
        (WRN, "module.", True),
        (RESNET, "module.", False),
        (RESNET.replace(groups=1, first_norm=True, se_ratio=None), "", True),
    ],
)
def test_the_spec_is_inferred_from_shapes(spec, prefix, wrapped, caplog):
    model = RaNet(spec).eval()
    weights = as_published(model, prefix)
    torch.save(
        {"state_dict": weights, "epoch": 3, "best_prec1": 51.0, "optimizer": {}} if wrapped else weights,
        "w.pt",
    )
    loaded = load_model("w.pt")
    assert loaded.spec == spec and not loaded.training
    assert torch.equal(loaded(x := torch.rand(1, 3, 32, 32)), model(x))
    assert "It gets silu" in caplog.text


def test_assumptions_can_be_overridden(caplog):
    torch.save(as_published(RaNet(WRN)), "w.pt")
    assert load_model("w.pt", activation="relu", padding="symmetric").spec.activation == "relu"
    assert not caplog.text


def as_nares_saves(weights):
    unused = dict.fromkeys(["alpha_optimizer_state_dict", "scheduler_state_dict", "genotype"])
    history = {"best_acc": 37.0, "eval_history": [(70.1, 36.2)]}
    return {
        "epoch": 74,
        "model_state_dict": weights,
        "optimizer_state_dict": {"state": {}},
        "ENV": history,
    } | unused


def test_a_nares_checkpoint_gives_its_network():
    model, weights = RaNet(nares_spec([4, 8, 11, 16, 5, 12], base_width=1)).eval(), {}
    for name, tensor in model.state_dict().items():
        name = re.sub(r"stages\.(\d)\.", r"blocks.\1.layer.", name).replace(".norm", ".bn")
        for ours, theirs in {
            "stem.body.conv": "stem_conv",
            "shortcut": "shortcut.0",
            "norm.0": "norm1",
            "head.": "",
        }.items():
            name = name.replace(ours, theirs)
        weights[f"module.{name}"] = tensor
    torch.save(as_nares_saves(weights), "arch_7_best.pth")
    loaded = load_model("arch_7_best.pth")
    assert loaded.spec == model.spec and torch.equal(loaded(x := torch.rand(1, 3, 32, 32)), model(x))


@pytest.mark.parametrize("name", ["ra_resnet50", "ra_wrn28_10", "nares_4_8_5_16_5_12"])
def test_stand_ins_give_the_authors_logits(reference_data, name):
    fabricate = runpy.run_path(str(reference_data / "checkpoints/fabricate.py"))
    layout = json.loads((reference_data / f"checkpoints/{name}.json").read_text())
    weights = fabricate["state_dict"](layout)
    torch.save(as_nares_saves(weights) if name.startswith("nares") else weights, "w.pt")
    expected = torch.tensor(layout["logits"])
    assert (load_model("w.pt")(fabricate["images"](layout)) - expected).norm() < 1e-4 * expected.norm()


def test_pretrained_adapts_classes_and_channels_but_checks_the_file():
    model = RaNet(WRN)
    torch.save(as_published(model), "w.pt")
    options = {"pretrained": True, "spec": WRN, "pretrained_cfg_overlay": {"file": "w.pt"}}
    adapted = timm.create_model("ra_net", num_classes=3, in_chans=1, **options)
    torch.testing.assert_close(
        adapted.stem.body.conv.weight, model.stem.body.conv.weight.sum(1, keepdim=True)
    )
    assert torch.equal(adapted.stages[1][3].conv1.weight, model.stages[1][3].conv1.weight)
    with pytest.raises(InputError, match=r"w\.pt.*missing"):
        timm.create_model("ra_net", num_classes=3, depths=[3, 11, 1], **options)


def test_pretrained_finds_the_published_file_by_name(tmp_path, monkeypatch):
    """The stand-in lies in an offline hub cache, under the published repository and file name."""
    repository, commit = tmp_path / "hub/models--poloclub--robust-principles", "0" * 40
    for folder in (repository / "refs", repository / "snapshots" / commit):
        folder.mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    model = RaNet(RESNET)
    torch.save(
        {"state_dict": as_published(model, "module.")},
        repository / "snapshots" / commit / "ra_resnet50_imagenet.pt",
    )
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    loaded = timm.create_model("ra_resnet50", pretrained=True, cache_dir="hub", spec=RESNET)
    assert same_tensors(loaded.state_dict(), model.state_dict())


def test_bad_files_are_refused_by_name(tmp_path):
    weights = as_published(RaNet(WRN))
    torch.save(weights, "whole.pt")
    (tmp_path / "page.pt").write_bytes(WEB_PAGE)
    (tmp_path / "empty.pt").touch()
    (tmp_path / "cut.pt").write_bytes((tmp_path / "whole.pt").read_bytes()[:9000])
    torch.save({"state_dict": RunsCode(tmp_path / "ran")}, "code.pt")
    torch.save({k: v for k, v in weights.items() if k != "layer.1.block.4.conv_0.weight"}, "short.pt")
    torch.save(weights | {"extra": torch.zeros(1)}, "long.pt")
    torch.save(weights | {"logits.bias": torch.zeros(99)}, "shape.pt")
    torch.save({"conv.weight": torch.zeros(1)}, "other.pt")
    torch.save([1], "list.pt")
    causes = {
        "page": "web page",
        "empty": "cut short",
        "cut": "cut short",
        "code": "run their code",
        "short": r"missing or misshapen \(.stages\.1\.4\.conv1\.weight",
    }
    causes |= {
        "long": "unexpected: extra",
        "shape": r"wrong shape: head\.fc\.bias",
        "other": "no layout",
        "list": "not a dictionary",
    }
    for name, cause in causes.items():
        with pytest.raises(InputError, match=rf"{name}\.pt.*{cause}"):
            load_model(f"{name}.pt")
    assert not (tmp_path / "ran").exists()
    for missing in ("nowhere.pt", tmp_path):
        with pytest.raises(FileNotFoundError, match=str(missing)):
            load_model(missing)


def save_checkpoint(**changes):
    model = RaNet(TINY)
    state = {f"model.{name}": tensor for name, tensor in model.state_dict().items()}
    torch.save({HEADER: header(model) | changes, "state_dict": state}, "c.ckpt")
    return "c.ckpt"


def test_nothing_loads_partly():
    torch.save(RaNet(TINY, num_classes=3).state_dict(), "w.pt")
    model = RaNet(TINY)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with pytest.raises(InputError, match=r"w\.pt.*head\.fc"):
        load_model("w.pt", into=model)
    assert same_tensors(model.state_dict(), before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "format version 2"),
        ({"model": {"kind": "spec"}}, "its description is damaged"),
        ({"model": {"kind": "custom", "class": "Mine"}}, "into=model"),
        (
            {"model": {"kind": "timm", "name": "test_resnet", "args": {"checkpoint_path": "x"}}},
            "does not take checkpoint_path",
        ),
    ],
)
def test_a_checkpoints_header_is_checked(change, message):
    with pytest.raises(InputError, match=rf"c\.ckpt.*{message}"):
        load_model(save_checkpoint(**change))


@pytest.mark.parametrize("change", [{"activation": "relu"}, {"padding": "symmetric"}, {"mean": [0.3]}])
def test_a_network_of_the_same_shapes_that_computes_otherwise_is_not_filled(change):
    load_model(path := save_checkpoint(), into=RaNet(TINY.replace(bn_momentum=0.5, input_size=16)))
    with pytest.raises(InputError, match=f"its network has {next(iter(change))}="):
        load_model(path, into=RaNet(TINY.replace(**change)))


def test_nor_is_one_that_pools_otherwise():
    with pytest.raises(InputError, match="global_pool=avg, not max"):
        load_model(save_checkpoint(), into=RaNet(TINY, global_pool="max"))


def test_nor_is_one_that_normalises_otherwise_than_a_bare_state_dict_says():
    weights = {f"model.{name}": tensor for name, tensor in RaNet(TINY).state_dict().items()}
    torch.save(weights | {"mean": torch.tensor([0.25]), "std": torch.tensor([0.5])}, "w.pt")
    load_model("w.pt", into=RaNet(TINY.replace(mean=[0.25], std=[0.5])))
    with pytest.raises(InputError, match=r"its network has mean=\[0.25\]"):
        load_model("w.pt", into=RaNet(TINY))
