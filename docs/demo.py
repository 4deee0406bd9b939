"""Train a natural and a robust network on digits, compare them, and draw what an attack does to each."""

import argparse
import sys
from pathlib import Path

import torch
from matplotlib.figure import Figure

import ra_blocks
from lightning_modules.cli import main as ra
from lightning_modules.data import read_digits
from ra_blocks.attacks import PGD

EPS = 0.15
METHODS = {"natural": "natural", "robust": "sat"}


def draw(runs: dict[str, Path], path: Path) -> None:
    test = read_digits().test
    rows = torch.stack([(test.labels == digit).nonzero()[0, 0] for digit in range(10)])
    images, labels = test[rows], test.labels[rows]
    figure = Figure(figsize=(8.4, 4.5), layout="constrained")
    for panel, (name, run) in zip(figure.subfigures(len(runs)), runs.items(), strict=True):
        model = ra_blocks.load_model(run)
        attacked = PGD(EPS)(model, images, labels, generator=torch.Generator().manual_seed(0))
        panel.suptitle(f"The {name} network's answers", x=0.01, ha="left", fontweight="bold")
        batches = {"clean": images, "attacked": attacked}
        for axes, (kind, batch) in zip(panel.subplots(2, 10), batches.items(), strict=True):
            for cell, image, label, answer in zip(axes, batch, labels, model(batch).argmax(1), strict=True):
                cell.imshow(image[0], cmap="gray_r", vmin=0, vmax=1)
                cell.set(xticks=[], yticks=[])
                mark, colour = ("✓", "#1a7f37") if answer == label else ("✗", "#cf222e")
                cell.set_xlabel(f"{answer} {mark}", color=colour, labelpad=1)
            axes[0].set_ylabel(kind)
    figure.savefig(path, dpi=110)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("runs/demo"))
    parser.add_argument("overrides", nargs="*", help="for both `ra train` commands")
    options = parser.parse_args()
    runs = {name: options.output / name for name in METHODS}
    for name, run in runs.items():
        if status := ra(
            ["train", f"method={METHODS[name]}", f"eps={EPS}", f"output_dir={run}", *options.overrides]
        ):
            return status
        print()

    results = [ra_blocks.Result.load(run / "result.json") for run in runs.values()]
    table = {
        "clean": [result.clean_accuracy for result in results],
        "under PGD-20": [result.metrics["pgd-20"]["robust_accuracy"] for result in results],
        "under fast": [result.robust_accuracy for result in results],
    }
    print(f"{f'Test accuracy, eps {EPS}':<26}" + "".join(f"{name:>9}" for name in runs))
    for label, values in table.items():
        print(f"{label:<26}" + "".join(f"{value:>9.1%}" for value in values))
    draw(runs, options.output / "digits.png")
    print(f"\nPicture: {options.output / 'digits.png'}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
