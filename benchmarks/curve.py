"""`curve` beside the FMN attacks of foolbox and adversarial-library, and a targeted `fast` beside PGD-100.

Each FMN has 100 steps, and is tried with several step sizes. `make bench-curve` installs them, and runs this.
"""

import argparse
import functools
import logging
import math
import sys
import time
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torchattacks
from fast_vs_autoattack import Case, counted, outside_networks
from torch import Tensor

import ra_blocks

ORDERS = {"Linf": math.inf, "L2": 2, "L1": 1}
STEP_SIZES = {"Linf": (3, 10, 30, 100), "L2": (0.3, 1, 3, 10), "L1": (1, 3, 10, 30)}
BUDGETS = 20


class Run(NamedTuple):
    found: Any
    passes: int
    seconds: float


def timed(case: Case, attack: Callable[[], Any]) -> Run:
    started = time.perf_counter()
    return Run(*counted(case.model, attack), time.perf_counter() - started)


def library_fmn(case: Case, step: float) -> Tensor:
    sys.modules.setdefault("visdom", types.SimpleNamespace(Visdom=None))  # Only its plots need that.
    from adv_lib.attacks import fmn

    order, size = ORDERS[case.threat["norm"]], {"\N{GREEK SMALL LETTER ALPHA}_init": step}
    return fmn(case.model, case.images, case.labels, norm=order, steps=100, **size)


def foolbox_fmn(case: Case, step: float) -> Tensor:
    import foolbox

    kind = getattr(foolbox.attacks, f"{case.threat['norm'].replace('inf', 'Inf')}FMNAttack")
    model = foolbox.PyTorchModel(case.model, (0, 1), device="cpu")
    return kind(steps=100, max_stepsize=step).run(model, case.images, case.labels)


def distances(case: Case, attacked: Tensor) -> Tensor:
    sizes = (attacked.detach() - case.images).flatten(1).norm(ORDERS[case.threat["norm"]], dim=1)
    return sizes.masked_fill(case.model(attacked).argmax(1) == case.labels, math.inf)


def compare_curves(case: Case) -> list[object]:
    evaluate = functools.partial(ra_blocks.evaluate, case.model, case.images, case.labels, **case.threat)
    evaluate(suite="pgd", steps=1)  # Neither side pays for loading the kernels.
    ours = timed(case, functools.partial(evaluate, suite="curve"))
    budgets = torch.linspace(0, ours.found.protocol["limit"], BUDGETS + 1)[1:]

    def standing(sizes: Tensor) -> Tensor:
        return (sizes[:, None] > budgets).sum(0)

    best = []  # For each library, the run with the lowest curve.
    for fmn in (library_fmn, foolbox_fmn):
        runs = [timed(case, functools.partial(fmn, case, step)) for step in STEP_SIZES[case.threat["norm"]]]
        runs = [run._replace(found=standing(distances(case, run.found))) for run in runs]
        best.append(min(runs, key=lambda run: int(run.found.sum())))
    excess = standing(ours.found.distances) - torch.minimum(best[0].found, best[1].found)
    return [
        case.recorded["standing"] if case.recorded else "",
        int(ours.found.robust.sum()),
        f"{int(excess.min()):+} to {int(excess.max()):+}",
        f"{ours.passes / min(run.passes for run in best):.2f}",
        f"{ours.seconds / min(run.seconds for run in best):.2f}",
    ]


def compare_targeted(case: Case) -> list[object]:
    """At twice the budget under CIFAR-10's small ones, towards the class after each image's own."""
    eps, norm = case.threat["eps"] * (2 if case.threat["eps"] < 0.2 else 1), case.threat["norm"]
    targets = (case.labels + 1) % case.model(case.images[:1]).shape[1]
    options = {"eps": eps, "norm": norm, "target": targets}
    ours = timed(case, functools.partial(ra_blocks.evaluate, case.model, case.images, case.labels, **options))
    runs = []
    for ratio in (0.025, 0.1, 0.25):
        kind = torchattacks.PGD if norm == "Linf" else torchattacks.PGDL2
        attack = kind(case.model, eps=eps, alpha=ratio * eps, steps=100)
        attack.set_mode_targeted_by_label(quiet=True)
        runs.append(timed(case, functools.partial(attack, case.images, targets)))
    reached = max(int((case.model(run.found).argmax(1) == targets).sum()) for run in runs)
    return [reached, int((~ours.found.robust).sum()), f"{ours.passes / runs[0].passes:.2f}"]


COMPARISONS = {
    "curve": (compare_curves, "AutoAttack leaves | `curve` leaves | More than FMN leaves | Passes | Time"),
    "target": (compare_targeted, "PGD-100 reaches | `fast` reaches | Passes"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=COMPARISONS)
    parser.add_argument("outside", type=Path, help="a Python file of networks, as for fast_vs_autoattack.py")
    parser.add_argument("--only", default="", help="a part of the networks' names")
    options = parser.parse_args()
    logging.getLogger("ra_blocks").setLevel(logging.ERROR)
    ra_blocks.keep_freed_memory()
    compare, header = COMPARISONS[options.what]
    print(f"| Network | Images | {header} |\n|---|" + "--:|" * (header.count("|") + 2))
    for case in outside_networks(options.outside):
        if options.only in case.name:
            torch.manual_seed(0)
            case.model.requires_grad_(False)
            print("|", " | ".join(map(str, [case.name, len(case.labels), *compare(case)])), "|", flush=True)


if __name__ == "__main__":
    main()
