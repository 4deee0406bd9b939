"""Accuracy on CIFAR-10-C and CIFAR-100-C (Hendrycks and Dietterich 2019)."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ra_blocks.core.arguments import check_choice
from ra_blocks.core.errors import InputError, MissingFileError
from ra_blocks.core.files import as_stored
from ra_blocks.core.tensor_files import read_array
from ra_blocks.evaluation.evaluator import Evaluator
from ra_blocks.evaluation.result import Result, share
from ra_blocks.evaluation.suite import AFTER, Columns, Conditions, Suite

GROUPS = {
    "noise": ("gaussian_noise", "shot_noise", "impulse_noise", "speckle_noise"),
    "blur": ("defocus_blur", "glass_blur", "motion_blur", "zoom_blur", "gaussian_blur"),
    "weather": ("snow", "frost", "fog", "brightness", "spatter"),
    "digital": ("contrast", "elastic_transform", "pixelate", "jpeg_compression", "saturate"),
}
EXTRA_TYPES = ("speckle_noise", "gaussian_blur", "spatter", "saturate")
ALL_TYPES = tuple(name for names in GROUPS.values() for name in names)
STANDARD_TYPES = tuple(name for name in ALL_TYPES if name not in EXTRA_TYPES)
SEVERITIES = range(1, 6)


def _folders(root: object) -> list[Path]:
    """The sets in `root`: the folder itself, or those that were unpacked there."""
    top = as_stored(Path(str(root)).expanduser())
    found = [f for f in (top, top / "CIFAR-10-C", top / "CIFAR-100-C") if (f / "labels.npy").is_file()]
    return found or [top]


@dataclass(frozen=True)
class CorruptionsSuite(Suite):
    """The robust accuracy is the mean over the 15 standard types and 5 severities, as in RobustBench.

    The share of images that are correct under every corruption is the metric `correct_under_all`.

    Attributes:
        root: The folder with `labels.npy` and one `<type>.npy` for each corruption, or the folder that it
            was unpacked in.
        types: `"all"` for NARes's 19, or `"standard"` for RobustBench's 15.
    """

    can_aim = has_budget = is_probed = False

    root: str | None = None
    types: str = "all"

    def __post_init__(self) -> None:
        if self.root is None:
            raise InputError("The corruptions suite needs root=DIR, the unpacked CIFAR-10-C or CIFAR-100-C.")
        check_choice("types", self.types, ("all", "standard"))
        object.__setattr__(self, "root", str(self.root))
        self._choose(_folders(self.root)[0])

    def _choose(self, folder: Path) -> None:
        vars(self)["_folder"] = folder
        for name in ("labels", *self.names):
            if not self._path(name).is_file():
                remedy = (
                    " Or use types=standard, the 15 that RobustBench uses." if name in EXTRA_TYPES else ""
                )
                raise MissingFileError(
                    f"{self._path(name)} is missing. Unpack the whole of CIFAR-10-C or -100-C there.{remedy}"
                )

    @property
    def names(self) -> tuple[str, ...]:
        return ALL_TYPES if self.types == "all" else STANDARD_TYPES

    def _path(self, name: str) -> Path:
        return Path(vars(self)["_folder"], f"{name}.npy")

    def prepare(self, labels: Tensor, image_shape: torch.Size) -> None:
        # Where both sets lie side by side, the labels tell which is meant.
        for folder in _folders(self.root):
            stored = read_array(folder / "labels.npy")
            count, left_over = divmod(len(stored), len(SEVERITIES))
            if not left_over and np.array_equal(stored[:count][: len(labels)], labels.numpy()):
                self._choose(folder)
                break
        else:
            raise InputError(
                f"The labels in {self._path('labels')} are not those of the clean images. Evaluate on the "
                "test set that was corrupted, in its published order, such as data=cifar10 for CIFAR-10-C."
            )
        expected = (len(stored), *image_shape[1:], image_shape[0])
        for name in self.names:
            if (images := read_array(self._path(name))).shape != expected or images.dtype != np.uint8:
                raise InputError(
                    f"{self._path(name)} holds {images.dtype} {images.shape}, not uint8 {expected}."
                )

    def run(self, evaluator: Evaluator, conditions: Conditions, indices: Tensor) -> Columns:
        columns = {}
        for name in self.names:
            stored = read_array(self._path(name))
            count = len(stored) // len(SEVERITIES)
            for severity in SEVERITIES:
                block = torch.from_numpy(stored[indices.numpy() + (severity - 1) * count])
                images = block.permute(0, 3, 1, 2).contiguous().to(evaluator.images) / 255
                columns[f"correct/{name}/{severity}"] = evaluator.score_corrupted(images)
        return columns | {AFTER + "corruptions": evaluator.robust_scores()}

    def _mean_scores(self, columns: Columns) -> Tensor:
        standard = [columns[f"correct/{name}/{level}"] for name in STANDARD_TYPES for level in SEVERITIES]
        return torch.stack(standard).double().mean(0)

    def metrics(self, columns: Columns) -> dict[str, Any]:
        table = {
            n: [float(columns[f"correct/{n}/{s}"].double().mean()) for s in SEVERITIES] for n in self.names
        }
        by_type = {name: fmean(row) for name, row in table.items()}
        means = {"mean_15": fmean(by_type[name] for name in STANDARD_TYPES)}
        if self.types == "all":
            means["mean_19"] = fmean(by_type.values())
        return means | {
            "correct_under_all": share(columns["robust"]),
            "by_group": {g: fmean(by_type[n] for n in names if n in by_type) for g, names in GROUPS.items()},
            "by_severity": {str(s): fmean(row[s - 1] for row in table.values()) for s in SEVERITIES},
            "by_type": by_type,
            "by_type_and_severity": table,
        }


def corrupted_examples(result: Result) -> dict[str, np.ndarray]:
    """The result's first image at each severity of one type in each group, while the files are there."""
    indices, shown = result.indices.numpy(), [types[0] for types in GROUPS.values()]
    with suppress(InputError):
        for folder in _folders(result.protocol["options"].get("root")):
            labels = read_array(folder / "labels.npy")
            count = len(labels) // len(SEVERITIES)
            if indices.max() < count and np.array_equal(labels[indices], result.labels):
                rows = [indices[0] + (severity - 1) * count for severity in SEVERITIES]
                return {name: read_array(folder / f"{name}.npy")[rows] for name in shown}
    return {}
