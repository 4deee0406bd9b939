"""The table in the package, and whether its short runs rank designs as long ones do.

`collect` adds the new networks of some searches to the table. `commands` prints those that train a dozen of
its networks eight times as long, and `correlate` reads their runs.
"""

import argparse
import shlex
from pathlib import Path

import numpy as np
import torch
from scipy.stats import spearmanr

from ra_blocks import NetworkSpec, RaNet, Result
from ra_blocks.core.text import write_csv
from ra_blocks.records.search_files import read_search_log
from ra_blocks.search import Table, edge_space, open_table
from ra_blocks.search.csv_table import SPRINT_BASE, SPRINT_FILE

TRAINING = "experiment=sprint data=cifar10 data.val_size=2000 trainer.limit_val_batches=1 eval.batch_size=32"
STEPS, LONGER, NETWORKS = 250, 8, 12


def collect(folders: list[Path]) -> None:
    table = open_table("sprint")
    rows = {table.space.spec(v): [*v, *(table.query(v, m) for m in table.columns)] for v in table.vectors}
    space = edge_space(SPRINT_BASE)
    for folder in folders:
        log = read_search_log(folder / "search.json")
        for trial in (trial for trial in log["trials"] if trial["status"] == "finished"):
            result = Result.load(folder / trial["folder"] / "result.json")
            values = [trial["params"], trial["macs"], result.clean_accuracy, trial["value"]]
            rows.setdefault(space.spec(trial["vector"]), [*trial["vector"], *values])
    header = [*log["settings"]["space"]["choices"], "params", "macs", "val_clean", "val_fast"]
    write_csv(
        SPRINT_FILE,
        [header, *([f"{v:.12g}" if type(v) is float else v for v in row] for row in rows.values())],
    )


def spread_over_ranking(table: Table) -> list[int]:
    order = np.argsort(-table.columns["val_fast"], kind="stable")
    return [table.ids[order[rank]] for rank in np.linspace(0, len(table) - 1, NETWORKS, dtype=int)]


def commands(folder: Path, data: Path) -> None:
    table = open_table("sprint")
    for network in spread_over_ranking(table):
        table.space.spec(table.vectors[table.row(network)]).save(file := folder / f"{network}.json")
        own = [f"data.root={data}", "model=spec", f"model.path={file}", f"output_dir={folder / str(network)}"]
        steps = f"trainer.max_steps={STEPS * LONGER} trainer.max_epochs=3 trainer.check_val_every_n_epoch=3"
        print(f"ra train {TRAINING} {steps} eval.split=val seed=2 {shlex.join(own)}")


def synflow(spec: NetworkSpec) -> float:
    """The score of Tanaka et al. (2020), which needs no training: weights times their gradients."""
    torch.manual_seed(0)
    model = RaNet(spec).double().eval()
    for weight in model.parameters():
        weight.data.abs_()
    model(torch.ones(1, spec.in_chans, *spec.input_size).double()).sum().backward()
    return sum(float((w * w.grad).detach().abs().sum()) for w in model.parameters() if w.grad is not None)


def correlate(folder: Path) -> None:
    table = open_table("sprint")
    runs = {int(file.parent.name): Result.load(file) for file in sorted(folder.glob("*/result.json"))}
    rows, long = list(map(table.row, runs)), [result.robust_accuracy for result in runs.values()]
    predictors = {name: values[rows] for name, values in table.columns.items()}
    predictors["synflow"] = np.array([synflow(table.space.spec(table.vectors[row])) for row in rows])
    for row, accuracy in zip(rows, long, strict=True):
        print(f"{table.columns['val_fast'][row]:.2%} and then {accuracy:.2%}:", *table.vectors[row])
    for name, values in predictors.items():
        print("{}: {:+.2f}, p = {:.2g}".format(name, *spearmanr(values, long)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("collect", "commands", "correlate"))
    parser.add_argument("folders", type=Path, nargs="+", help="the searches, or else one for the long runs")
    parser.add_argument("--data", type=Path, help="CIFAR-10, for the commands")
    options = parser.parse_args()
    if options.what == "collect":
        collect(options.folders)
    elif options.what == "commands":
        commands(options.folders[0], options.data)
    else:
        correlate(options.folders[0])
