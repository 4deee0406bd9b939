"""The types of a `Result`'s parts. pydantic checks a file against them when it is read."""

from typing import Annotated, Any, NamedTuple, NotRequired

from annotated_types import Ge, Len
from typing_extensions import TypedDict  # Before Python 3.12, pydantic refuses the one in typing.

from ra_blocks.core.checking import Accuracy, Count, Finite

COMPARISON = "pgd-20"
"""The entry of a run's `Result.metrics` that holds PGD-20 beside the suite's own accuracy."""


class CodedWarning(NamedTuple):
    """A warning for a result. Programs go by its `code`, so that its `text` is free to change."""

    code: str
    text: str


class AttackRecord(TypedDict):
    """One attack of a suite, and the accuracy that was left after it."""

    name: str
    robust_accuracy: Accuracy
    settings: dict[str, Any]


class CurvePoint(TypedDict):
    """The accuracy at one budget. `robust` has a digit for each image, which is 1 if it is robust."""

    eps: Finite
    robust_accuracy: Accuracy
    robust: str


class AttackMetrics(TypedDict, total=False):
    robust_accuracy: Accuracy | None
    stable_accuracy: Accuracy | None
    lipschitz: Finite | None


class CorruptionMetrics(TypedDict):
    mean_15: Accuracy
    mean_19: NotRequired[Accuracy]
    correct_under_all: NotRequired[Accuracy]
    by_group: NotRequired[dict[str, Accuracy]]
    by_severity: NotRequired[dict[str, Accuracy]]
    by_type_and_severity: dict[str, Annotated[list[Accuracy], Len(5, 5)]]


class StageRecord(TypedDict):
    """One stage of `fast`: the images that it tried and broke, and the passes that it took."""

    tried: Count
    broken: Count
    passes: Count


PlainMetrics = TypedDict("PlainMetrics", {"pgd-20": AttackMetrics}, total=False)


class FastMetrics(PlainMetrics, total=False):
    stages: dict[str, StageRecord]


METRICS: dict[str, Any] = {
    "fast": FastMetrics,
    "curve": FastMetrics,
    "nares": dict[str, AttackMetrics],
    "corruptions": CorruptionMetrics,
}
"""The type of `Result.metrics` by suite. Any other suite has `PlainMetrics`."""


class Request(TypedDict):
    """The part of a protocol that is known before any attack runs. `options` are the suite's own."""

    options: dict[str, Any]
    budgets: list[float]
    seed: int
    batch_size: int
    sampling: str
    sampling_seed: int
    available: int
    classes: int
    image_shape: list[int]
    weights_sha256: str
    labels_sha256: str
    limit: NotRequired[Finite]  # Of the distances.
    target: NotRequired[int | str]  # The class, or a checksum if it differs among the images.
    mask: NotRequired[str]  # A checksum.


class SavedFiles(TypedDict):
    """How many of the attack's successes are in PNG files, and how many could not be kept in 8 bits."""

    written: Count
    lost: Count


class ProtocolRecord(Request):
    """Everything besides the attacks that an accuracy depends on."""

    images_sha256: str
    checks: str
    random_draws: NotRequired[int]  # Of a random model.
    left_out: NotRequired[list[str]]  # The attacks that could not run.
    chunk_size: int
    processes: int
    hardware: str
    versions: dict[str, str]


class DataRecord(TypedDict):
    """`name` has no path in it, and `origin` says where the images were read.

    `classes` are in the model's order, so that a result's labels index them.
    """

    name: str
    origin: str
    classes: list[str]


ModelRecord = TypedDict(
    "ModelRecord",
    {
        "kind": str,  # spec, timm, timm_network or custom.
        "name": str,
        "params": Count,
        "macs": Count,
        "wd_ratio": Finite | None,
        "retrofit": list[dict[str, Any]],
        # Of a network with a spec.
        "spec": dict[str, Any],
        "global_pool": str,
        "subclass": str,
        "structure": str,
        # Of a timm model.
        "args": dict[str, Any],
        "input_size": list[int],
        "mean": list[float],
        "std": list[float],
        # Of a custom network.
        "class": str,
        "layers": dict[str, int],
        "file_sha256": str,
    },
    total=False,
)


class ValidationAccuracies(TypedDict, total=False):
    """The part of an epoch's metrics that reports show. The others may be NaN."""

    val_clean_accuracy: Finite
    val_robust_accuracy: Finite


class TrainingRecord(TypedDict):
    """How the weights were trained. `best_epoch` counts from 0, and `best_row` is its row of metrics."""

    method: str
    eps: float
    norm: str
    seed: int
    epochs: int
    stopped_early: bool
    monitor: NotRequired[str]
    best_epoch: Count
    best_row: dict[str, float]
    seconds: Finite
    # Of training alone, without validation. Both are null for a run that was begun before they were counted.
    training_seconds: NotRequired[float | None]
    passes: NotRequired[Count | None]
    batch_size: int
    per_device_batch_size: int
    processes: int
    hardware: str
    precision: NotRequired[str]
    events: NotRequired[list[str]]  # What happened to the run, such as going on with other devices.


class Context(TypedDict, total=False):
    """What `ra` adds to a result. A run has `training`, and `ra eval` has `identity` and the rest."""

    command: str
    overrides: list[str]  # Those in a run's command.
    split: str
    data: DataRecord
    model: ModelRecord
    training: TrainingRecord
    identity: str
    subject: str
    transfer_source: str  # As it was typed.
    logits: list[list[float]]  # Of a few images, to tell whether the model has changed since.


class ImageRecords(TypedDict):
    """An entry for each image. `clean` and `robust` have a digit, which is 1 where it is correct."""

    clean: str
    robust: str
    indices: list[Count]
    labels: list[Count]
    distances: NotRequired[list[Annotated[Finite, Ge(0)] | None]]  # `None` is infinity.
    clean_shares: NotRequired[list[Accuracy]]
    robust_shares: NotRequired[list[Accuracy]]
