"""The record of one evaluation: its file, which results it can stand beside, and how it is shown."""

import dataclasses
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple, NotRequired, Self, cast

import torch
from annotated_types import Ge
from torch import Tensor
from typing_extensions import TypedDict

from ra_blocks.attacks.norms import format_eps, parse_pixels
from ra_blocks.core.checking import Finite, checked, damaged
from ra_blocks.core.errors import InputError
from ra_blocks.core.files import PathLike, check_format
from ra_blocks.core.migrations import migrate_result
from ra_blocks.core.text import html_output, html_table, html_warning, read_json, write_json
from ra_blocks.evaluation.schema import (
    COMPARISON,
    METRICS,
    AttackRecord,
    Context,
    CurvePoint,
    ImageRecords,
    PlainMetrics,
    ProtocolRecord,
    SavedFiles,
)

FORMAT_VERSION = 1

SUSPECT_MARK = "†"
SUSPECT_NOTE = f"{SUSPECT_MARK} There are signs of false robustness, so the accuracy may be too high."
DOUBTS = (
    "vanishing_gradients",
    "unbounded_budget",
    "black_box",
    "masked_gradients",
    "weakening_head",
    "hard_choices",
    "outside_torch",
)
"""The codes of the warnings that make a result suspect."""
_SHARES = ("clean_shares", "robust_shares")


def accuracy_interval(accuracy: float, samples: int) -> tuple[float, float]:
    """Wilson's 95% interval for the accuracy on more images like these, without the noise of training."""
    from scipy.stats import binomtest

    low, high = binomtest(round(accuracy * samples), samples).proportion_ci(method="wilson")
    return float(low), float(high)


def share(verdicts: Tensor) -> float:
    """The mean of verdicts, or of each image's share of correct draws."""
    return float(rounded_shares(verdicts).sum()) / len(verdicts)


def rounded_shares(shares: Tensor) -> Tensor:
    """`shares` with the seven decimals that a file holds."""
    return shares.double().round(decimals=7)


def to_digits(verdicts: Tensor) -> str:
    return "".join("01"[verdict] for verdict in (verdicts > 0.5).tolist())


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Result:
    """A robust accuracy with everything needed to repeat it, as `evaluate` returns it.

    Accuracies are fractions. `clean_accuracy` and `robust_accuracy` come with Wilson's 95% intervals.

    Attributes:
        suite: The name of the suite.
        eps, norm: The budget in pixel units, and its norm. Both are `None` for corruptions.
        clean, robust: Of shape (N,): whether each image is correct as given, and under every attack.
            For a random model, whether it is so in most draws. With a target, `robust` says whether
            the image could not be driven there.
        distances: Of shape (N,), after `suite="curve"` or with `budgets`: the size of the smallest change
            that broke each image. It is 0 if none was needed, and infinite if none was found up to the limit.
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
        png_files: If they were asked for: how many were `written`, and how many successes were `lost`.
        context: What the caller adds, such as the run that the weights came from.
        warning_codes: The kind of each warning, such as `"black_box"` or `"reduced"`, by its text.
        outdated: For a result from a file whose suite has changed since, what tables call its protocol.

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
    eps: Finite | None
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
    warning_codes: dict[str, str] = field(default_factory=dict)
    outdated: str | None = None
    distances: Tensor | None = None
    png_files: SavedFiles | None = None

    def accuracy_at(self, eps: float | str) -> float:
        """The share of the images whose distance is above `eps`, which can be text such as `"4/255"`."""
        if self.distances is None:
            raise InputError('This result has no distances. Evaluate with suite="curve".')
        if (budget := parse_pixels("eps", eps)) > (limit := self.protocol["limit"]) * (1 + 1e-6):
            raise InputError(
                f"Nothing is known of eps={eps}, which is beyond the limit of {format_eps(limit)}."
            )
        return share(self.distances > budget)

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
        return _warnings_with(self, *DOUBTS)

    @property
    def is_suspect(self) -> bool:
        """Whether there are `doubts`. Every table then marks the accuracy with †."""
        return bool(self.doubts)

    @property
    def is_reduced(self) -> bool:
        """Whether the suite ran with fewer attacks or targets than it usually has. A warning names them."""
        return bool(_warnings_with(self, "reduced"))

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
        reduced += " with EOT" if "random_draws" in self.protocol else ""
        suspect = f"{SUSPECT_MARK} (suspect)" if self.is_suspect else ""
        return (
            f"Result({self.suite}{_aim_label(self)}{reduced}{threat}: clean {self.clean_accuracy:.2%}, "
            f"robust {self.robust_accuracy:.2%}{suspect} on {self.samples} images, "
            f"{len(self.warnings)} warnings)"
        )

    def _repr_html_(self) -> str:
        tables = [_html_table(summary_rows(self), _caption(self))]
        if details := detail_rows(self):
            tables.append(_html_table(details))
        return html_output([*tables, *map(html_warning, self.warnings)])

    def to_dict(self) -> dict[str, Any]:
        """The content of its file, as plain data."""
        # What a reader of the file wants first. `load` computes it again.
        headline = ("suite", "eps", "norm", "samples", "clean_accuracy", "robust_accuracy")
        findings = ("worst_class_accuracy", "is_suspect", "is_reduced")
        lists = {name: getattr(self, name) for name in (*_SHARES, "distances")}
        return {
            "format_version": FORMAT_VERSION,
            **{name: getattr(self, name) for name in headline},
            "clean_interval": list(self.clean_interval),
            "robust_interval": list(self.robust_interval),
            **{name: getattr(self, name) for name in (*findings, *_STORED)},
            "images": {
                "clean": to_digits(self.clean),
                "robust": to_digits(self.robust),
                "indices": self.indices.tolist(),
                "labels": self.labels.tolist(),
                **{
                    name: [None if math.isinf(value) else value for value in values.tolist()]
                    for name, values in lists.items()
                    if values is not None
                },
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
        content = migrate_result(checked(_FILE, content, path))
        checked(METRICS.get(content["suite"], PlainMetrics), content["metrics"], path, "metrics")
        images = content["images"]
        if not set(images["clean"] + images["robust"]) <= {"0", "1"}:
            raise damaged(path, "its verdicts are not all 0 or 1")
        columns = {name: torch.tensor([d == "1" for d in images[name]]) for name in ("clean", "robust")}
        columns |= {name: torch.tensor(images[name]) for name in ("indices", "labels")}
        columns |= {
            name: torch.tensor([math.inf if v is None else v for v in images[name]], dtype=torch.float64)
            for name in (*_SHARES, "distances")
            if name in images
        }
        if "distances" in images and "limit" not in content["protocol"]:
            raise damaged(path, "its distances have no limit")
        if any(len(column) != content["samples"] for column in columns.values()):
            raise damaged(path, "its per-image lists differ in length")
        fields: dict[str, Any] = {name: content.get(name) for name in (*_STORED, "outdated")} | columns
        return cls(**fields)


_STORED: dict[str, Any] = {
    each.name: each.type
    for each in dataclasses.fields(Result)
    if each.name not in (*ImageRecords.__annotations__, "outdated")
}
"""The fields that a file holds as they are, with their types. The tensors are under its key `images`."""
_FILE: Any = cast(Any, TypedDict)(
    "ResultFile",
    _STORED
    | {
        "samples": Annotated[int, Ge(1)],
        "images": ImageRecords,
        "context": dict[str, Any],  # The user may put anything there.
        "warning_codes": NotRequired[_STORED["warning_codes"]],  # `migrate_result` supplies them.
        "png_files": NotRequired[_STORED["png_files"]],
    },
)


def _warnings_with(result: Result, *codes: str) -> list[str]:
    return [warning for warning in result.warnings if result.warning_codes.get(warning) in codes]


class Protocol(NamedTuple):
    """What two results must share to stand in one column."""

    suite: str
    norm: str | None
    eps: float | None
    split: str
    samples: int
    images: str
    attacks: str


def protocol_of(result: Result) -> Protocol:
    settings = [
        {key: value for key, value in attack["settings"].items() if key not in ("seed", "batch_size")}
        for attack in result.attacks
    ]
    variant: object = None
    if result.suite == "corruptions":
        variant = result.protocol["options"].get("types"), attack_label(result)
    elif result.suite == "fast" and "square" in result.metrics.get("stages", {}):
        variant = True  # With `checks="full"`, it has one more attack.
    departures: list[object] = [result.protocol.get("random_draws"), result.protocol.get("left_out")]
    departures += [(key, value) for key, value in result.protocol.items() if key in ("target", "mask")]
    return Protocol(
        result.suite,
        result.norm,
        result.eps,
        result.context.get("split", "given"),
        result.samples,
        result.protocol["images_sha256"] + result.protocol["labels_sha256"],
        json.dumps([settings, variant, *departures], sort_keys=True),
    )


def _aim_label(result: Result) -> str:
    target = result.protocol.get("target")
    goal = "" if target is None else f" to class {target}" if isinstance(target, int) else " to given targets"
    return goal + " in a mask" * ("mask" in result.protocol)


def attack_label(result: Result) -> str:
    """What the robust accuracy was measured under, such as `reduced autoattack` or `pgd-20 to class 3`."""
    return _suite_label(result) + _aim_label(result)


def curve_label(result: Result) -> str:
    """The same for its accuracies at other budgets."""
    return attack_label(result) if result.distances is None else "curve" + _aim_label(result)


def _suite_label(result: Result) -> str:
    is_random = "random_draws" in result.protocol
    if result.outdated:
        return result.outdated
    if result.suite == "corruptions":
        return "15 corruptions"
    if result.suite == "autoattack":
        return "reduced " * result.is_reduced + "autoattack" + " rand" * is_random
    if result.suite == "fast":
        return "fast with EOT" if is_random else "fast"
    return result.attacks[0]["name"] if len(result.attacks) == 1 else result.suite


def other_accuracies(result: Result) -> dict[str, float]:
    """The accuracies that tables show next to the robust one."""
    if result.suite != "corruptions":
        found = {COMPARISON: result.metrics.get(COMPARISON, {}).get("robust_accuracy")}
    else:
        is_mean = result.robust_shares is not None  # The robust accuracy is not shown a second time.
        found = {
            "mean of 15 types": None if is_mean else result.metrics["mean_15"],
            "mean of 19 types": result.metrics.get("mean_19"),
            "correct under all": share(result.robust) if is_mean else None,
        }
    return {name: value for name, value in found.items() if value is not None}


def metric_name(attack: str) -> str:
    """An attack's name as search tables spell it, such as `cw40` for `pgd-cw-40`."""
    return attack.replace("pgd-cw-", "cw").replace("pgd-", "pgd").replace("-", "_")


def table_metrics(result: Result) -> dict[str, float]:
    """The result's values under the names that search tables use."""
    if _aim_label(result):
        return {}
    if result.suite == "corruptions":
        return {"corruption": result.metrics["mean_19"]} if "mean_19" in result.metrics else {}
    if result.suite == "pgd":
        return {metric_name(attack_label(result)): result.robust_accuracy}
    values = {result.suite: result.robust_accuracy} | other_accuracies(result)
    if result.suite == "nares":
        suffixes = {"robust_accuracy": "", "stable_accuracy": "_stable", "lipschitz": "_lipschitz"}
        values |= {
            attack + suffixes[metric]: value
            for attack, found in result.metrics.items()
            for metric, value in found.items()
            if metric in suffixes and value is not None
        }
    return {metric_name(name): value for name, value in values.items()}


def remarks(result: Result) -> list[str]:
    """Further lines for a model card."""
    if result.suite == "corruptions":
        means = {n: result.metrics[f"mean_{n}"] for n in (15, 19) if f"mean_{n}" in result.metrics}
        return [f"Mean accuracy over {n} types of corruption: {mean:.2%}" for n, mean in means.items()]
    if _warnings_with(result, "own_source"):
        return ["The attack was made on these very weights, and not on another model."]
    if result.suite == "transfer":
        return ["The attack was made on another model. An attack on this model itself would break more."]
    return []


def class_name(label: int, names: Sequence[object], classes: int) -> str | None:
    """The label's name in quotes. `None` if it is the number itself, or `names` are not the model's."""
    if len(names) != classes or not 0 <= label < classes or str(names[label]) == str(label):
        return None
    return repr(str(names[label]))


class _Line(NamedTuple):
    """One line of a summary. A mean over several forms of each image has no interval."""

    label: str
    accuracy: float
    has_interval: bool = True


def _suite_lines(result: Result) -> list[_Line]:
    """What the suite measured, ending in the robust accuracy."""
    metrics = result.metrics
    if result.suite == "corruptions":
        severities = {f"severity {level}": mean for level, mean in metrics.get("by_severity", {}).items()}
        means = metrics.get("by_group", {}) | severities | {"mean of 19 types": metrics.get("mean_19")}
        return [
            *(_Line(name, mean, has_interval=False) for name, mean in means.items() if mean is not None),
            _Line("correct under all", share(result.robust)),
            _Line("mean of 15 types", metrics["mean_15"]),
        ]
    if result.suite == "nares":
        lines = [_Line(f"{name} alone", found["robust_accuracy"]) for name, found in metrics.items()]
    elif len(result.attacks) > 1:
        lines = [
            _Line(f"after {attack['name']}", attack["robust_accuracy"]) for attack in result.attacks[:-1]
        ]
    else:
        lines = [_Line(f"{name}, for comparison", value) for name, value in other_accuracies(result).items()]
    return [*lines, _Line(f"robust ({attack_label(result)})", result.robust_accuracy)]


def summary_rows(result: Result, split: str | None = None) -> list[list[str]]:
    """The clean accuracy, what the suite measured and the curve, as rows of text with the header first.

    Args:
        split: What the header calls the images, such as `"test"`. By default the result's context says.
    """

    def row(line: _Line, mark: str) -> list[str]:
        low, high = accuracy_interval(line.accuracy, result.samples)
        interval = f"{low:.1%} – {high:.1%}" if line.has_interval else ""
        return [line.label, f"{line.accuracy:.2%}{mark}", interval]

    by_class = result.class_accuracies
    label = min(by_class, key=by_class.__getitem__)
    names = result.context["data"]["classes"] if "data" in result.context else []
    name = class_name(label, names, result.protocol["classes"]) or f"no. {label}"
    worst = _Line(f"worst class ({name})", by_class[label], has_interval=False)
    points = {point["eps"]: point["robust_accuracy"] for point in result.curve}
    if result.distances is not None and not points:
        points = {(eps := result.protocol["limit"] * part / 8): result.accuracy_at(eps) for part in (1, 4, 8)}
    named = "" if curve_label(result) == attack_label(result) else " (curve)"
    curve = [_Line(f"at eps {format_eps(eps)}{named}", accuracy) for eps, accuracy in points.items()]
    rows = [row(_Line("clean", result.clean_accuracy), "")]
    rows += [row(line, SUSPECT_MARK * result.is_suspect) for line in (*_suite_lines(result), worst, *curve)]
    split = split or result.context.get("split")
    images = f"{result.samples:,} {split} images" if split else f"{result.samples:,} images"
    threat = "" if result.eps is None else f", {result.norm} eps {format_eps(result.eps)}"
    draws = result.protocol.get("random_draws")
    accuracy = f"accuracy over {draws} random draws" if draws else "accuracy"
    return [[images + threat, accuracy, "95% interval"], *rows]


def detail_rows(result: Result) -> list[list[str]]:
    """The further table of `fast` or `nares`, with the header first. Other suites have none."""
    rows = []
    if result.suite == "fast" and (stages := result.metrics.get("stages")):
        rows.append(["stage", "images tried", "broken", "passes"])
        for name, stage in stages.items():
            rows.append([name, *(f"{stage[key]:,}" for key in ("tried", "broken", "passes"))])
    elif result.suite == "nares":
        rows.append(["attack", "stable accuracy", "Lipschitz"])
        for name, found in result.metrics.items():
            if "lipschitz" in found:
                lipschitz = "NaN" if found["lipschitz"] is None else f"{found['lipschitz']:.2f}"
                rows.append([name, f"{found['stable_accuracy']:.2%}", lipschitz])
    return rows


def _caption(result: Result) -> str:
    protocol = result.protocol
    attacks = ", ".join(attack["name"] for attack in result.attacks)
    suite = result.suite if attacks in ("", result.suite) else f"{result.suite} ({attacks})"
    threat = "" if result.eps is None else f" at {result.norm} eps {format_eps(result.eps)}"
    doubt = f" {SUSPECT_NOTE}" if result.is_suspect else ""
    return (
        f"Suite {suite}{_aim_label(result)}{threat}, with seed {protocol['seed']}, on {result.samples:,} of "
        f"{protocol['available']:,} images. Weights {protocol['weights_sha256'][:12]}. "
        f"The intervals cover the choice of images, and not the noise of training.{doubt}"
    )


def _html_table(rows: list[list[str]], caption: str = "") -> str:
    return html_table(rows[0], rows[1:], [column > 0 for column in range(len(rows[0]))], caption)
