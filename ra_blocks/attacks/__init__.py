"""Attacks on any `nn.Module` that maps pixels in [0, 1] to logits."""

from ra_blocks.attacks.adapters import TorchAttack
from ra_blocks.attacks.apgd import APGD
from ra_blocks.attacks.attack import Attack
from ra_blocks.attacks.pgd import FGSM, PGD

__all__ = ["APGD", "FGSM", "PGD", "Attack", "TorchAttack"]
