"""Four families of networks at the MACs of the three edge presets, each after one epoch of the sprint.

`commands` prints those that train them, and `plot` reads their runs, times the networks and draws the figure.
"""

import argparse
import shlex
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
import torch

from ra_blocks import NetworkSpec, RaNet, Result, cost, get_spec, measure_latency, roadmap
from ra_blocks.design.allocator import Budget, fit_widths

TRAINING = "experiment=sprint data=cifar10 data.val_size=2000 trainer.limit_val_batches=1 eval.batch_size=32"
NAMES = {"edge": "ra_edge (ours)", "ra": "Ra, by the paper's rule", "robust": "RobustResNet", "wrn": "WRN"}
SMALL_A1 = get_spec("robust_resnet_a1").replace(depths=(2, 2, 1), widths=(20, 56, 48), first_stride=2)
"""It keeps the ratios of that network's depths and widths."""


def networks() -> dict[str, NetworkSpec]:
    """The rivals halve the images in their first stage, as `ra_edge` does in its stem."""
    found = {}
    for size in "sml":
        edge = get_spec(f"ra_edge_{size}")
        budget = Budget(None, cost(edge).macs)
        wrn = fit_widths(get_spec("wrn10_1").replace(first_stride=2), budget)
        robust = fit_widths(SMALL_A1, budget)
        family = {
            "edge": edge,
            "ra": [*roadmap(wrn, match="macs").values()][-1],
            "robust": robust,
            "wrn": wrn,
        }
        found |= {f"{name}_{size}": spec for name, spec in family.items()}
    return found


def commands(folder: Path, data: Path, seed: int) -> None:
    for name, spec in networks().items():
        spec.save(file := folder / f"{name}.json")
        own = [f"data.root={data}", f"model.path={file}", f"output_dir={folder / name / str(seed)}"]
        print(f"ra train {TRAINING} eval.samples=2000 seed={seed} model=spec {shlex.join(own)}")


def measure(folder: Path) -> pd.DataFrame:
    torch.set_num_threads(1)
    rows = []
    for name, spec in networks().items():
        results, size = list(map(Result.load, folder.glob(f"{name}/*/result.json"))), cost(spec)
        row = {"network": name, "params": size.params, "macs": size.macs / 1e6}
        row["ms"] = measure_latency(RaNet(spec), (3, 32, 32)).milliseconds
        rows += [row | {"clean": 100 * r.clean_accuracy, "robust": 100 * r.robust_accuracy} for r in results]
    runs = pd.DataFrame(rows).groupby("network", sort=False)
    return runs.mean().assign(seeds=runs.size())


def plot(table: pd.DataFrame, file: Path) -> None:
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
    for (family, label), marker in zip(NAMES.items(), "os^D", strict=True):
        rows = table.filter(regex=f"^{family}_", axis=0)
        for axes, column in zip(panels, ("macs", "ms"), strict=True):
            axes.plot(rows[column], rows["robust"], marker=marker, label=label)
    panels[0].set(xscale="log", xlabel="MACs (millions)", ylabel="Robust accuracy after one epoch (%)")
    panels[0].set_xticks([3.5, 14, 56], ["3.5", "14", "56"])
    panels[0].minorticks_off()
    panels[1].set(xlabel="Latency of one image on one CPU core (ms)", xlim=0)
    for axes in panels:
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(file, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("commands", "plot"))
    parser.add_argument("folder", type=Path, help="for the specs, the runs and families.png")
    parser.add_argument("--data", type=Path, help="CIFAR-10, for the commands")
    parser.add_argument("--seed", type=int, default=20)
    options = parser.parse_args()
    if options.what == "commands":
        commands(options.folder, options.data, options.seed)
    else:
        print((measured := measure(options.folder)).to_string(float_format="%.2f"))
        plot(measured, options.folder / "families.png")
