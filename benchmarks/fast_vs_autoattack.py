"""`fast` beside a reference attack, on our networks, other people's, and masked ones.

The digit networks are trained here, and none from the default seed was used to tune `fast`. Passes
are counted by hooks on the model, one for each image in each forward and each backward.
"""

import argparse
import functools
import json
import logging
import runpy
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import defences
import torch
from lightning import Trainer
from pyautoattack import AutoAttack
from torch import Tensor, nn

import ra_blocks
from lightning_modules import MART, SAT, TRADES
from lightning_modules.data import ImageData, Split, Splits, read_digits, read_folder
from lightning_modules.data.image_files import ImageFiles
from ra_blocks.core.seeds import stratified_sample
from ra_blocks.evaluation.provenance import hardware, versions, weights_hash
from ra_blocks.evaluation.result import SUSPECT_MARK

DRAWS = 20


@dataclass
class Case:
    """One row. `twin` has a hand-made backward pass, and `recorded` is an earlier run of the reference."""

    name: str
    model: nn.Module
    images: Tensor
    labels: Tensor
    threat: dict[str, Any]
    twin: nn.Module | None = None
    is_random: bool = False
    recorded: dict[str, float] | None = None

    @property
    def reference_name(self) -> str:
        return (
            "AutoAttack rand" if self.is_random else "AutoAttack" if self.twin is None else "APGD with BPDA"
        )

    def standing(self, images: Tensor) -> float:
        draws = DRAWS if self.is_random else 1
        with torch.no_grad():
            return sum(int((self.model(images).argmax(1) == self.labels).sum()) for _ in range(draws)) / draws


def side_by_side(split: Split, count: int, seed: int) -> Split:
    left, right = torch.randint(len(split), (2, count), generator=torch.Generator().manual_seed(seed))
    return Split(
        torch.cat([split.take(left), split.take(right)], 3), 10 * split.labels[left] + split.labels[right]
    )


@functools.cache
def digit_network(name: str, seed: int) -> Case:
    splits = read_digits(split_seed=seed)
    spec = ra_blocks.NetworkSpec(depths=(1, 1), widths=(16, 32), stem_width=16, in_chans=1)
    torch.manual_seed(seed)
    if name == "relu":
        layers = [
            nn.Conv2d(1, 16, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
        ]
        method = SAT(nn.Sequential(*layers, nn.Flatten(), nn.Linear(512, 10)), eps=0.2, steps=5)
    elif name == "relu-resnet":
        method = MART(ra_blocks.RaNet(spec.replace(activation="relu", se_ratio=None)), eps=0.15, steps=5)
    elif name == "100-classes":
        train, test = side_by_side(splits.present()["train"], 4000, 0), side_by_side(splits.test, 300, 1)
        splits = Splits(classes=[f"{number:02}" for number in range(100)], train=train, test=test)
        method = SAT(ra_blocks.RaNet(spec, num_classes=100), eps=0.1, steps=3)
    else:
        method = TRADES(ra_blocks.RaNet(spec), eps=0.6, norm="L2", steps=5)
    quiet = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": False,
    }
    trainer = Trainer(
        max_epochs=10 if name == "100-classes" else 20, accelerator="cpu", limit_val_batches=0, **quiet
    )
    trainer.fit(method, ImageData(splits, batch_size=64, seed=seed))
    return Case(name, method.model.eval(), *whole(splits.test), {"eps": method.eps, "norm": method.norm})


def whole(split: Split) -> tuple[Tensor, Tensor]:
    return split[torch.arange(len(split))], split.labels


def from_record(record: dict[str, Any]) -> dict[str, float]:
    return {"standing": sum(record["robust"]), "passes": sum(record["passes"].values())}


def outside_networks(file: Path) -> Iterator[Case]:
    zoo = runpy.run_path(str(file))
    for name in zoo["NAMES"]:
        model, images, labels, eps, norm = zoo["load"](name)
        record = zoo["reference"](name) if "reference" in zoo else None
        rows, recorded = (
            (slice(len(record["robust"])), from_record(record)) if record else (slice(None), None)
        )
        yield Case(name, model, images[rows], labels[rows], {"eps": eps, "norm": norm}, recorded=recorded)


def masked_networks(seed: int) -> Iterator[Case]:
    plain, residual = digit_network("relu", seed), digit_network("relu-resnet", seed)
    calibration = whole(read_digits(split_seed=seed).present()["train"])[0]
    for name, base, (model, twin) in [
        ("8-bit input", plain, defences.preprocessed(plain.model, defences.eight_bits)),
        (
            "sigmoid head",
            plain,
            (nn.Sequential(plain.model, defences.Step(lambda z: 3 * z), nn.Sigmoid()), plain.model),
        ),
        ("MeanSparse", residual, defences.mean_sparse(residual.model, calibration)),
        ("input noise", plain, (defences.with_input_noise(plain.model, 0.1), None)),
    ]:
        yield Case(name, model, base.images, base.labels, base.threat, twin, is_random=twin is None)


def cases(options: argparse.Namespace) -> Iterator[Case]:
    for file in options.outside:
        yield from outside_networks(file)
    yield from (digit_network(name, options.seed) for name in options.digits)
    threat = {"eps": 8 / 255, "norm": "Linf"}
    if options.recorded:
        record = json.loads(options.recorded.with_suffix(".json").read_text())
        files = ImageFiles([options.cifar / name for name in record["files"]], size=32)
        model, split = ra_blocks.load_model(options.recorded), Split(files, torch.tensor(record["labels"]))
        yield Case(options.recorded.stem, model, *whole(split), threat, recorded=from_record(record))
    if options.run:
        test = read_folder(options.cifar, size=32, channels=3).test
        split = test.subset(stratified_sample(test.labels, 150, options.seed), test.origin)
        yield Case(options.run.name, ra_blocks.load_model(options.run), *whole(split), threat)
    if options.masked:
        yield from masked_networks(options.seed)


def counted(model: nn.Module, attack: Callable[[], Any]) -> tuple[Any, int]:
    sizes = []

    def count(_: nn.Module, __: object, output: Tensor) -> None:
        sizes.append(len(output))
        if output.requires_grad:
            output.register_hook(lambda gradient: sizes.append(len(gradient)))

    with model.register_forward_hook(count):
        return attack(), sum(sizes)


def attacked_by_reference(case: Case) -> Tensor:
    model = (case.model if case.twin is None else case.twin).eval().requires_grad_(False)
    attack = AutoAttack(model, seed=0, version="rand" if case.is_random else "standard", **case.threat)
    if case.twin is not None:
        attack.attacks_to_run = ["apgd-ce", "apgd-t"]
    return attack.run_standard_evaluation(case.images, case.labels, batch_size=250)[0]


def reference(case: Case, folder: Path) -> dict[str, float]:
    """It takes nearly all of the time, so its figures are kept for the next run on the same weights."""
    file = (
        folder / f"{case.name}-{len(case.labels)}-{case.threat['eps']:g}-{weights_hash(case.model)[:12]}.json"
    )
    if not file.exists():
        found, passes = counted(case.twin or case.model, lambda: attacked_by_reference(case))
        folder.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps({"standing": case.standing(found), "passes": passes}))
    return json.loads(file.read_text())


def race(case: Case) -> None:
    """Both have the same allocator. `fast` runs before and after, and its slower run counts."""
    ra_blocks.keep_freed_memory()
    seconds = []
    for is_ours in (True, False, True):
        started = time.perf_counter()
        if is_ours:
            standing = float(
                ra_blocks.evaluate(case.model, case.images, case.labels, **case.threat).robust.sum()
            )
        else:
            standing = case.standing(attacked_by_reference(case))
        seconds.append(time.perf_counter() - started)
        print(
            f"{'fast' if is_ours else case.reference_name}: {standing:.0f} stand, {seconds[-1]:.2f} s",
            flush=True,
        )
    print(
        f"{case.name}: {seconds[1] / max(seconds[::2]):.0f} times as fast, on {hardware(torch.device('cpu'))}"
    )


def compare(case: Case, folder: Path) -> dict[str, Any]:
    model, count = case.model.eval().requires_grad_(False), len(case.labels)
    theirs = case.recorded or reference(case, folder)
    result, passes = counted(
        model, lambda: ra_blocks.evaluate(model, case.images, case.labels, **case.threat)
    )
    ours = {"standing": result.robust_accuracy * count, "passes": passes, "warnings": result.warnings}
    cells = [
        case.name,
        "{norm} {eps:.3g}".format(**case.threat),
        count,
        round(result.clean_accuracy * count),
        case.reference_name,
        round(theirs["standing"]),
        f"{round(ours['standing'])}{SUSPECT_MARK * result.is_suspect}",
        f"{theirs['passes'] / passes:.0f}×",
        ", ".join(warning.partition(":")[0] for warning in result.warnings),
    ]
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    return {
        "network": case.name,
        **case.threat,
        "images": count,
        "reference": theirs,
        "fast": ours | result.metrics,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = ("relu", "relu-resnet", "100-classes", "l2")
    parser.add_argument("--digits", nargs="*", choices=kinds, default=kinds)
    parser.add_argument("--seed", type=int, default=11)
    parser.add_argument("--masked", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument(
        "--outside",
        nargs="*",
        type=Path,
        default=[],
        help="Python files with NAMES, and load(name) for (model, images, labels, eps, norm). If there is a "
        "reference(name), it gives AutoAttack's `robust` verdicts on the first images, and `passes` by stage",
    )
    parser.add_argument(
        "--cifar", type=Path, help="CIFAR-10 as {train,test}/<class>/*, for the two options below"
    )
    parser.add_argument(
        "--recorded", type=Path, help="a .pt file with the reference's verdicts in a .json beside it"
    )
    parser.add_argument("--run", type=Path, help="a run trained at 8/255, attacked on 150 images")
    parser.add_argument("--time", metavar="NAME", help="only time both attacks, on the network of this name")
    parser.add_argument("--output", type=Path, default=Path("runs/fast_vs_autoattack.json"))
    options = parser.parse_args()
    for name in ("lightning.pytorch.utilities.rank_zero", "ra_blocks", "auto-attack"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module=r"lightning\.")

    if options.time:
        named = (case for case in cases(options) if case.name == options.time)
        return race(next(named, None) or parser.error(f"No network is called {options.time}."))
    print("| Network | Threat | Images | Clean | Reference | Its count | `fast` | Fewer passes | Warnings |")
    print("|---" * 9 + "|")
    rows = [compare(case, options.output.with_suffix(".references")) for case in cases(options)]
    options.output.parent.mkdir(parents=True, exist_ok=True)
    content = {"hardware": hardware(torch.device("cpu")), "versions": versions(), "rows": rows}
    options.output.write_text(json.dumps(content, indent=1))


if __name__ == "__main__":
    main()
