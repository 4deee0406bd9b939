"""The names of attacks and metrics as a paper writes them."""

import re

from ra_blocks.search.table import is_accuracy

COST_NAMES = {"params": "Parameters", "macs": "MACs"}

_SPLITS = {"train": "Training", "val": "Validation", "test": "Test"}
_ENDINGS = {"stable": "stable accuracy", "lipschitz": "Lipschitz constant", "loss": "loss"}
_SPELLINGS = {
    r"\bautoattack\b": "AutoAttack",
    r"\baa[- ]compact\b": "AA-compact",
    r"\bpgd-?(\d+)\b": r"PGD-\1",
    r"\bcw(\d+)\b": r"PGD-CW-\1",
    r"\bpgd-cw\b": "PGD-CW",
    r"\bpgd\b": "PGD",
    r"\bfgsm\b": "FGSM",
    r"\btransfer\b": "Transfer",
    r"\bnares\b": "NARes",
    r"\bfast 0 1\b": "fast 0.1",
}


def attack_name(name: str) -> str:
    """`PGD-20` for `pgd-20`. A name that we do not know stays as it is."""
    for pattern, spelling in _SPELLINGS.items():
        name = re.sub(pattern, spelling, name)
    return name


def metric_parts(metric: str) -> tuple[str, str]:
    """What was measured and its kind, such as `Test PGD-20` and `accuracy` for `test_pgd20`."""
    split, *words = metric.split("_")
    if split not in _SPLITS:
        return COST_NAMES.get(metric, metric.replace("_", " ")), ""
    kind = _ENDINGS[words.pop()] if words and words[-1] in _ENDINGS else "accuracy"
    attack = attack_name(" ".join(word for word in words if word != "accuracy"))
    if attack == "fast":  # "Fast accuracy" would not say what it is.
        attack = "robust (fast)"
    return f"{_SPLITS[split]} {attack}".strip(), kind


def short_label(metric: str) -> str:
    """The metric's name in a legend or a matrix. It drops the word "accuracy", which most entries share."""
    what, kind = metric_parts(metric)
    what = what.replace("Validation", "Val.")
    return what if kind in ("", "accuracy") else f"{what} {kind.split()[0]}"


def scale_and_label(metric: str, separator: str = " ") -> tuple[float, str]:
    """The factor that a metric is drawn with, and the label of its axis."""
    label = separator.join(filter(None, metric_parts(metric)))
    return (100, f"{label} (%)") if is_accuracy(metric) else (1, label)
