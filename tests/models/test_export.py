import itertools

import pytest
import timm
import torch
from support import TINY

import ra_blocks
from ra_blocks import InputError, RaNet, allocate, export_model, get_spec, load_model
from ra_blocks.layers.activations import ACTIVATIONS
from ra_blocks.models.loading import HEADER, header

RESNET = get_spec("ra_resnet_tiny").replace(depths=[1, 1], widths=[4, 8], stem_width=8, input_size=32)
ABLATIONS = (
    [
        *({"stem": "patchify", "stem_stride": stride} for stride in (4, 3, 2, 1)),
        {"stem": "patchify", "stem_kernel": 2},
        *({"stem": stem} for stem in ("resnet", "cifar")),
    ],
    [{"stem_width": width} for width in (32, 64, 96)],
    [*({"se_ratio": ratio} for ratio in (None, 2, 8, 16, 32, 64)), {"se_residual": True}],
    [{"activation": name} for name in ("relu", "gelu", "prelu", "psilu", "pssilu")],
    [{"omit_activations": omitted} for omitted in ([], [1], [2], [3], [1, 2], [1, 3], [2, 3])],
)
"""The changes of one list exclude each other. A network takes one from each."""
ABLATED = [
    *(
        RESNET.replace(**{field: value for change in changes for field, value in change.items()})
        for changes in itertools.zip_longest(*ABLATIONS, fillvalue={})
    ),
    RESNET.replace(block="basic", depths=[1] * 6, widths=[4] * 6),
    allocate(params=5e5, stages=2),
]


def save_checkpoint(model, path, **extra):
    torch.save({HEADER: header(model, weights=model.state_dict(), **extra)}, path)
    return path


@pytest.mark.parametrize("spec", ABLATED)
def test_every_ablation_trains_and_timm_loads_its_export(spec):
    model, x = RaNet(spec), torch.rand(4, 3, 32, 32)
    before = model.stem.body.conv.weight.clone()
    torch.nn.functional.cross_entropy(model(x), torch.arange(4)).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert all(p.grad.isfinite().all() for p in model.parameters())
    assert not torch.equal(before, model.stem.body.conv.weight)
    export_model(save_checkpoint(model, "w.ckpt"), "out")
    torch.testing.assert_close(timm.create_model("local-dir:out", pretrained=True).eval()(x), model.eval()(x))


def test_the_card_holds_the_results_of_these_weights_only(finished_run, tmp_path):
    (result,) = export_model(finished_run, "best")
    assert (
        f"| {result.clean_accuracy:.2%} | {result.robust_accuracy:.2%} |"
        in (tmp_path / "best/README.md").read_text()
    )
    assert torch.equal(load_model("best")(x := torch.rand(2, 1, 8, 8)), load_model(finished_run)(x))
    assert timm.create_model("local-dir:best", pretrained=True, num_classes=3)(x).shape == (2, 3)

    assert export_model(finished_run, "changed", activation="gelu") == []
    assert "Nothing was measured" in (tmp_path / "changed/README.md").read_text()


def test_a_timm_model_exports_with_its_statistics():
    model, x = (
        ra_blocks.TimmClassifier("test_resnet", num_classes=4, mean=[0.3], std=[0.2]).eval(),
        torch.rand(2, 3, 32, 32),
    )
    export_model(save_checkpoint(model, "w.ckpt"), "out")
    bare = timm.create_model("local-dir:out", pretrained=True).eval()
    assert list(bare.pretrained_cfg["mean"]) == pytest.approx([0.3] * 3)
    torch.testing.assert_close(bare((x - 0.3) / 0.2), model(x))
    assert torch.equal(load_model("out")(x), model(x))


def test_an_export_overwrites_nothing(tmp_path):
    export_model(save_checkpoint(RaNet(TINY), "w.ckpt"), "out")
    with pytest.raises(InputError, match="exists already"):
        export_model("w.ckpt", "out")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "w.ckpt"]


def test_the_card_and_the_error_name_a_registered_part(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(ACTIVATIONS, "star", torch.nn.Mish)
        model = RaNet(TINY.replace(activation="star"))
        torch.save({HEADER: header(model, weights=model.state_dict())}, "w.pt")
        export_model("w.pt", "e")
    assert "registers the activation star" in (tmp_path / "e/README.md").read_text()
    with pytest.raises(InputError, match="imports=MODULE"):
        load_model("e")


def test_whoever_may_read_an_export_may_read_its_weights(tmp_path):
    export_model(RaNet(TINY), tmp_path / "export")
    assert len({path.stat().st_mode for path in (tmp_path / "export").iterdir()}) == 1
