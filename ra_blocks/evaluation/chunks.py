"""Chunks of images: the unit of memory, of resuming and of sharing out among processes."""

import dataclasses
import json
import logging
import math
import time
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ra_blocks.attacks.guard import seed_globally
from ra_blocks.attacks.norms import Threat
from ra_blocks.attacks.objectives import differ, margin
from ra_blocks.core.errors import FileError, InputError
from ra_blocks.core.files import PathLike, check_format
from ra_blocks.core.seeds import derive_seed
from ra_blocks.core.tensor_files import read_tensors, write_tensors
from ra_blocks.core.text import read_json, write_json
from ra_blocks.evaluation.evaluator import Evaluator, RandomEvaluator
from ra_blocks.evaluation.provenance import Counted
from ra_blocks.evaluation.suite import Columns, Conditions, Suite

_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

Part = TypeVar("Part")


def waiting_group() -> Any:
    """A gloo group of all processes, with a timeout of 30 days. NCCL would end a job that waits for long.

    All processes must make the first call at about the same time.
    """
    if dist.group.WORLD not in _groups:
        _groups[dist.group.WORLD] = dist.new_group(backend="gloo", timeout=timedelta(days=30))
    return _groups[dist.group.WORLD]


def wait_for_all() -> None:
    """A barrier in which signal handlers still run, as the one that requeues a job must."""
    arrived, started = dist.barrier(waiting_group(), async_op=True), time.monotonic()
    while not arrived.is_completed():
        time.sleep(min((time.monotonic() - started) / 10, 0.1))
    arrived.wait()


def gathered(part: Part) -> list[Part]:
    """Each process's `part`, by rank. It makes no GPU wait."""
    parts: list[Any] = [None] * dist.get_world_size()
    wait_for_all()
    dist.all_gather_object(parts, part, waiting_group())
    return parts


def even_chunk_size(images: int, largest: int, processes: int) -> int:
    """At most `largest`, and such that every process gets as many chunks, and about as many images."""
    if processes == 1:
        return min(images, largest)
    return math.ceil(images / (processes * math.ceil(images / (processes * largest))))


FORMAT_VERSION = 1


def _without_batch_size(value: Any) -> Any:
    """The batch size may change, so that an evaluation that ran out of memory keeps what it has finished."""
    if not isinstance(value, dict):
        return value
    return {key: _without_batch_size(item) for key, item in value.items() if key != "batch_size"}


class Progress:
    """A folder that belongs to one protocol. With no folder, nothing is kept."""

    def __init__(
        self, folder: PathLike | None, protocol: Mapping[str, Any], chunk_size: int, *, write: bool
    ) -> None:
        self.folder = None if folder is None else Path(folder).expanduser()
        self.chunk_size = chunk_size
        if self.folder is None:
            return
        path, protocol = self.folder / "protocol.json", json.loads(json.dumps(protocol))
        if path.is_file():
            saved = read_json(path)
            check_format(path, saved, FORMAT_VERSION)
            before, now = _without_batch_size(saved["protocol"]), _without_batch_size(protocol)
            if changed := [key for key in now if before.get(key) != now[key]]:
                raise self.refusal(", ".join(changed))
            self.chunk_size = saved["chunk_size"]
        elif write:
            write_json(
                path, {"format_version": FORMAT_VERSION, "chunk_size": chunk_size, "protocol": protocol}
            )

    def refusal(self, changed: str) -> InputError:
        return InputError(
            f"{self.folder} holds part of an evaluation with other {changed}. "
            "Restore them to go on, or remove that folder to start again."
        )

    def load(self, index: int) -> dict[str, Any] | None:
        path = self.folder and self.folder / f"chunk-{index:05}.pt"
        try:
            return read_tensors(path) if path and path.is_file() else None
        except FileError:
            raise
        except InputError as error:
            logging.getLogger("ra_blocks").warning(
                "A part of the saved progress cannot be used, and is measured again. %s", error
            )
            return None

    def save(self, index: int, chunk: Mapping[str, Any]) -> None:
        if self.folder is not None:
            write_tensors(self.folder / f"chunk-{index:05}.pt", chunk)


ADVERSARIAL_FORMAT_VERSION = 1
_EXAMPLES = 4
"""How many clean images are saved with a chunk's attacked ones. All of them would double the file."""


def _referee(
    model: Counted, images: Tensor, labels: Tensor, indices: Tensor, conditions: Conditions
) -> Evaluator:
    seed_globally(derive_seed(conditions.seed, "model", int(indices[0])))  # For models that draw noise.
    seed, batch_size = conditions.seed, conditions.batch_size
    if conditions.draws:
        return RandomEvaluator(
            model, images, labels, seed=seed, batch_size=batch_size, draws=conditions.draws
        )
    return Evaluator(model, images, labels, seed=seed, batch_size=batch_size)


def what_changed(
    chunk: dict[str, Any],
    model: Counted,
    images: Tensor,
    labels: Tensor,
    indices: Tensor,
    conditions: Conditions,
) -> str | None:
    """What has changed since `chunk` was saved, if anything. Edited code can change a model's outputs."""
    referee, saved = _referee(model, images, labels, indices, conditions), chunk["columns"]
    if saved["fingerprint"].tolist() != referee.fingerprints:
        return "images"
    now = margin(referee.logits, labels).cpu()
    # A random model can have a generator of its own, whose draws no seed brings back.
    return "model outputs" if differ(saved["margin"], now, 0.5 if conditions.draws else 1e-3) else None


def _example_rows(referee: Evaluator) -> Tensor:
    """Broken images from all over the chunk, and then others if there are too few."""
    is_broken = (referee.clean & ~referee.standing).cpu()
    broken, others = is_broken.nonzero()[:, 0], (~is_broken).nonzero()[:, 0]
    return torch.cat([broken[:: max(len(broken) // _EXAMPLES, 1)], others])[:_EXAMPLES]


def run_chunk(
    model: Counted,
    images: Tensor,
    labels: Tensor,
    indices: Tensor,
    *,
    suite: Suite,
    conditions: Conditions,
    budgets: Sequence[float],
    adversarial_file: Path | None,
) -> dict[str, Any]:
    started, passes = time.perf_counter(), model.passes
    referee = _referee(model, images, labels, indices, conditions)
    columns = suite.run(referee, conditions, indices)
    columns |= {
        "clean": referee.clean_verdicts(),
        "robust": referee.verdicts(),
        "margin": margin(referee.logits, labels),
    }
    if adversarial_file is not None:
        examples = _example_rows(referee)
        saved = {
            "indices": indices,
            "labels": labels,
            "images": referee.adversarial,
            "predictions": referee.predictions,
            "example_rows": examples,
            "clean_examples": images[examples.to(images.device)],
        }
        write_tensors(
            adversarial_file,
            {"format_version": ADVERSARIAL_FORMAT_VERSION}
            | {name: t.cpu().clone() for name, t in saved.items()},
        )
    columns |= _other_budgets(referee, suite, conditions, indices, budgets)
    columns |= {"not_finite": referee.not_finite, "fingerprint": torch.tensor(referee.fingerprints)}
    return {
        "columns": {name: values.cpu() for name, values in columns.items()},
        "faults": dict(referee.faults),
        "left_out": referee.left_out,
        "passes": model.passes - passes,
        "seconds": time.perf_counter() - started,
    }


def _other_budgets(
    referee: Evaluator, suite: Suite, conditions: Conditions, indices: Tensor, budgets: Sequence[float]
) -> Columns:
    """Go up the budgets. An image broken at one is broken at all larger ones, so no curve rises."""
    main, headline = conditions.threat.eps, referee.verdicts()
    columns, verdicts = {}, referee.clean_verdicts()
    for eps in budgets:
        if eps == main:
            verdicts = headline
        else:
            # What withstood the main budget is not attacked with less, so the headline stays as it is.
            floor = headline if eps < main else torch.zeros_like(headline)
            referee.restart(verdicts > floor)
            suite.run(
                referee, dataclasses.replace(conditions, threat=Threat(eps, conditions.threat.norm)), indices
            )
            verdicts = torch.maximum(torch.minimum(verdicts, referee.verdicts()), floor)
        columns[f"budget/{eps!r}"] = verdicts
    return columns


def merge(chunks: Sequence[dict[str, Any]]) -> dict[str, Any]:
    return {
        "columns": {name: torch.cat([c["columns"][name] for c in chunks]) for name in chunks[0]["columns"]},
        "faults": sum((Counter(chunk["faults"]) for chunk in chunks), Counter[str]()),
        "left_out": {name: why for chunk in chunks for name, why in chunk.get("left_out", {}).items()},
        "passes": sum(chunk["passes"] for chunk in chunks),
        "seconds": sum(chunk["seconds"] for chunk in chunks),
    }
