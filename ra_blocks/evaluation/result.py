"""The record of one evaluation, and its file."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import torch
from torch import Tensor

from ra_blocks.attacks.norms import format_eps
from ra_blocks.core.errors import InputError, first_line
from ra_blocks.core.files import PathLike, check_format
from ra_blocks.core.text import read_json, write_json
from ra_blocks.evaluation.schema import AttackRecord, Context, CurvePoint, ProtocolRecord

FORMAT_VERSION = 1

SUSPECT_MARK = "†"
SUSPECT_NOTE = f"{SUSPECT_MARK} There are signs of false robustness, so the figure may be too high."
_DOUBTS = ("Vanishing gradients", "Unbounded budget", "Black box", "Masked gradients", "Random outputs")
"""How the warnings begin that put a figure in doubt. The text decides, so that older files are marked too."""
WEAKENED = "It weakens these attacks."
"""A warning that contains this sentence puts the figure in doubt too."""
_SHARES = ("clean_shares", "robust_shares")


def wilson_interval(correct: int, total: int) -> tuple[float, float]:
    """The 95% interval for the accuracy on more images like these. It knows nothing of training noise."""
    from scipy.stats import binomtest

    low, high = binomtest(correct, total).proportion_ci(method="wilson")
    return float(low), float(high)


def accuracy_interval(accuracy: float, samples: int) -> tuple[float, float]:
    return wilson_interval(round(accuracy * samples), samples)


def share(verdicts: Tensor) -> float:
    """The mean of verdicts, or of each image's share of correct draws."""
    return float(rounded_shares(verdicts).sum()) / len(verdicts)


def rounded_shares(shares: Tensor) -> Tensor:
    """`shares` with the seven decimals that a file holds."""
    return shares.double().round(decimals=7)


def to_digits(verdicts: Tensor) -> str:
    return "".join("01"[verdict] for verdict in (verdicts > 0.5).tolist())


def _from_digits(digits: str) -> Tensor:
    if not set(digits) <= {"0", "1"}:
        raise ValueError("its verdicts are not all 0 or 1")
    return torch.tensor([digit == "1" for digit in digits])


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Result:
    """A robust accuracy with everything needed to repeat it, as `evaluate` returns it.

    Accuracies are fractions. `clean_accuracy` and `robust_accuracy` come with Wilson's 95% intervals.

    Attributes:
        suite: The name of the suite.
        eps, norm: The budget in pixel units, and its norm. Both are `None` for corruptions.
        clean, robust: Of shape (N,): whether each image is correct as given, and under every attack.
            For a random model, whether it is so in most draws.
        clean_shares, robust_shares: Of shape (N,), where an image is scored many times, and else `None`: the
            share of a random model's draws, or of the standard corruptions, in which it is correct. The
            accuracies are then the means of these.
        indices, labels: Of shape (N,): which of the given images those were, and their classes.
        attacks: Each attack's name and settings, and the accuracy left after it.
        passes: The cost. A forward and a backward pass each count one for each image.
        seconds: The time that it took, summed over processes.
        protocol: The options, seeds, checksums, hardware and versions.
        warnings: Signs of false robustness, and departures from the suite's usual form. See `is_suspect`.
        curve: `eps`, `robust_accuracy` and verdicts for each budget, where several were asked for.
        metrics: What the suite measures besides, such as Lipschitz constants or corruption means.
        context: What the caller adds, such as the run that the weights came from.

    Examples:
        >>> import torch
        >>> from ra_blocks import Result, evaluate
        >>> model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))
        >>> images = torch.rand(16, 1, 8, 8)
        >>> labels = model(images).argmax(1)
        >>> evaluate(model, images, labels, eps=0.3).save("linear.json")
        >>> result = Result.load("linear.json")
        >>> result.clean_accuracy, result.robust_accuracy, result.protocol["classes"]
        (1.0, 0.0, 10)
    """

    suite: str
    eps: float | None
    norm: str | None
    clean: Tensor
    robust: Tensor
    indices: Tensor
    labels: Tensor
    attacks: list[AttackRecord]
    passes: int
    seconds: float
    protocol: ProtocolRecord
    warnings: list[str] = field(default_factory=list)
    curve: list[CurvePoint] = field(default_factory=list)
    metrics: dict[str, Any] = field(default_factory=dict)
    context: Context = field(default_factory=Context)
    clean_shares: Tensor | None = None
    robust_shares: Tensor | None = None

    def scores(self, kind: Literal["clean", "robust"] = "robust") -> Tensor:
        """What each image adds to the accuracy of this `kind`, from 0 to 1, of shape (N,)."""
        shares = getattr(self, f"{kind}_shares")
        return (getattr(self, kind) if shares is None else shares).double()

    @property
    def samples(self) -> int:
        return len(self.clean)

    @property
    def clean_accuracy(self) -> float:
        return share(self.scores("clean"))

    @property
    def robust_accuracy(self) -> float:
        return share(self.scores())

    @property
    def class_accuracies(self) -> dict[int, float]:
        """The robust accuracy of each class that has images here."""
        scores = self.scores()
        return {label: share(scores[self.labels == label]) for label in self.labels.unique().tolist()}

    @property
    def worst_class_accuracy(self) -> float:
        """The lowest of `class_accuracies`. With few images for each class, it is biased low."""
        return min(self.class_accuracies.values())

    @property
    def doubts(self) -> list[str]:
        """The warnings which say that the robust accuracy may be too high."""
        return [warning for warning in self.warnings if warning.startswith(_DOUBTS) or WEAKENED in warning]

    @property
    def is_suspect(self) -> bool:
        """Whether there are `doubts`. Every table then marks the figure with †."""
        return bool(self.doubts)

    @property
    def is_reduced(self) -> bool:
        """Whether the suite ran with fewer attacks or targets than it usually has. A warning names them."""
        return any(warning.startswith("Reduced") for warning in self.warnings)

    @property
    def validation_accuracy(self) -> float | None:
        """For a training run, the validation score of its best epoch. Choose among runs by this alone."""
        if (training := self.context.get("training")) is None:
            return None
        usual = "val_clean_accuracy" if training["method"] == "Natural" else "val_robust_accuracy"
        return training["best_row"].get(training.get("monitor", usual))

    @property
    def clean_interval(self) -> tuple[float, float]:
        return accuracy_interval(self.clean_accuracy, self.samples)

    @property
    def robust_interval(self) -> tuple[float, float]:
        return accuracy_interval(self.robust_accuracy, self.samples)

    def __repr__(self) -> str:
        threat = "" if self.eps is None else f", {self.norm} {format_eps(self.eps)}"
        reduced = " (reduced)" if self.is_reduced else ""
        suspect = f"{SUSPECT_MARK} (suspect)" if self.is_suspect else ""
        return (
            f"Result({self.suite}{reduced}{threat}: clean {self.clean_accuracy:.2%}, "
            f"robust {self.robust_accuracy:.2%}{suspect} on {self.samples} images, "
            f"{len(self.warnings)} warnings)"
        )

    def _repr_html_(self) -> str:
        from ra_blocks.evaluation.summary import summary_html  # It needs the suites, which import this file.

        return summary_html(self)

    def to_dict(self) -> dict[str, Any]:
        """The content of its file, as plain data."""
        headline = ("suite", "eps", "norm", "samples", "clean_accuracy", "robust_accuracy")
        derived = ("worst_class_accuracy", "is_suspect", "is_reduced")
        shares = {name: getattr(self, name) for name in _SHARES}
        stored = ("warnings", "attacks", "curve", "metrics", "passes", "seconds", "protocol", "context")
        return {
            "format_version": FORMAT_VERSION,
            **{name: getattr(self, name) for name in headline},
            "clean_interval": list(self.clean_interval),
            "robust_interval": list(self.robust_interval),
            **{name: getattr(self, name) for name in (*derived, *stored)},
            "images": {
                "clean": to_digits(self.clean),
                "robust": to_digits(self.robust),
                "indices": self.indices.tolist(),
                "labels": self.labels.tolist(),
                **{name: values.tolist() for name, values in shares.items() if values is not None},
            },
        }

    def save(self, path: PathLike) -> None:
        """Write it to `path` as JSON, whole or not at all."""
        write_json(path, self.to_dict())

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read the result that `save` or `ra` wrote to `path`."""
        content = read_json(path)
        check_format(path, content, FORMAT_VERSION)
        try:
            images = content["images"]
            content |= {name: _from_digits(images[name]) for name in ("clean", "robust")}
            content |= {name: torch.tensor(images[name]) for name in ("indices", "labels")}
            for name in _SHARES:
                content[name] = torch.tensor(images[name], dtype=torch.float64) if name in images else None
                if name in images and not all(0 <= value <= 1 for value in images[name]):
                    raise ValueError(f"its {name} do not lie between 0 and 1")
            if {len(content[name]) for name in images} != {content["samples"]}:
                raise ValueError("its per-image lists differ in length")
            return cls(**{f.name: content[f.name] for f in dataclasses.fields(cls)})
        except (KeyError, TypeError, ValueError, RuntimeError, OverflowError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
            raise InputError(f"{path} is not a whole result ({reason}).") from None
