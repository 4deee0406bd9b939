"""One chunk of images through a suite: the unit of memory, of resuming and of sharing out."""

import dataclasses
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ra_blocks.attacks.guard import seed_globally
from ra_blocks.attacks.objectives import differ, margin
from ra_blocks.attacks.threat import Threat
from ra_blocks.core.seeds import derive_seed
from ra_blocks.core.tensor_files import write_tensors
from ra_blocks.evaluation.provenance import Counted
from ra_blocks.evaluation.randomness import RandomReferee
from ra_blocks.evaluation.referee import Referee
from ra_blocks.evaluation.suite import Columns, Conditions, Suite

ADVERSARIAL_FORMAT_VERSION = 1
_EXAMPLES = 4
"""How many clean images are saved with a chunk's attacked ones. All of them would double the file."""


def _referee(
    model: Counted, images: Tensor, labels: Tensor, indices: Tensor, conditions: Conditions
) -> Referee:
    seed_globally(derive_seed(conditions.seed, "model", int(indices[0])))  # For models that draw noise.
    seed, batch_size = conditions.seed, conditions.batch_size
    if conditions.draws:
        return RandomReferee(model, images, labels, seed=seed, batch_size=batch_size, draws=conditions.draws)
    return Referee(model, images, labels, seed=seed, batch_size=batch_size)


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


def _example_rows(referee: Referee) -> Tensor:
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
    referee: Referee, suite: Suite, conditions: Conditions, indices: Tensor, budgets: Sequence[float]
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
