"""Chunks of images: the unit of memory, of resuming and of sharing out among processes."""

import functools
import json
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypedDict, cast

import torch
from torch import Tensor

from ra_blocks.attacks.aims import Aim, aimed
from ra_blocks.attacks.fast import StageLog
from ra_blocks.attacks.norms import NarrowedThreat, Threat
from ra_blocks.attacks.objectives import margin
from ra_blocks.core.devices import is_accelerator
from ra_blocks.core.distributed import gathered
from ra_blocks.core.errors import FileError, InputError
from ra_blocks.core.files import PathLike, check_format
from ra_blocks.core.guard import differ, seed_globally
from ra_blocks.core.migrations import migrate_chunk, successor_folder
from ra_blocks.core.seeds import derive_seed
from ra_blocks.core.tensor_files import read_tensors, write_tensors
from ra_blocks.core.text import read_json, write_json
from ra_blocks.evaluation import png_files
from ra_blocks.evaluation.distances import find_distances
from ra_blocks.evaluation.evaluator import Evaluator, RandomEvaluator
from ra_blocks.evaluation.inputs import Sample
from ra_blocks.evaluation.schema import Request
from ra_blocks.evaluation.suite import Columns, Conditions, Suite
from ra_blocks.evaluation.wrappers import Counted

PROGRESS_FORMAT_VERSION = ADVERSARIAL_FORMAT_VERSION = 1
BATCHES_PER_CHUNK = 4
POOLED_VALUES = 2**24
"""The pixel values in a chunk of a suite that pools its images. That is 5,461 of CIFAR's."""
_EXAMPLES = 4
"""How many clean images are saved with a chunk's attacked ones. All of them would double the file."""


@dataclass(frozen=True)
class Plan:
    """What one evaluation measures, once its arguments are checked and its model has been tried.

    Attributes:
        name: The suite's.
        rank, processes: This process's number, and how many share the work.
        attacks, request: The settings of each attack and of the whole, as the result records them.
        aim: The targets and masks of the sample's images.
    """

    name: str
    suite: Suite
    conditions: Conditions
    model: Counted
    device: torch.device
    sample: Sample
    attacks: dict[str, dict[str, Any]]
    request: Request
    rank: int
    processes: int
    aim: Aim
    saves_png: bool

    def load(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return self.sample.load(rows, self.device)


class Chunk(TypedDict):
    """What a suite found on some images, as saved progress holds it.

    Attributes:
        faults: How many images each attack returned outside the budget.
        left_out: The error of each attack that could not run.
    """

    columns: Columns
    faults: dict[str, int]
    left_out: dict[str, str]
    passes: int
    seconds: float


def even_chunk_size(images: int, largest: int, processes: int) -> int:
    """At most `largest`, and such that every process gets as many chunks, and about as many images."""
    if processes == 1:
        return min(images, largest)
    return math.ceil(images / (processes * math.ceil(images / (processes * largest))))


def _chunk_size(plan: Plan) -> int:
    largest = BATCHES_PER_CHUNK * plan.conditions.batch_size
    if plan.suite.pools_images and is_accelerator(plan.device):
        largest = max(largest, POOLED_VALUES // math.prod(plan.request["image_shape"]))
    return even_chunk_size(len(plan.sample), largest, plan.processes)


def _evaluator(plan: Plan, rows: Tensor, target: int | None = None, mask: Tensor | None = None) -> Evaluator:
    seed, batch_size, draws = plan.conditions.seed, plan.conditions.batch_size, plan.conditions.draws
    images, labels = plan.load(rows)
    # For a model that draws noise.
    seed_globally(derive_seed(seed, "model", int(plan.sample.indices[rows[0]])))
    model, labels = aimed(plan.model, images, labels, target)
    kind = functools.partial(RandomEvaluator, draws=draws) if draws else Evaluator
    evaluator = kind(model, images, labels, seed=seed, batch_size=batch_size)
    evaluator.mask = mask
    return evaluator


def _attack(plan: Plan, evaluator: Evaluator, indices: Tensor, keeps_images: bool) -> Chunk:
    """Run the suite on images that share a target and a mask."""
    conditions = plan.conditions
    columns = plan.suite.run(evaluator, conditions, indices)
    columns["robust"] = evaluator.robust_scores()
    if keeps_images:
        columns |= {"images": evaluator.adversarial, "predictions": evaluator.predictions}
    if plan.saves_png:
        threat = NarrowedThreat(conditions.threat.eps, conditions.threat.norm, evaluator.mask)
        columns["pixels"], columns["png/kept"] = png_files.to_8_bits(evaluator, threat)
        columns["png/lost"] = evaluator.clean & ~evaluator.robust & ~columns["png/kept"]
    if conditions.limit is not None and "distance" not in columns:
        columns["distance"] = find_distances(evaluator, conditions, StageLog())[0]
    for eps in plan.request["budgets"] if conditions.draws else ():  # A random model has no distances.
        if eps != conditions.threat.eps:
            evaluator.restart()
            plan.suite.run(
                evaluator, replace(conditions, threat=Threat(eps, conditions.threat.norm)), indices
            )
            columns[f"budget/{eps!r}"] = evaluator.robust_scores()
    columns = {
        name: values.cpu() for name, values in (columns | {"not_finite": evaluator.not_finite}).items()
    }
    return Chunk(
        columns=columns,
        faults=dict(evaluator.outside_budget),
        left_out=evaluator.left_out,
        passes=0,
        seconds=0,
    )


def run_chunk(plan: Plan, rows: Tensor, adversarial_file: Path | None) -> Chunk:
    started, passes, indices = time.perf_counter(), plan.model.counter.passes, plan.sample.indices[rows]
    evaluator, saves = _evaluator(plan, rows), adversarial_file is not None
    if plan.aim:
        groups = list(plan.aim[rows].groups(len(rows), plan.device))
        chunk = _merge(
            [
                _attack(plan, _evaluator(plan, rows[own], goal, mask), indices[own], saves)
                for own, goal, mask in groups
            ]
        )
        order = torch.cat([own for own, *_ in groups]).argsort()
        chunk["columns"] = {name: values[order] for name, values in chunk["columns"].items()}
    else:
        chunk = _attack(plan, evaluator, indices, saves)
    columns = chunk["columns"]
    columns |= {
        "clean": evaluator.clean_scores().cpu(),
        "margin": margin(evaluator.logits, evaluator.labels).cpu(),
        "fingerprint": torch.tensor(evaluator.fingerprints),
    }
    if adversarial_file is not None:
        images, predictions = columns.pop("images"), columns.pop("predictions")
        if plan.aim.targets is not None:  # So far they say only whether the target was reached.
            predictions = evaluator.classify(images.to(plan.device)).argmax(1)
        is_broken = (columns["clean"] > 0) & ~(columns["robust"] > 0)
        _save_adversarial(adversarial_file, evaluator, indices, images, predictions, is_broken)
        if plan.saves_png:
            png_files.write_images(
                adversarial_file.parent, indices, pixels := columns.pop("pixels"), columns["png/kept"]
            )
            columns["png/answer"] = evaluator.classify(pixels.to(plan.device) / 255).argmax(1).cpu()
    return chunk | {"passes": plan.model.counter.passes - passes, "seconds": time.perf_counter() - started}


def _save_adversarial(
    file: Path, evaluator: Evaluator, indices: Tensor, images: Tensor, predictions: Tensor, is_broken: Tensor
) -> None:
    broken, others = is_broken.nonzero()[:, 0], (~is_broken).nonzero()[:, 0]
    # Broken images from all over the chunk, and then others if there are too few.
    examples = torch.cat([broken[:: max(len(broken) // _EXAMPLES, 1)], others])[:_EXAMPLES]
    tensors = {
        "indices": indices,
        "labels": evaluator.labels,
        "images": images,
        "predictions": predictions,
        "example_rows": examples,
        "clean_examples": evaluator.images[examples.to(evaluator.images.device)],
    }
    copies = {name: tensor.cpu().clone() for name, tensor in tensors.items()}
    write_tensors(file, {"format_version": ADVERSARIAL_FORMAT_VERSION, **copies})


def _merge(chunks: Sequence[Chunk]) -> Chunk:
    return Chunk(
        columns={name: torch.cat([c["columns"][name] for c in chunks]) for name in chunks[0]["columns"]},
        faults=sum((Counter(chunk["faults"]) for chunk in chunks), Counter[str]()),
        left_out={name: why for chunk in chunks for name, why in chunk["left_out"].items()},
        passes=sum(chunk["passes"] for chunk in chunks),
        seconds=sum(chunk["seconds"] for chunk in chunks),
    )


def _without_batch_size(value: Any) -> Any:
    """The batch size may change, so that an evaluation that ran out of memory keeps what it has finished."""
    if not isinstance(value, dict):
        return value
    return {key: _without_batch_size(item) for key, item in value.items() if key != "batch_size"}


class Progress:
    """The finished chunks of one plan, kept so that a killed evaluation can go on.

    Args:
        folder: With `None`, nothing is kept.
        saves_images: Whether attacked images are saved, which the finished chunks must then have done too.

    Attributes:
        chunk_size: The images in a chunk. An evaluation that was begun keeps its own.
    """

    def __init__(self, folder: PathLike | None, plan: Plan, *, saves_images: bool) -> None:
        self.folder = None if folder is None else Path(folder).expanduser()
        self.plan, self.chunk_size = plan, _chunk_size(plan)
        if self.folder is None:
            return
        if (saved := self._saved()) and (successor := successor_folder(saved["protocol"])):
            self.folder /= successor
            saved = self._saved()
        protocol = self._protocol(saves_images)
        if saved:
            before, now = _without_batch_size(saved["protocol"]), _without_batch_size(protocol)
            if changed := [key for key in (*now, "target", "mask") if before.get(key) != now.get(key)]:
                raise self._refusal(", ".join(dict.fromkeys(changed)))
            self.chunk_size = saved["chunk_size"]
        elif plan.rank == 0:
            described = {"chunk_size": self.chunk_size, "protocol": protocol}
            write_json(
                self.folder / "protocol.json", {"format_version": PROGRESS_FORMAT_VERSION, **described}
            )

    def _saved(self) -> dict[str, Any] | None:
        if self.folder is None or not (path := self.folder / "protocol.json").is_file():
            return None
        check_format(path, saved := read_json(path), PROGRESS_FORMAT_VERSION)
        return saved

    def _protocol(self, saves_images: bool) -> dict[str, Any]:
        """All that the chunks depend on, as JSON holds it."""
        plan, conditions = self.plan, self.plan.conditions
        protocol = {
            "suite": plan.name,
            "eps": conditions.threat.eps,
            "norm": conditions.threat.norm,
            "samples": len(plan.sample),
            "attacks": plan.attacks,
            **plan.request,
            "adversarial_dir": "png" if plan.saves_png else saves_images,
            "random_draws": conditions.draws,
            "full_checks": (plan.suite.looks_past_masking and conditions.checks == "full") or None,
        }
        return json.loads(json.dumps(protocol))

    def _refusal(self, changed: str) -> InputError:
        return InputError(
            f"{self.folder} holds part of an evaluation with other {changed}. "
            "Restore them to go on, or remove that folder to start again."
        )

    def load(self, index: int, rows: Tensor) -> Chunk | None:
        """The finished chunk of this `index`, if there is one. It must fit `rows` of the sample still."""
        if self.folder is None or not (path := self.folder / f"chunk-{index:05}.pt").is_file():
            return None
        try:
            chunk = cast(Chunk, migrate_chunk(read_tensors(path)))
        except FileError:
            raise
        except InputError:  # A damaged chunk is measured again.
            return None
        evaluator, saved = _evaluator(self.plan, rows), chunk["columns"]
        if saved["fingerprint"].tolist() != evaluator.fingerprints:
            raise self._refusal("images")
        # Edited code can change a model's outputs. A random model can have a generator of its own, whose
        # draws no seed brings back.
        tolerance = 0.5 if self.plan.conditions.draws else 1e-3
        if differ(saved["margin"], margin(evaluator.logits, evaluator.labels).cpu(), tolerance):
            raise self._refusal("model outputs")
        return chunk

    def save(self, index: int, chunk: Chunk) -> None:
        if self.folder is not None:
            write_tensors(self.folder / f"chunk-{index:05}.pt", chunk)


def run_chunks(
    plan: Plan,
    progress: Progress,
    adversarial_dir: PathLike | None,
    on_progress: Callable[[float], None] | None,
) -> Chunk:
    """Run this process's chunks, but for those that are finished, and join the chunks of all processes."""
    counter, done = plan.model.counter, dict[int, Chunk]()
    passes, every = counter.passes, list(enumerate(torch.arange(len(plan.sample)).split(progress.chunk_size)))
    mine = every[plan.rank :: plan.processes]
    for index, rows in mine:
        if (chunk := progress.load(index, rows)) is None:
            if on_progress:
                on_progress(len(done) / len(mine))
            file = None if adversarial_dir is None else Path(adversarial_dir) / f"{index:05}.pt"
            progress.save(index, chunk := run_chunk(plan, rows, file))
        done[index] = chunk
    for part in gathered(done) if plan.processes > 1 else ():
        done |= part
    found = _merge([done[index] for index in sorted(done)])
    counter.passes = passes + found["passes"]  # Whoever ran a chunk, and whenever, it counts once.
    return found
