import warnings

import pytest
import timm
import torch
from support import TINY
from timm.models import group_parameters

import ra_blocks
from ra_blocks import InputError, RaNet, get_spec
from ra_blocks.models.presets import PRESETS, timm_name

REGISTERED = [*map(timm_name, PRESETS), "ra_net"]
SMALL = ["ra_wrn_tiny", "ra_resnet_tiny"]


def stages_of(name):
    return len(get_spec("ra_wrn_tiny" if name == "ra_net" else name).depths)


def narrowed(name, **options):
    """The registered model with its stages cut down, so that all of them can run for real."""
    stages = stages_of(name)
    return timm.create_model(name, depths=[2] * stages, widths=[8] * stages, stem_width=8, **options).eval()


def kind_of(spec):
    """What is left of a spec once it is narrowed, but for values that build no other layer."""
    sizes = {"depths": [2] * len(spec.depths), "widths": [8] * len(spec.depths), "stem_width": 8}
    return spec.replace(**sizes, mean=[0], std=[1], bn_momentum=0.1, num_classes=5, input_size=32)


ONE_OF_EACH_KIND = [*{kind_of(spec): timm_name(name) for name, spec in PRESETS.items()}.values(), "ra_net"]


def test_the_registry_holds_ours_and_leaves_timms():
    assert set(timm.list_models(module="timm_registry")) >= set(REGISTERED)
    assert type(timm.create_model("resnet50", device="meta")).__name__ == "ResNet"


@pytest.mark.parametrize("name", REGISTERED)
def test_contract_at_full_width(name):
    depths, cfg = [2] + [1] * (stages_of(name) - 1), timm.get_pretrained_cfg(name).to_dict()
    model = timm.create_model(name, depths=depths, device="meta", dtype=torch.float16).eval()
    assert {
        (t.device.type, t.dtype) for t in (*model.parameters(), *model.buffers()) if t.is_floating_point()
    } == {("meta", torch.float16)}
    assert set(cfg["mean"]) == {0} and set(cfg["std"]) == {1}
    assert {f"{cfg['first_conv']}.weight", f"{cfg['classifier']}.weight"} <= model.state_dict().keys()
    final, taps = model.forward_intermediates(
        torch.empty(1, *cfg["input_size"], device="meta", dtype=torch.float16)
    )
    assert final.shape == (1, model.num_features, *cfg["pool_size"])
    assert [tap.shape[1:3] for tap in taps] == [
        (info["num_chs"], cfg["input_size"][1] // info["reduction"]) for info in model.feature_info
    ]
    assert model.forward_head(final).shape == (1, cfg["num_classes"])
    groups = group_parameters(model, model.group_matcher())
    assert len(groups) == 2 + sum(model.spec.depths)  # The stem, each block, and the head.


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_contract_on_real_tensors(name):
    model, x = narrowed(name, num_classes=5, in_chans=2), torch.rand(2, 2, 32, 32)
    logits, (final, taps) = model(x), model.forward_intermediates(x)
    assert logits.shape == (2, 5) and torch.equal(final, model.forward_features(x))
    logits.sum().backward()
    # RobustResNet's published sizes count a BatchNorm that only a projecting block uses. It is frozen.
    unused = [f"stages.{stage}.1.norm1.{kind}" for stage in range(3) for kind in ("weight", "bias")]
    idle = {key: p.requires_grad for key, p in model.named_parameters() if p.grad is None}
    assert idle == (dict.fromkeys(unused, False) if name.startswith("robust_resnet") else {})

    backbone = narrowed(name, in_chans=2, features_only=True)
    backbone.load_state_dict(
        {
            k.replace("stages.", "stages_"): v
            for k, v in model.state_dict().items()
            if k.startswith(("stem", "stages"))
        }
    )
    assert all(map(torch.equal, backbone(x), taps)) and len(backbone(x)) == len(taps)

    model.set_grad_checkpointing()
    assert torch.autograd.grad((again := model(x.requires_grad_())).sum(), x)[0].abs().sum() > 0
    assert torch.equal(again, logits)

    model.reset_classifier(0, "catavgmax")
    assert model(x).shape == (2, model.head_hidden_size) == (2, 2 * model.num_features)
    model.reset_classifier(0, "")
    assert model(x).shape == narrowed(name, in_chans=2, num_classes=0, global_pool="")(x).shape == final.shape
    assert model.prune_intermediate_layers([0, 1]) == [0, 1]
    assert torch.equal(model(x), taps[1])


@pytest.mark.parametrize("name", SMALL)
def test_tracing_autocast_and_layout(name):
    model = timm.create_model(name, depths=[2, 1], widths=[8, 16], activation="pssilu").eval()
    x = torch.rand(2, 3, 32, 32)
    expected = model(x)
    assert torch.equal(torch.fx.symbolic_trace(model)(x), expected)
    torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="eager")(x), expected)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".*torch\.jit\.script")  # Newer versions of PyTorch deprecate it.
        torch.testing.assert_close(torch.jit.script(model)(x), expected)
    with torch.autocast("cpu", torch.bfloat16):
        assert (model(x) - expected).norm() < 0.1 * expected.norm()
    layout = {"memory_format": torch.channels_last}
    torch.testing.assert_close(model.to(**layout)(x.contiguous(**layout)), expected)


def test_meta_initialisation():
    model = timm.create_model("ra_wrn_tiny", activation="pssilu", device="meta").to_empty(device="cpu")
    model.init_weights()
    assert model.stem.normalize.std.flatten().tolist() == pytest.approx([0.2471, 0.2435, 0.2616])
    assert model.norm[1].beta.item() == pytest.approx(1e-4) and model.norm[0].running_var.eq(1).all()
    assert model(torch.rand(2, 3, 8, 8)).isfinite().all()


def test_drop_path_rises_linearly():
    model = RaNet(TINY.replace(depths=[2, 3]), drop_path_rate=0.4)
    rates = [getattr(block.drop_path, "drop_prob", 0) for stage in model.stages for block in stage]
    assert rates == pytest.approx([0, 0.1, 0.2, 0.3, 0.4])


def test_a_users_spec_gets_a_name():
    ra_blocks.register_spec("test_users_net", TINY)
    assert timm.create_model("test_users_net", num_classes=3).spec == TINY.replace(num_classes=3)
    with pytest.raises(InputError, match="taken"):
        ra_blocks.register_spec("resnet50", TINY)


def test_only_the_published_and_shipped_files_count_as_pretrained():
    files = {n: timm.get_pretrained_cfg(n).hf_hub_filename for n in REGISTERED if timm.is_model_pretrained(n)}
    assert files == {
        "ra_resnet50": "ra_resnet50_imagenet.pt",
        "ra_resnet101": "ra_resnet101_imagenet.pt",
        "ra_wrn101_2": "ra_wrn101_2_imagenet.pt",
        "ra_wrn70_16": "ra_wrn70_16_cifar10.pt",
        "ra_edge_m": None,  # These two have their weights in the package.
        "ra_wrn_mini": None,
    }
    with pytest.raises(RuntimeError, match="No pretrained weights"):
        timm.create_model("ra_wrn_tiny", pretrained=True)


def test_a_timm_model_normalises_inside():
    wrapped, x = ra_blocks.TimmClassifier("test_resnet").eval(), torch.rand(2, 3, 32, 32)
    mean, std = (torch.tensor(wrapped.network.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    assert torch.equal(wrapped(x), wrapped.network((x - mean) / std))
    assert get_spec("base_resnet50") == get_spec("resnet50")


def test_se_can_be_left_out_through_timm():
    assert timm.create_model("ra_wrn_tiny", se_ratio=False).spec.se_ratio is None


@pytest.mark.parametrize(
    ("statistics", "message"),
    [
        ({"mean": [0.1, 0.2]}, "^mean .* needs 1 or in_chans=3 values"),
        ({"std": [0]}, "^std must be a number of at least"),
    ],
)
def test_a_timm_models_statistics_are_checked(statistics, message):
    with pytest.raises(InputError, match=message):
        ra_blocks.TimmClassifier("test_resnet", **statistics)


def test_only_a_networks_own_output_stride_is_taken():
    assert (
        timm.create_model("ra_resnet_tiny", features_only=True, output_stride=32).feature_info.reduction()[-1]
        == 32
    )
    with pytest.raises(InputError, match="output_stride is 32, not 16"):
        timm.create_model("ra_resnet_tiny", output_stride=16)
