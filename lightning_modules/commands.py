"""The commands of `ra` as functions, which take the same overrides and return what they measured."""

import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from lightning_modules.jobs.evaluate.launch import run_evaluations
from lightning_modules.jobs.search.launch import run_search
from lightning_modules.jobs.train.launch import Request
from lightning_modules.runtime.console import command_output
from lightning_modules.runtime.signals import Interrupted
from ra_blocks import NetworkSpec, Result
from ra_blocks.core.errors import InputError
from ra_blocks.core.files import PathLike
from ra_blocks.core.folders import RunFolder, SweepFolder
from ra_blocks.records.reading import find_records, read_record


@contextmanager
def _as_command(
    overrides: Sequence[object], config_dir: PathLike | None, quiet: bool
) -> Iterator[tuple[list[str], str | None]]:
    for override in overrides:
        if not isinstance(override, str) or override.startswith("-"):
            raise InputError(
                f"Each override must be one string such as 'method=trades', not {override!r}. "
                "In place of -m, call sweep(), and in place of --config-dir, pass config_dir=."
            )
    try:
        with command_output(quiet=quiet):
            yield list(map(str, overrides)), None if config_dir is None else str(config_dir)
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
    with _as_command(overrides, config_dir, quiet) as arguments:
        return Result.load(RunFolder(Request(*arguments, multirun=False).run()).result)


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
    with _as_command(overrides, config_dir, quiet) as arguments:
        folder = Request(*arguments, multirun=True).run()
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
    with _as_command(overrides, config_dir, quiet) as arguments:
        return [Result.load(record) for record in run_evaluations(*arguments, multirun=True)]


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
    with _as_command(overrides, config_dir, quiet) as arguments:
        return NetworkSpec.load(run_search(*arguments).best)
