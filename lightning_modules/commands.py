"""The commands of `ra` as functions, which take the same overrides and return what they measured.

Lightning takes seconds to import, so it waits until the overrides have been found sound and a job needs it.
"""

import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from lightning_modules.jobs.compose import compose_run
from lightning_modules.jobs.overrides import Command
from lightning_modules.runtime.console import command_output
from lightning_modules.runtime.signals import Interrupted
from ra_blocks import NetworkSpec, Result
from ra_blocks.core.errors import InputError
from ra_blocks.core.files import PathLike
from ra_blocks.core.folders import RunFolder, SearchFolder, SweepFolder
from ra_blocks.records.reading import find_records, read_record


def run_training(command: Command) -> Path:
    """Returns the folder of the run or sweep."""
    values = None if command.multirun else compose_run(command)

    from lightning_modules.jobs.config import TrainConfig
    from lightning_modules.jobs.sweep import run_sweep
    from lightning_modules.jobs.train import train
    from lightning_modules.runtime.processes import tied_to_peers

    with tied_to_peers():
        if values is None:
            return run_sweep(command)
        train(config := TrainConfig.of(values, command))
        return config.folder.path


def run_search(command: Command) -> SearchFolder:
    from lightning_modules.jobs.search import SearchConfig, run_table_search

    if (config := SearchConfig.of(command)).table is not None:
        run_table_search(config, command)
    else:
        from lightning_modules.jobs.search_live import run_live_search

        run_live_search(config, command)
    return config.folder


@contextmanager
def _as_command(
    name: str, overrides: Sequence[str], config_dir: PathLike | None, quiet: bool, *, multirun: bool = False
) -> Iterator[Command]:
    for override in overrides:
        if not isinstance(override, str) or override.startswith("-"):
            raise InputError(
                f"Each override must be one string such as 'method=trades', not {override!r}. "
                "In place of -m, call sweep(), and in place of --config-dir, pass config_dir=."
            )
    try:
        with command_output(quiet=quiet):
            yield Command(name, list(overrides), None if config_dir is None else str(config_dir), multirun)
    except Interrupted as stop:
        raise (
            KeyboardInterrupt if stop.signal_number == signal.SIGINT else SystemExit(128 + stop.signal_number)
        ) from None


def train(*overrides: str, config_dir: PathLike | None = None, quiet: bool = False) -> Result:
    """Do what `ra train` does: train a network, and score its best checkpoint.

    The same call goes on from what was saved, or returns the finished result. With `trainer.devices` above
    1, a script must make the call under `if __name__ == "__main__"`.

    Args:
        *overrides: The command's overrides, one to an argument.
        config_dir: A folder with your own config groups.
        quiet: Print nothing but warnings.

    Returns:
        The run's result, on the test split. To choose among runs, use its `validation_accuracy`.

    Examples:
        >>> import lightning_modules, ra_blocks
        >>> short = ["data.train_size=64", "trainer.max_epochs=1", "eval.samples=5"]
        >>> result = lightning_modules.train("method=mart", "eps=0.1", *short, "output_dir=run", quiet=True)
        >>> result.suite, result.eps, ra_blocks.load_model("run").num_classes
        ('fast', 0.1, 10)
    """
    with _as_command("train", overrides, config_dir, quiet) as command:
        return Result.load(RunFolder(run_training(command)).result)


def sweep(*overrides: str, config_dir: PathLike | None = None, quiet: bool = False) -> dict[str, Result]:
    """Do what `ra train -m` does: train a run for each combination of the comma-separated values.

    Args:
        *overrides: The command's overrides, one to an argument.
        config_dir: A folder with your own config groups.
        quiet: Print nothing but warnings.

    Returns:
        Each job's result, under the name of its folder.

    Examples:
        >>> import lightning_modules
        >>> short = ["data.train_size=64", "trainer.max_epochs=1", "eval.samples=5"]
        >>> list(lightning_modules.sweep("method=natural", "seed=0,1", *short, quiet=True))
        ['seed=0', 'seed=1']
    """
    with _as_command("train", overrides, config_dir, quiet, multirun=True) as command:
        folder = run_training(command)
    listed = read_record(SweepFolder(folder).jobs)["jobs"]  # A sweeper that searches lists none.
    return {
        run.folder.name: run.result
        for run in find_records([folder]).runs
        if not listed or run.folder.name in listed
    }


def evaluate_saved(*overrides: str, config_dir: PathLike | None = None, quiet: bool = False) -> list[Result]:
    """Do what `ra eval -m` does: evaluate a run, a sweep's runs or a weights file, and save the records.

    For a network in memory, use `ra_blocks.evaluate`.

    Args:
        *overrides: The command's overrides, one to an argument. Comma-separated values are swept.
        config_dir: A folder with your own config groups.
        quiet: Print nothing but warnings.

    Returns:
        One result for each job.

    Examples:
        >>> import lightning_modules
        >>> short = ["data.train_size=64", "trainer.max_epochs=1", "eval.samples=5"]
        >>> _ = lightning_modules.train("method=natural", *short, "output_dir=run", quiet=True)
        >>> overrides = ["checkpoint=run", "eps=0.1,0.2", "samples=5"]
        >>> results = lightning_modules.evaluate_saved(*overrides, quiet=True)
        >>> [result.eps for result in results]
        [0.1, 0.2]
    """
    from lightning_modules.jobs.evaluate import run_evaluations

    with _as_command("eval", overrides, config_dir, quiet, multirun=True) as command:
        return [Result.load(file) for file in run_evaluations(command)]


def search(*overrides: str, config_dir: PathLike | None = None, quiet: bool = False) -> NetworkSpec:
    """Do what `ra search` does: look for a robust architecture, by training or in a table.

    Args:
        *overrides: The command's overrides, one to an argument.
        config_dir: A folder with your own config groups.
        quiet: Print nothing but warnings.

    Returns:
        The spec of the network that did best on validation images.

    Examples:
        >>> import lightning_modules, ra_blocks
        >>> short = ["data.train_size=64", "trainer.max_epochs=1", "eval.samples=5", "method=natural"]
        >>> best = lightning_modules.search("params=30K", "queries=1", *short, quiet=True)
        >>> ra_blocks.cost(best).params <= 30_000
        True
    """
    with _as_command("search", overrides, config_dir, quiet) as command:
        return NetworkSpec.load(run_search(command).best)
