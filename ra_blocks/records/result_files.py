"""Finding results among files, and reading them and their attacked images for reports and tables."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from ra_blocks.core.arguments import parse_count
from ra_blocks.core.checking import damaged, first_mismatch
from ra_blocks.core.errors import InputError
from ra_blocks.core.files import check_format, read_bytes
from ra_blocks.core.tensor_files import read_tensors
from ra_blocks.core.text import parse_json
from ra_blocks.evaluation.chunks import ADVERSARIAL_FORMAT_VERSION
from ra_blocks.evaluation.result import Result
from ra_blocks.evaluation.schema import (
    Context,
    ModelRecord,
    ValidationAccuracies,
)

_RESULT_OPENING = re.compile(rb'\s*\{\s*"format_version":\s*\d+,\s*"suite":[^{\[]*"clean_accuracy":')
"""How `Result.save` begins a file."""
_RESULT_KEYS = {"format_version", "suite", "attacks", "protocol", "images"}
"""A JSON object with most of these keys is taken for a result, whole or not."""


def _name_classes_by_text(context: Mapping[str, Any]) -> None:
    """A user's data reader may name its classes by numbers."""
    if isinstance(data := context.get("data"), dict) and isinstance(data.get("classes"), list):
        data["classes"] = list(map(str, data["classes"]))


def _load(path: Path) -> Result:
    result = Result.load(path)
    _name_classes_by_text(result.context)
    return result


def _context_fault(context: Mapping[str, Any], *, is_of_a_run: bool) -> str | None:
    """What keeps `context` from being one that `ra` wrote, if anything."""
    if fault := first_mismatch(Context, context, "context"):
        return fault
    model = context.get("model", {})
    if "params" not in model:
        return "it lacks context.model.params"
    if not is_of_a_run:
        return None
    if "spec" in model and "macs" not in model:
        return "it lacks context.model.macs"
    if "training" not in context:
        return "it lacks context.training"
    return first_mismatch(ValidationAccuracies, context["training"]["best_row"], "context.training.best_row")


def read_run_result(path: Path) -> Result:
    """The result of a training run. Its context is known to have `model` and `training`."""
    result = _load(path)
    if fault := _context_fault(result.context, is_of_a_run=True):
        raise damaged(path, fault)
    return result


def _usable_context(own: Mapping[str, Any]) -> Context:
    """What a report can show of a context that the user wrote, where our keys may mean something else."""
    context, model = Context(), ModelRecord()
    for key in ("command", "split", "subject", "transfer_source"):
        if key in own:
            context[key] = str(own[key])
    if isinstance(given := own.get("model"), dict):
        if isinstance(given.get("spec"), dict):
            model["spec"] = given["spec"]
        with suppress(InputError):  # It need not be a count.
            model["params"] = int(parse_count("params", given.get("params")))
    data = own.get("data")
    data = data if isinstance(data, dict) else {"name": data}
    name, classes = data.get("name"), data.get("classes")
    context["data"] = {
        "name": name if isinstance(name, str) else "",
        "origin": "",
        "classes": classes if isinstance(classes, list) else [],
    }
    context["model"] = model
    return context


def read_evaluation(path: Path) -> Result:
    """A result that `ra eval` wrote, or that was saved from Python."""
    result = _load(path)
    if not {"identity", "subject"} <= result.context.keys():
        return dataclasses.replace(result, context=_usable_context(result.context))
    if fault := _context_fault(result.context, is_of_a_run=False):
        raise damaged(path, fault)
    return result


def with_usable_context(result: Result) -> Result:
    """A copy of `result` with a context that reports can trust. It has `training` only if it is a run's."""
    context = json.loads(json.dumps(result.context, default=str, skipkeys=True))  # As its file would hold it.
    _name_classes_by_text(context)
    usable = _usable_context(context) if _context_fault(context, is_of_a_run=True) else cast(Context, context)
    return dataclasses.replace(result, context=usable)


def read_saved_result(path: Path) -> Result:
    """A result that was saved anywhere. If it is a run's, its network and training stay in the context."""
    return with_usable_context(Result.load(path))


def begins_as_result(path: Path) -> bool:
    """Whether `Result.save` wrote this file, whole or not. It reads the opening only, so size is no cost."""
    with suppress(OSError):  # Nothing says that a file which cannot be opened is ours.
        if path.is_file():
            with path.open("rb") as file:
                return bool(_RESULT_OPENING.match(file.read(1024)))
    return False


def _is_other_json(path: Path) -> bool:
    """Whether this is sound JSON about something else, and so neither a result nor the remains of one."""
    try:
        content = parse_json(read_bytes(path))
    except (ValueError, RecursionError):
        return False
    return bool(content) and not (isinstance(content, dict) and len(content.keys() & _RESULT_KEYS) >= 3)


def may_be_result(path: Path) -> bool:
    """Whether a file that lies where `ra` writes results is one, whole or damaged, and not other JSON."""
    return begins_as_result(path) or not _is_other_json(path)


class AdversarialImages(NamedTuple):
    """One file of an evaluation's attacked images. `images` is (N, C, H, W), and the next three are (N,).

    Attributes:
        examples: The clean form of a few of the images, by row, where the file has them.
    """

    images: Tensor
    indices: Tensor
    labels: Tensor
    predictions: Tensor
    examples: dict[int, Tensor]

    def clean(self, rows: Sequence[int]) -> Tensor:
        return torch.stack([self.examples[row] for row in rows]).float()


def _clean_examples(path: Path, content: Mapping[str, Any], images: Tensor) -> dict[int, Tensor]:
    rows, clean = content.get("example_rows"), content.get("clean_examples")
    if rows is None and clean is None:
        return {}
    if not (
        isinstance(rows, Tensor)
        and isinstance(clean, Tensor)
        and rows.dtype == torch.long
        and clean.is_floating_point()
        and rows.ndim == 1
        and clean.shape == (len(rows), *images.shape[1:])
        and all(0 <= row < len(images) for row in rows.tolist())
    ):
        raise damaged(path, "clean_examples does not have an image for each of example_rows")
    return dict(zip(rows.tolist(), clean.detach(), strict=True))


def read_adversarial_images(path: Path) -> AdversarialImages:
    check_format(path, content := read_tensors(path), ADVERSARIAL_FORMAT_VERSION)
    images = content.get("images")
    if not (
        isinstance(images, Tensor) and images.is_floating_point() and images.ndim == 4 and images.numel()
    ):
        raise damaged(path, "images is not a batch of images")
    names = ("indices", "labels", "predictions")
    for name in names:
        column = content.get(name)
        if not (
            isinstance(column, Tensor) and column.dtype == torch.long and column.shape == images.shape[:1]
        ):
            raise damaged(path, f"{name} does not have a whole number for each image")
    indices, labels, predictions = (content[name] for name in names)
    return AdversarialImages(
        images.detach(), indices, labels, predictions, _clean_examples(path, content, images)
    )
