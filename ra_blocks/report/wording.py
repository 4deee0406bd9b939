"""How captions and axes name data sets, methods, threat models and attacks: as a paper does."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from ra_blocks.attacks.norms import format_eps
from ra_blocks.core.arguments import some_of
from ra_blocks.core.text import printable
from ra_blocks.evaluation.schema import TrainingRecord

NORMS = {"Linf": "ℓ∞", "L2": "ℓ₂", "L1": "ℓ₁"}  # noqa: RUF001
KEY_NAMES = {
    "eps": "training budget ε",
    "method.beta": "β",
    "method.steps": "attack steps in training",
    "optimizer.lr": "learning rate",
    "optimizer.weight_decay": "weight decay",
    "data.batch_size": "batch size",
    "trainer.max_epochs": "training epochs",
    "trainer.max_steps": "training steps",
    "model.se_ratio": "SE reduction ratio",
    "model.params": "parameter budget",
    "model.macs": "MAC budget",
}
_ATTACKS = {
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
_DATA_SETS = {
    "cifar10": "CIFAR-10",
    "cifar100": "CIFAR-100",
    "imagenet": "ImageNet",
    "tiny_imagenet": "Tiny-ImageNet",
    "svhn": "SVHN",
    "mnist": "MNIST",
    "digits": "scikit-learn's digits",
}
_METHODS = {
    "Natural": "standard training",
    "SAT": "PGD adversarial training",
    "FastAT": "Fast-AT",
    "FGSMPGI": "FGSM-PGI",
    "NFGSM": "N-FGSM",
}


def attack_name(name: str) -> str:
    """`PGD-20` for `pgd-20`. A name that we do not know stays as it is."""
    for pattern, spelling in _ATTACKS.items():
        name = re.sub(pattern, spelling, name)
    return name


def formal_name(name: str) -> str:
    """As `attack_name`, for a reader who has never heard of `fast`."""
    name = re.sub(r"^curve(?=$| %| to | in a)", "ra-blocks minimum-norm attack", attack_name(name))
    return re.sub(r"^fast( 0\.1)?(?=$| %| with EOT| to | in a)", r"ra-blocks\1 attack", name)


def attack_phrase(name: str) -> str:
    """The attack as it stands after "under"."""
    name = formal_name(name)
    return {"Transfer": "a transfer attack", "NARes": "NARes's attacks"}.get(
        name, f"the {name}" if name.startswith("ra-blocks") else name
    )


def threat(norm: str | None, eps: float) -> str:
    return threats([(norm, eps)])


def threats(budgets: Iterable[tuple[str | None, float]]) -> str:
    """Several pairs of a norm and a budget, with each norm named once."""
    by_norm = defaultdict(list)
    for norm, eps in sorted(dict.fromkeys(budgets), key=lambda budget: budget[1]):
        by_norm[NORMS.get(str(norm), norm)].append(format_eps(eps))
    return printable("; ".join(f"{norm}, ε = {some_of(own, 6)}" for norm, own in by_norm.items()))


def corruption_name(name: str) -> str:
    return name.replace("_", " ").capitalize().replace("Jpeg", "JPEG")


def data_name(name: str) -> str:
    return _DATA_SETS.get(name, name)


def joined_with(word: str, phrases: Iterable[str], limit: int = 6) -> str:
    """The different phrases, as in `a, b and c`."""
    *others, last = unique = list(dict.fromkeys(phrases))
    if len(unique) > limit:
        return some_of(unique, limit)
    return f"{', '.join(others)} {word} {last}" if others else last


def training_note(trainings: Iterable[TrainingRecord | None]) -> str:
    """The sentence for a caption that names the methods and their budgets. It is empty if none is known."""
    if not (known := list(filter(None, trainings))):
        return ""
    methods = joined_with("or", (_METHODS.get(each["method"], each["method"]) for each in known))
    budgets = threats((each["norm"], each["eps"]) for each in known if each["method"] != "Natural")
    return printable(f" Training: {methods} ({budgets})." if budgets else f" Training: {methods}.")


def listed(names: Sequence[str], limit: int = 6) -> str:
    """The first few names. If any has a comma in it, each is quoted, so that one can tell where it ends."""
    has_comma = any("," in name for name in names)
    return some_of([f"“{name}”" for name in names] if has_comma else names, limit)


def counted(number: int, noun: str, plural: str = "") -> str:
    """A number with its noun, such as `1 seed` or `1,000 images`."""
    return f"1 {noun}" if number == 1 else f"{number:,} {plural or noun + 's'}"


def images_phrase(samples: int, split: str, data: str) -> str:
    """Such as `1,000 test images of CIFAR-10`. Only what is known is said."""
    kind = {"given": "", "val": "validation ", "train": "training "}.get(split, f"{split} ")
    return printable(counted(samples, f"{kind}image") + (f" of {data_name(data)}" if data else ""))


def seed_counts(counts: Sequence[int]) -> str:
    """`3 seeds`, or `1 to 3 seeds` where the counts differ."""
    fewest, most = min(counts), max(counts)
    return counted(most, "seed") if fewest == most else f"{fewest} to {most} seeds"
