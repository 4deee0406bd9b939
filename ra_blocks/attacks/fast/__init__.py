"""Our own attack. It aims to break what AutoAttack breaks in far fewer passes, also where gradients fail."""

from ra_blocks.attacks.fast.stages import Fast

__all__ = ["Fast"]
