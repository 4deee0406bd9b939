"""Named networks: the published Ra networks, their baselines, and small ones for a laptop."""

import math
from collections.abc import Sequence
from pathlib import Path

from ra_blocks.core.arguments import check_choice
from ra_blocks.core.registry import Registry
from ra_blocks.models.spec import NetworkSpec

NO_NORMALISATION = {"mean": (0.0,), "std": (1.0,)}
IMAGENET_STATISTICS = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
CIFAR_STATISTICS = {"mean": (0.4914, 0.4822, 0.4465), "std": (0.2471, 0.2435, 0.2616)}
CIFAR100_STATISTICS = {"mean": (0.5071, 0.4865, 0.4409), "std": (0.2673, 0.2564, 0.2762)}

_RESNET = NetworkSpec(
    depths=(3, 4, 6, 3),
    widths=(64, 128, 256, 512),
    block="bottleneck",
    stem="resnet",
    stem_width=64,
    activation="relu",
    se_ratio=None,
    padding="symmetric",
    num_classes=1000,
    input_size=(224, 224),
).replace(**IMAGENET_STATISTICS)
_RA_RESNET = _RESNET.replace(
    depths=(5, 8, 13, 1),
    widths=(36, 72, 140, 270),
    groups=2,
    first_norm=False,
    stem="postponed",
    stem_width=96,
    activation="silu",
    se_ratio=4,
)
_RA_WRN = NetworkSpec(depths=(14, 16, 3), widths=(128, 256, 512), bn_momentum=0.01).replace(
    **CIFAR_STATISTICS
)
_WRN = _RA_WRN.replace(stem_width=16, activation="relu", se_ratio=None, padding="symmetric", bn_momentum=0.1)
_PREACT_RESNET = _WRN.replace(depths=(2, 2, 2, 2), widths=(64, 128, 256, 512), stem_width=64)
_AT_32PX = {"stem": "cifar", "num_classes": 10, "input_size": 32, **CIFAR_STATISTICS}

# A BatchNorm momentum of 0.01 needs more updates to settle than a laptop's run has.
_SMALL_RA_WRN = _RA_WRN.replace(bn_momentum=0.1)
# Their blocks work at 8 px and 4 px, where a CPU gets the most accuracy for its time.
_CPU_RA_WRN = _SMALL_RA_WRN.replace(
    stem="postponed", stem_kernel=3, depths=(2, 1), widths=(48, 96), stem_width=32
)
# Of two leading designs in the sprint's table, this did better after a whole epoch. Its widths are those of
# `edge_spec`, with four times the MACs and twice the stem for each next size.
_EDGE = _WRN.replace(
    depths=(1, 1, 1, 1),
    widths=(26, 40, 58, 154),
    block="inverted",
    block_args={"expansion": 2, "fused": True},
    stem="postponed",
    stem_kernel=3,
    stem_stride=2,
    first_stride=1,
    activation="pssilu",
    stem_activation="pssilu",
    se_ratio=2,
)


def _wrn(layers: int, factor: int) -> NetworkSpec:
    return _WRN.replace(depths=[(layers - 4) // 6] * 3, widths=[16 * factor, 32 * factor, 64 * factor])


def _robust_resnet(depths: tuple[int, ...], factors: tuple[int, ...]) -> NetworkSpec:
    """The RobustResNets of Huang et al. (2023) use ReLU, and do not normalise their input."""
    widths = tuple(16 * 2**stage * factor for stage, factor in enumerate(factors))
    return NetworkSpec(
        depths=depths,
        widths=widths,
        block="robust_res",
        stem_width=16,
        activation="relu",
        se_ratio=64,
        padding="symmetric",
    )


PRESETS: dict[str, NetworkSpec] = {
    "ra_resnet50": _RA_RESNET,
    "ra_resnet101": _RA_RESNET.replace(depths=(7, 11, 18, 1), widths=(42, 84, 166, 328)),
    "ra_wrn101_2": _RA_RESNET.replace(depths=(7, 11, 18, 1), widths=(64, 128, 252, 504)),
    "ra_wrn22_10": _RA_WRN.replace(depths=(13, 15, 2), widths=(120, 240, 480)),
    "ra_wrn28_10": _RA_WRN,
    "ra_wrn34_12": _RA_WRN.replace(depths=(18, 20, 5), widths=(144, 288, 576)),
    "ra_wrn70_16": _RA_WRN.replace(depths=(30, 31, 10), widths=(216, 432, 864)),
    "ra_resnet50_cifar": _RA_RESNET.replace(**_AT_32PX),
    "ra_wrn_tiny": _SMALL_RA_WRN.replace(depths=(1, 2, 1), widths=(8, 32, 64), stem_width=8),
    "ra_wrn_small": _SMALL_RA_WRN.replace(depths=(3, 4, 1), widths=(32, 64, 128), stem_width=32),
    "ra_wrn_micro": _CPU_RA_WRN,
    "ra_wrn_mini": _CPU_RA_WRN.replace(widths=(80, 160), stem_width=48),
    "ra_edge_s": _EDGE,
    "ra_edge_m": _EDGE.replace(widths=(52, 80, 120, 394), stem_width=32),
    "ra_edge_l": _EDGE.replace(widths=(106, 160, 240, 720), stem_width=64),
    "ra_resnet_tiny": _RA_RESNET.replace(
        depths=(1, 2, 3, 1), widths=(8, 16, 32, 64), stem_width=32, num_classes=10, input_size=64
    ),
    "resnet18": _RESNET.replace(depths=(2, 2, 2, 2), block="post_activation"),
    "resnet34": _RESNET.replace(block="post_activation"),
    "resnet50": _RESNET,
    "resnet101": _RESNET.replace(depths=(3, 4, 23, 3)),
    "resnet152": _RESNET.replace(depths=(3, 8, 36, 3)),
    "wrn50_2": _RESNET.replace(widths=(128, 256, 512, 1024), expansion=2),
    "wrn101_2": _RESNET.replace(depths=(3, 4, 23, 3), widths=(128, 256, 512, 1024), expansion=2),
    "resnet18_cifar": _RESNET.replace(depths=(2, 2, 2, 2), block="post_activation", **_AT_32PX),
    "resnet50_cifar": _RESNET.replace(**_AT_32PX),
    "preact_resnet18": _PREACT_RESNET,
    "preact_resnet18_wong": _PREACT_RESNET.replace(block="raw_shortcut"),
    "wrn10_1": _wrn(10, 1),
    "wrn22_10": _wrn(22, 10),
    "wrn28_10": _wrn(28, 10),
    "wrn34_10": _wrn(34, 10),
    "wrn34_12": _wrn(34, 12),
    "wrn70_16": _wrn(70, 16),
    "robust_resnet_a1": _robust_resnet((14, 14, 7), (5, 7, 3)),
    "robust_resnet_a2": _robust_resnet((17, 17, 8), (7, 9, 4)),
    "robust_resnet_a3": _robust_resnet((22, 22, 11), (8, 11, 5)),
    "robust_resnet_a4": _robust_resnet((27, 28, 13), (10, 14, 6)),
}

BASELINES = {
    name: name.removeprefix("ra_")
    for name in PRESETS
    if name.startswith("ra_") and name.removeprefix("ra_") in PRESETS
}
BASELINES["ra_wrn_tiny"] = "wrn10_1"

SHIPPED_FOLDER = Path(__file__).parents[1] / "pretrained"
"""Holds the weights that come with the package, each as an export in a folder named for its timm tag."""

SHIPPED: dict[str, NetworkSpec] = {
    "ra_edge_m.cifar10": PRESETS["ra_edge_m"],
    "ra_wrn_mini.cifar10": PRESETS["ra_wrn_mini"],
    "ra_wrn_tiny.digits": PRESETS["ra_wrn_tiny"].replace(in_chans=1, input_size=8),
}
"""Each tag, with the network that its weights were trained in."""

REGISTERED: Registry[NetworkSpec] = Registry("spec", {})
"""The specs that the user has named with `register_spec`."""


def sized_spec(size: Sequence[int], classes: int) -> NetworkSpec:
    """The sprint's network for images of that (height, width). For CIFAR-10 it is `ra_edge_s`.

    It is the smallest edge network whose last stage has three channels for each class, or else the largest.
    It halves the images two to five times, until their short side has 2 to 4 pixels.
    """
    family = [PRESETS[f"ra_edge_{letter}"] for letter in "sml"]
    spec = next((spec for spec in family if spec.widths[-1] >= 3 * classes), family[-1])
    halvings = min(max(int(math.log2(min(size) / 1.75)), 2), 5)
    first = int(halvings == 2)
    return spec.replace(
        depths=spec.depths[first:],
        widths=spec.widths[first:],
        stem_stride=2 if halvings > 3 else 1,
        first_stride=2 if halvings > 4 else 1,
    )


def timm_name(preset: str) -> str:
    """Baselines carry a prefix in timm's registry, so that `resnet50` stays timm's own."""
    return preset if preset.startswith(("ra_", "robust_")) else f"base_{preset}"


def get_spec(network: str | NetworkSpec) -> NetworkSpec:
    """Look up the spec of a named network.

    Args:
        network: The name of a preset, such as `"ra_resnet50"`, or a name given to `register_spec`. A
            preset's name may carry the prefix `base_`, as baselines do in timm. A `NetworkSpec` is returned
            as it is.

    Returns:
        The `NetworkSpec`. It is frozen, so use its `replace` method to vary it.

    Raises:
        InputError: If the name is unknown. The message suggests the closest one.

    Examples:
        >>> from ra_blocks import get_spec
        >>> spec = get_spec("ra_resnet50")
        >>> spec.depths, spec.activation
        ((5, 8, 13, 1), 'silu')
    """
    if isinstance(network, NetworkSpec):
        return network
    if isinstance(network, str) and network.removeprefix("base_") in PRESETS:
        network = network.removeprefix("base_")
    known = PRESETS | REGISTERED
    return known[check_choice("model", network, known)]
