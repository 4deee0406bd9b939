"""`fast` and `aa-compact` beside the reference AutoAttack: images left standing, and passes.

The digit networks are trained here, and none from the default seed was used to tune `fast`. Passes
are counted by hooks on the model, one for each image in each forward and each backward.
"""

import argparse
import json
import logging
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer
from pyautoattack import AutoAttack
from torch import Tensor, nn

import ra_blocks
from lightning_modules import MART, SAT, TRADES
from lightning_modules.data import ImageData, Split, Splits, read_digits, read_folder
from lightning_modules.data.image_files import ImageFiles
from ra_blocks.evaluation.provenance import hardware, versions
from ra_blocks.sampling import stratified_sample


def side_by_side(split: Split, count: int, seed: int) -> Split:
    left, right = torch.randint(len(split), (2, count), generator=torch.Generator().manual_seed(seed))
    return Split(
        torch.cat([split.take(left), split.take(right)], 3), 10 * split.labels[left] + split.labels[right]
    )


def digit_network(name: str, seed: int) -> tuple[nn.Module, Split, dict[str, Any]]:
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
    return method.model, splits.test, {"eps": method.eps, "norm": method.norm}


def counted(model: nn.Module, attack: Callable[[], Tensor]) -> dict[str, float]:
    sizes = []

    def count(_: nn.Module, __: object, output: Tensor) -> None:
        sizes.append(len(output))
        if output.requires_grad:
            output.register_hook(lambda gradient: sizes.append(len(gradient)))

    with model.register_forward_hook(count):
        started = time.perf_counter()
        standing = attack()
    return {
        "standing": int(standing.sum()),
        "passes": sum(sizes),
        "seconds": round(time.perf_counter() - started, 1),
    }


def compare(
    name: str, model: nn.Module, split: Split, threat: dict[str, Any], recorded: Any = None
) -> dict[str, Any]:
    images, labels = split[torch.arange(len(split))], split.labels
    model.eval().requires_grad_(False)

    def reference() -> Tensor:
        return (
            AutoAttack(model, seed=0, **threat).run_standard_evaluation(images, labels, batch_size=250)[1]
            == labels
        )

    row = {
        "network": name,
        **threat,
        "images": len(labels),
        "clean": int((model(images).argmax(1) == labels).sum()),
    }
    row["autoattack"] = recorded or counted(model, reference)
    for suite in ("fast", "aa-compact"):
        row[suite] = counted(
            model, lambda s=suite: ra_blocks.evaluate(model, images, labels, suite=s, **threat).robust
        )
    cells = [f"{row[suite]['standing']:>11}" for suite in ("autoattack", "aa-compact", "fast")]
    saving = row["autoattack"]["passes"] / row["fast"]["passes"]
    print(f"{name:<14}{row['images']:>7}{row['clean']:>7}{''.join(cells)}{saving:>13.0f}×", flush=True)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = ("relu", "relu-resnet", "100-classes", "l2")
    parser.add_argument("--digits", nargs="*", choices=kinds, default=kinds)
    parser.add_argument("--seed", type=int, default=11)
    parser.add_argument(
        "--cifar", type=Path, help="CIFAR-10 as {train,test}/<class>/*, for the two options below"
    )
    parser.add_argument(
        "--recorded", type=Path, help="a .pt file with the reference's verdicts in a .json beside it"
    )
    parser.add_argument("--run", type=Path, help="a run trained at 8/255, attacked on 150 images")
    parser.add_argument("--output", type=Path, default=Path("runs/fast_vs_autoattack.json"))
    options = parser.parse_args()
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module=r"lightning\.")

    print(f"{'network':<14}{'images':>7}{'clean':>7} autoattack aa-compact       fast  fewer passes")
    rows = [compare(name, *digit_network(name, options.seed)) for name in options.digits]
    threat = {"eps": 8 / 255, "norm": "Linf"}
    if options.recorded:
        record = json.loads(options.recorded.with_suffix(".json").read_text())
        split = Split(
            ImageFiles([options.cifar / name for name in record["files"]], size=32),
            torch.tensor(record["labels"]),
        )
        recorded = {"standing": sum(record["robust"]), "passes": sum(record["passes"].values())}
        rows.append(
            compare(options.recorded.stem, ra_blocks.load_model(options.recorded), split, threat, recorded)
        )
    if options.run:
        test = read_folder(options.cifar, size=32, channels=3).test
        split = test.subset(stratified_sample(test.labels, 150, options.seed), test.origin)
        rows.append(compare(options.run.name, ra_blocks.load_model(options.run), split, threat))
    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.output.write_text(
        json.dumps(
            {"hardware": hardware(torch.device("cpu")), "versions": versions(), "rows": rows}, indent=1
        )
    )


if __name__ == "__main__":
    main()
