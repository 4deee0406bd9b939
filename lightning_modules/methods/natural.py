"""Training without an adversary."""

from lightning_modules.methods.method import Method


class Natural(Method):
    """Cross-entropy on clean images. `eps` only sets the validation attack."""

    monitor = "val_clean_accuracy"
