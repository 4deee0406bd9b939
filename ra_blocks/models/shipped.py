"""The robust weights that come with the package. Each is an export, in a folder named for its timm tag."""

from pathlib import Path

from ra_blocks.models.presets import PRESETS
from ra_blocks.models.spec import NetworkSpec

FOLDER = Path(__file__).parents[1] / "pretrained"

SHIPPED: dict[str, NetworkSpec] = {
    "ra_wrn_mini.cifar10": PRESETS["ra_wrn_mini"],
    "ra_wrn_tiny.digits": PRESETS["ra_wrn_tiny"].replace(in_chans=1, input_size=8),
}
"""Each tag, with the network that its weights were trained in."""
