"""Plain `nn.Module` parts that work in any network."""

from ra_blocks.layers.activations import PSiLU, PSSiLU
from ra_blocks.layers.blocks import BasicBlock, Bottleneck
from ra_blocks.layers.normalize import Normalize
from ra_blocks.layers.squeeze_excite import SqueezeExcite
from ra_blocks.layers.stems import ConvStem, PatchifyStem

__all__ = [
    "BasicBlock",
    "Bottleneck",
    "ConvStem",
    "Normalize",
    "PSSiLU",
    "PSiLU",
    "PatchifyStem",
    "SqueezeExcite",
]
