"""Attacks on any `nn.Module` that maps pixels in [0, 1] to logits, their norms, and the training losses."""

from ra_blocks.attacks.adapters import TorchAttack
from ra_blocks.attacks.apgd import APGD
from ra_blocks.attacks.attack import Attack
from ra_blocks.attacks.fast import Fast
from ra_blocks.attacks.losses import cross_entropy_loss, mart_loss, trades_loss
from ra_blocks.attacks.norms import Norm, register_norm
from ra_blocks.attacks.pgd import FGSM, PGD

__all__ = [
    "APGD",
    "FGSM",
    "PGD",
    "Attack",
    "Fast",
    "Norm",
    "TorchAttack",
    "cross_entropy_loss",
    "mart_loss",
    "register_norm",
    "trades_loss",
]
