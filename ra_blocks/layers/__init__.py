"""Plain `nn.Module` parts that work in any network."""

from ra_blocks.layers.activations import PSiLU, PSSiLU, create_activation
from ra_blocks.layers.blocks import (
    BasicBlock,
    Bottleneck,
    InvertedBlock,
    PostActivationBlock,
    RawShortcutBlock,
    RobustResBlock,
)
from ra_blocks.layers.normalization import Normalize, create_norm
from ra_blocks.layers.squeeze_excite import SqueezeExcite
from ra_blocks.layers.stems import ConvStem, PatchifyStem, PostponedStem

__all__ = [
    "BasicBlock",
    "Bottleneck",
    "ConvStem",
    "InvertedBlock",
    "Normalize",
    "PSSiLU",
    "PSiLU",
    "PatchifyStem",
    "PostActivationBlock",
    "PostponedStem",
    "RawShortcutBlock",
    "RobustResBlock",
    "SqueezeExcite",
    "create_activation",
    "create_norm",
]
