"""Other groups' files: the layouts of their tensors, and the networks that these imply."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import timm
import torch

from ra_blocks.core.errors import InputError
from ra_blocks.core.tensor_files import Attributes
from ra_blocks.layers.squeeze_excite import hidden_width
from ra_blocks.models.nares import WRN_34_10, nares_spec
from ra_blocks.models.presets import CIFAR100_STATISTICS, CIFAR_STATISTICS, NO_NORMALISATION, PRESETS
from ra_blocks.models.spec import NetworkSpec, plain
from ra_blocks.models.weights import Weights, split_statistics

HUB_REPOSITORY = "poloclub/robust-principles"
HUB_FILES = {
    "ra_resnet50": "ra_resnet50_imagenet.pt",
    "ra_resnet101": "ra_resnet101_imagenet.pt",
    "ra_wrn101_2": "ra_wrn101_2_imagenet.pt",
    "ra_wrn70_16": "ra_wrn70_16_cifar10.pt",
}

_Renames = dict[str, str | Callable[[re.Match[str]], str]]


class _Layout(NamedTuple):
    """How one family of files names its tensors.

    Attributes:
        markers: The names by which a file is recognised, separated by spaces. All of them must be there,
            since many networks share some names and compute something else.
        template: The spec whose sizes are replaced by those of the file's tensors.
        renames: Regular expressions, applied in order, that turn the file's names into `RaNet`'s.
        normalises: Whether the family's class normalises inside, and takes its activation as an option.
            Otherwise it has ReLU, and each training script normalises in its own way.
    """

    markers: str
    template: NetworkSpec
    renames: _Renames
    normalises: bool = False


_TINY_IMAGENET = {"mean": (0.4802, 0.4481, 0.3975), "std": (0.2302, 0.2265, 0.2262), "input_size": 64}
_RESNET_NAMES: _Renames = {
    r"^conv1\.": "stem.body.conv.",
    r"^bn1\.": "stem.body.norm.",
    r"^layer(\d+)\.": lambda m: f"stages.{int(m[1]) - 1}.",
    r"\.bn([123])\.": r".norm\1.",
    r"\.downsample\.": ".shortcut.",
    r"^(fc|linear)\.": "head.fc.",
}
_DEEPMIND_NAMES: _Renames = {
    r"^(init_conv|conv_2d)\.": "stem.body.conv.",
    r"^layer[._](\d+)\.(block\.)?": r"stages.\1.",
    r"\.batchnorm_([01])\.": lambda m: f".norm{int(m[1]) + 1}.",
    r"\.conv_([01])\.": lambda m: f".conv{int(m[1]) + 1}.",
    r"\.conv_2d_([12])\.": r".conv\1.",
    r"^batchnorm\.": "norm.0.",
    r"^logits\.": "head.fc.",
}
_CIFAR_RESNET = {"stem": "cifar", "input_size": 32, **NO_NORMALISATION}

_LAYOUTS = (
    _Layout(
        "init_conv.weight",
        PRESETS["ra_wrn28_10"],
        _DEEPMIND_NAMES,
        normalises=True,
    ),
    _Layout(
        "conv_2d.weight layer_0.0.conv_2d_1.weight",
        PRESETS["preact_resnet18_wong"].replace(
            activation="silu", padding="right_bottom", block_args={"shortcut_kernel": 3}
        ),
        _DEEPMIND_NAMES,
        normalises=True,
    ),
    _Layout(
        "conv1.weight block1.layer.0.conv1.weight bn1.weight fc.weight",
        PRESETS["wrn34_10"].replace(**NO_NORMALISATION),
        {
            r"^conv1\.": "stem.body.conv.",
            r"^bn1\.": "norm.0.",
            r"^block(\d+)\.layer\.": lambda m: f"stages.{int(m[1]) - 1}.",
            r"\.bn([12])\.": r".norm\1.",
            r"\.convShortcut\.": ".shortcut.",
            r"^fc\.": "head.fc.",
        },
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
        normalises=True,
    ),
    *(
        _Layout(
            f"layer1.0.{last}.weight conv1.weight bn1.weight {head}.weight",
            PRESETS[preset].replace(**changes),
            _RESNET_NAMES,
        )
        for head, changes in (("fc", {}), ("linear", _CIFAR_RESNET))
        for last, preset in (("conv3", "resnet50"), ("conv2", "resnet18"))
    ),
    _Layout(
        "layer1.0.conv2.weight layer2.0.shortcut.0.weight conv1.weight linear.weight",
        PRESETS["preact_resnet18_wong"],
        _RESNET_NAMES | {r"\.shortcut\.0\.": ".shortcut.", r"^bn\.": "norm.0."},
    ),
    _Layout(
        "stem_conv.weight",
        nares_spec(WRN_34_10),
        {
            r"^stem_conv\.": "stem.body.conv.",
            r"^blocks\.(\d+)\.layer\.": r"stages.\1.",
            r"\.(shortcut\.0|convShortcut)\.": ".shortcut.",
            r"^(norm1|bn1)\.": "norm.0.",
            r"\.bn([12])\.": r".norm\1.",
            r"^fc\.": "head.fc.",
        },
    ),
)


def _layout_of(weights: Weights) -> _Layout | None:
    return next((layout for layout in _LAYOUTS if weights.keys() >= set(layout.markers.split())), None)


def rename(weights: Weights) -> Weights:
    """The network's tensors under `RaNet`'s names. Other layouts pass through."""
    own = split_statistics(weights)[0]
    if (layout := _layout_of(own)) is None:
        return weights
    renamed = {}
    for name, tensor in own.items():
        if not name.startswith("sub_block1."):  # TRADES's WRN has a spare stage that it never calls.
            for pattern, replacement in layout.renames.items():
                name = re.sub(pattern, replacement, name)
            renamed[name] = tensor
    # Before PyTorch 0.4.1, BatchNorm kept no count. Some heads have no bias.
    norms = [name.removesuffix("running_mean") for name in renamed if name.endswith(".running_mean")]
    implied = {f"{norm}num_batches_tracked": torch.tensor(0) for norm in norms}
    if "block1.layer.0.conv1.weight" in own:
        implied["head.fc.bias"] = torch.zeros(len(own["fc.weight"]))
    return implied | renamed


# RobustBench names its files after their models, and many lack the normalisation that their classes apply.
_ROBUSTBENCH_NAME = re.compile(r"[A-Z][a-z]+20\d\d[A-Z]")
_HALVES = {"mean": [0.5], "std": [0.5]}
_ACTIVATED_SHORTCUT = {"block": "basic"}
_CIFAR10 = {"mean": (0.4914, 0.482158, 0.446531), "std": (0.247032, 0.243485, 0.261588)}
_CIFAR100 = {"mean": (0.507075, 0.486549, 0.440918), "std": (0.267334, 0.256438, 0.27615)}

_ROBUSTBENCH_FIELDS: dict[tuple[str, int | None], dict[str, Any]] = {
    ("Addepalli2021Towards_PARN18", 100): _ACTIVATED_SHORTCUT | NO_NORMALISATION,
    ("Andriushchenko2020Understanding", 10): NO_NORMALISATION,
    ("Augustin2020Adversarial", 10): _CIFAR10,
    ("Chen2020Efficient", 10): CIFAR_STATISTICS,
    ("Chen2020Efficient", 100): {"mean": (0.5071, 0.4867, 0.4408), "std": (0.2675, 0.2565, 0.2761)},
    ("Engstrom2019Robustness", 10): CIFAR_STATISTICS | {"std": (0.2023, 0.1994, 0.201)},
    ("Hendrycks2019Using", None): _HALVES,
    ("Hendrycks2020AugMix", None): _HALVES,
    ("Kireev2021Effectiveness", 10): _ACTIVATED_SHORTCUT,
    ("Modas2021PRIME", None): _HALVES,
    ("Rice2020Overfitting", 10): _ACTIVATED_SHORTCUT | CIFAR_STATISTICS,
    ("Rice2020Overfitting", 100): _ACTIVATED_SHORTCUT | _CIFAR100,
    ("Rony2019Decoupling", 10): {"mean": (0.491, 0.482, 0.447), "std": (0.247, 0.243, 0.262)},
    ("Wu2020Adversarial", 100): _CIFAR100,
}
"""Spec fields, by the start of a file's name and its number of classes. `None` stands for any number."""

_BEYOND_A_SPEC = {
    "Ding2020MMA": "standardises each image by itself",
    "Pang2020Boosting": "normalises its features and its last weights",
}


def _robustbench_fields(name: str, spec: NetworkSpec) -> dict[str, Any]:
    """What RobustBench's code says about the file `name`, where its layout would suggest otherwise."""
    if name in _BEYOND_A_SPEC:
        raise InputError(
            f"RobustBench's {name} {_BEYOND_A_SPEC[name]}, which no spec describes. "
            "Build it with RobustBench, and evaluate that module"
        )
    for (start, classes), fields in _ROBUSTBENCH_FIELDS.items():
        if name.startswith(start) and classes in (None, spec.num_classes):
            return fields
    return {}


def _read_shapes(shapes: dict[str, tuple[int, ...]], template: NetworkSpec) -> dict[str, Any]:
    depths: list[int] = []
    while depth := sum(bool(re.fullmatch(rf"stages\.{len(depths)}\.\d+\.conv2\.weight", k)) for k in shapes):
        depths.append(depth)
    if len(stem := shapes["stem.body.conv.weight"]) != 4:
        raise InputError(
            f"its first convolution has the shape {list(stem)}, and so is not for 2D images. "
            "Build the network yourself and pass it as load_model(path, into=model)"
        )
    stem_width, in_chans, kernel, _ = stem
    found: dict[str, Any] = {
        "depths": depths,
        "widths": [shapes[f"stages.{stage}.0.conv2.weight"][1] for stage in range(len(depths))],
        "stem_width": stem_width,
        "stem_kernel": None if kernel == (3 if template.stem == "cifar" else 7) else kernel,
        "in_chans": in_chans,
        "num_classes": shapes["head.fc.weight"][0],
    }
    if template.block == "raw_shortcut":
        found["final_norm"] = "norm.0.weight" in shapes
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


def _open_fields(layout: _Layout, spec: NetworkSpec, own: Weights) -> list[str]:
    """The fields in which the users of a layout differ. The names of its tensors fix the rest."""
    if layout.normalises:
        return ["activation"]
    is_as_released = (
        "stem_conv.weight" in own  # NARes.
        or "sub_block1.layer.0.conv1.weight" in own  # TRADES.
        or (spec.stem == "resnet" and spec.num_classes == 1000)  # ImageNet.
    )
    fields = [] if is_as_released else ["mean", "std"]
    if spec.stem == "resnet" and spec.stem_kernel:  # Those who shrink the kernel often drop the pooling too.
        fields.append("stem")
    return [*fields, "block"] if spec.block == "raw_shortcut" else fields


def infer_spec(weights: Weights, name: str = "") -> tuple[NetworkSpec, dict[str, Any]]:
    """The spec of a published state dict, and the fields of it that neither its tensors nor its name settle.

    Args:
        name: The file's name without its suffix. It tells RobustBench's models apart.
    """
    own, stored = split_statistics(weights)
    if (layout := _layout_of(own)) is None:
        raise InputError(
            f"its tensors ({', '.join(list(weights)[:3])}, …) are in no layout that ra-blocks knows. "
            "Build the network yourself and pass it as load_model(path, into=model)"
        )
    shapes = {name: tuple(tensor.shape) for name, tensor in rename(own).items()}
    try:
        spec = layout.template.replace(**_read_shapes(shapes, layout.template))
    except (KeyError, IndexError, ZeroDivisionError) as error:
        raise InputError(f"a tensor is missing or misshapen ({error})") from None
    if spec.mean == PRESETS["wrn28_10"].mean:  # Those who normalise CIFAR-10 do so for their other data too.
        statistics: dict[int, dict[str, Any]] = {100: CIFAR100_STATISTICS, 200: _TINY_IMAGENET}
        spec = spec.replace(**statistics.get(spec.num_classes, {}))
    spec = spec.replace(**_robustbench_fields(name, spec) | stored)
    is_released = _ROBUSTBENCH_NAME.match(name) or f"{name}.pt" in HUB_FILES.values()
    fields = [] if is_released else _open_fields(layout, spec, own)
    return spec, {field: plain(getattr(spec, field)) for field in fields if field not in stored}


def trained_by_timm(arguments: object) -> dict[str, Any] | None:
    """The description of a network, from the arguments that timm's training script saves with it."""
    given = vars(arguments) if isinstance(arguments, Attributes) else {}
    name = given.get("model")
    if not (isinstance(name, str) and "crop_pct" in given and ":" not in name and timm.is_model(name)):
        return None
    shape = given.get("input_size") or [given.get("in_chans"), *[given.get("img_size")] * 2]
    options = {"num_classes": given.get("num_classes"), "global_pool": given.get("gp"), "in_chans": shape[0]}
    options |= {"bn_eps": given.get("bn_eps"), **(given.get("model_kwargs") or {})}
    return {
        "kind": "timm",
        "name": name,
        "args": {key: value for key, value in options.items() if value is not None},
        "input_size": list(shape[1:]) if shape[1] else None,
        **{key: given.get(key) and list(given[key]) for key in ("mean", "std")},
    }
