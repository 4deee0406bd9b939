"""The tensor layouts of torchvision and the two papers' authors, and the specs that their shapes imply."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ra_blocks.errors import InputError
from ra_blocks.layers.squeeze_excite import hidden_width
from ra_blocks.models.nares import nares_spec
from ra_blocks.models.presets import PRESETS
from ra_blocks.models.spec import NetworkSpec

Weights = dict[str, Tensor]

HUB_REPOSITORY = "poloclub/Ra-Principles"
HUB_FILES = {
    "ra_resnet50": "ra_resnet50_imagenet.pt",
    "ra_resnet101": "ra_resnet101_imagenet.pt",
    "ra_wrn101_2": "ra_wrn101_2_imagenet.pt",
    "ra_wrn70_16": "ra_wrn70_16_cifar10.pt",
}


class _Layout(NamedTuple):
    marker: str
    template: NetworkSpec
    renames: dict[str, str | Callable[[re.Match[str]], str]]
    assumed: tuple[str, ...]


_TORCHVISION_NAMES: dict[str, str | Callable[[re.Match[str]], str]] = {
    r"^conv1\.": "stem.body.conv.",
    r"^bn1\.": "stem.body.norm.",
    r"^layer(\d+)\.": lambda m: f"stages.{int(m[1]) - 1}.",
    r"\.bn([123])\.": r".norm\1.",
    r"\.downsample\.": ".shortcut.",
    r"^fc\.": "head.fc.",
}
_TORCHVISION_ENDS = {"conv1.weight", "bn1.weight", "fc.weight"}
"""Many home-made ResNets share the names of torchvision's blocks, and compute something else."""

_LAYOUTS = (
    _Layout(
        "init_conv.weight",
        PRESETS["ra_wrn28_10"],
        {
            r"^init_conv\.": "stem.body.conv.",
            r"^layer\.(\d+)\.block\.": r"stages.\1.",
            r"\.batchnorm_([01])\.": lambda m: f".norm{int(m[1]) + 1}.",
            r"\.conv_([01])\.": lambda m: f".conv{int(m[1]) + 1}.",
            r"^batchnorm\.": "norm.0.",
            r"^logits\.": "head.fc.",
        },
        ("activation", "se_activation", "padding", "mean", "std"),
    ),
    _Layout(
        "stem.stem.stem.0.weight",
        PRESETS["ra_resnet50"],
        {
            r"^stem\.stem\.stem\.0\.": "stem.body.conv.",
            r"^stem\.stem\.stem\.1\.": "stem.body.norm.",
            r"^stages\.stage(\d+)\.stage\d+-block": lambda m: f"stages.{int(m[1]) - 1}.",
            r"\.F\.([abc])\.0\.": lambda m: f".conv{'abc'.index(m[1]) + 1}.",
            r"\.F\.([abc])\.1\.": lambda m: f".norm{'abc'.index(m[1]) + 1}.",
            r"\.F\.se\.": ".se.",
            r"\.proj\.": ".shortcut.",
            r"^fc\.": "head.fc.",
        },
        ("activation", "stem_activation", "se_activation", "stem", "padding", "mean", "std"),
    ),
    _Layout(
        "layer1.0.conv3.weight",
        PRESETS["resnet50"],
        _TORCHVISION_NAMES,
        ("activation", "stem_activation", "stem", "padding", "mean", "std"),
    ),
    _Layout(
        "layer1.0.conv2.weight",
        PRESETS["resnet18"],
        _TORCHVISION_NAMES,
        ("activation", "stem_activation", "stem", "padding", "mean", "std"),
    ),
    _Layout(
        "stem_conv.weight",
        nares_spec([5, 10, 5, 10, 5, 10]),
        {
            r"^stem_conv\.": "stem.body.conv.",
            r"^blocks\.(\d+)\.layer\.": r"stages.\1.",
            r"\.shortcut\.0\.": ".shortcut.",
            r"^norm1\.": "norm.0.",
            r"\.bn([12])\.": r".norm\1.",
            r"^fc\.": "head.fc.",
        },
        ("activation", "padding", "mean", "std"),
    ),
)
_STATISTICS = {"normalization.mean": "mean", "normalization.std": "std"}


def unwrap(content: Mapping[str, Any]) -> Weights:
    """The state dict inside a training script's wrapper, without prefixes that all names share."""
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(content.get(key), Mapping):
            content = content[key]
            break
    if not content or not all(isinstance(k, str) and isinstance(v, Tensor) for k, v in content.items()):
        raise InputError(f"it holds no state dict, only the entries {list(content)[:6]}")
    weights = dict(content)
    while prefix := next(
        (p for p in ("module.", "model.", "_orig_mod.") if all(k.startswith(p) for k in weights)), None
    ):
        weights = {name.removeprefix(prefix): tensor for name, tensor in weights.items()}
    return weights


def _layout_of(weights: Weights) -> _Layout | None:
    layout = next((layout for layout in _LAYOUTS if layout.marker in weights), None)
    is_lookalike = layout and layout.renames is _TORCHVISION_NAMES and not weights.keys() >= _TORCHVISION_ENDS
    return None if is_lookalike else layout


def rename(weights: Weights) -> Weights:
    """The same tensors under `RaNet`'s names. Other layouts pass through."""
    layout = _layout_of(weights)
    if layout is None:
        return weights
    renamed = {}
    for name, tensor in weights.items():
        if name not in _STATISTICS:
            for pattern, replacement in layout.renames.items():
                name = re.sub(pattern, replacement, name)
            renamed[name] = tensor
    return renamed


def stored_statistics(weights: Weights) -> dict[str, list[float]]:
    return {field: weights[key].flatten().tolist() for key, field in _STATISTICS.items() if key in weights}


def infer_spec(weights: Weights) -> tuple[NetworkSpec, dict[str, Any]]:
    """The spec of a published state dict, and the fields of it that shapes cannot reveal."""
    layout = _layout_of(weights)
    if layout is None:
        raise InputError(
            f"its tensors ({', '.join(list(weights)[:3])}, …) are in no layout that ra-blocks knows. "
            "Build the network yourself and pass it as load_model(path, into=model)"
        )
    stored, template = stored_statistics(weights), layout.template
    shapes = {name: tuple(tensor.shape) for name, tensor in rename(weights).items()}
    try:
        spec = template.replace(**_read_shapes(shapes, template), **stored)
    except (KeyError, IndexError, ZeroDivisionError) as error:
        raise InputError(f"a tensor is missing or misshapen ({error})") from None
    return spec, {field: getattr(spec, field) for field in layout.assumed if field not in stored}


def _read_shapes(shapes: dict[str, tuple[int, ...]], template: NetworkSpec) -> dict[str, Any]:
    depths: list[int] = []
    while depth := sum(bool(re.fullmatch(rf"stages\.{len(depths)}\.\d+\.conv2\.weight", k)) for k in shapes):
        depths.append(depth)
    stem_width, in_chans, kernel, _ = shapes["stem.body.conv.weight"]
    found: dict[str, Any] = {
        "depths": depths,
        "widths": [shapes[f"stages.{stage}.0.conv2.weight"][1] for stage in range(len(depths))],
        "stem_width": stem_width,
        "stem_kernel": None if kernel == (3 if template.stem == "cifar" else 7) else kernel,
        "in_chans": in_chans,
        "num_classes": shapes["head.fc.weight"][0],
    }
    if template.block == "bottleneck":
        inner, per_group = shapes["stages.0.0.conv2.weight"][:2]
        found["groups"] = inner // per_group
        found["expansion"] = shapes["stages.0.0.conv3.weight"][0] // inner
        found["first_norm"] = "stages.0.0.norm1.weight" in shapes

    # SE's hidden width follows a bottleneck's input, and a basic block's output.
    axis = int(template.block == "bottleneck")
    gates = {
        (shapes[name.replace("se.fc1", "conv1")][axis], shape[0])
        for name, shape in shapes.items()
        if name.endswith("se.fc1.weight")
    }
    ratios = [4, 2, 8, 16, 32, 64, *range(1, 257), *(basis / hidden for basis, hidden in sorted(gates))]
    fitting = (r for r in ratios if all(hidden_width(basis, r) == hidden for basis, hidden in gates))
    # Where no ratio fits, the strict load names the tensors that are off.
    return found | {"se_ratio": next(fitting, 4) if gates else None}
