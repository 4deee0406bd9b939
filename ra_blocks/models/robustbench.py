"""What RobustBench's code says about its files, where that is not what their layout would suggest.

Its files are named after their models, and many lack the normalisation that their classes apply.
"""

from typing import Any

from ra_blocks.core.errors import InputError
from ra_blocks.models.presets import CIFAR_STATISTICS, NO_NORMALISATION
from ra_blocks.models.spec import NetworkSpec

_HALVES = {"mean": [0.5], "std": [0.5]}
_ACTIVATED_SHORTCUT = {"block": "basic"}
_CIFAR10 = {"mean": (0.4914, 0.482158, 0.446531), "std": (0.247032, 0.243485, 0.261588)}
_CIFAR100 = {"mean": (0.507075, 0.486549, 0.440918), "std": (0.267334, 0.256438, 0.27615)}

_FIELDS: dict[tuple[str, int | None], dict[str, Any]] = {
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


def stated_fields(name: str, spec: NetworkSpec) -> dict[str, Any]:
    if name in _BEYOND_A_SPEC:
        raise InputError(
            f"RobustBench's {name} {_BEYOND_A_SPEC[name]}, which no spec describes. "
            "Build it with RobustBench, and evaluate that module"
        )
    for (start, classes), fields in _FIELDS.items():
        if name.startswith(start) and classes in (None, spec.num_classes):
            return fields
    return {}
