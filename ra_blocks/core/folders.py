"""The names of the files in the folder of a run, a sweep and a search. No other module spells them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self, overload

FORMAT_VERSION = 1
"""Of a run's config and failure, a sweep's list of jobs, and a search's files."""

LOCK = ".lock"
PROGRESS = ".progress"
"""The finished chunks of an evaluation are kept in a folder whose name starts so."""

BEST_CHECKPOINT = "best.ckpt"
LAST_CHECKPOINT = "last.ckpt"


class _Entry:
    """A path within a folder. On the class, it is the bare name."""

    def __init__(self, name: str) -> None:
        self.name = name

    @overload
    def __get__(self, folder: None, owner: type) -> str: ...

    @overload
    def __get__(self, folder: "Folder", owner: type) -> Path: ...

    def __get__(self, folder: "Folder | None", owner: type) -> Path | str:
        return self.name if folder is None else folder.path / self.name


@dataclass(frozen=True)
class Folder:
    path: Path


class RunFolder(Folder):
    """One training run. `RunFolder(path).result` is a path, and `RunFolder.result` is that file's name."""

    config = _Entry("config.yaml")
    metrics = _Entry("metrics.csv")
    result = _Entry("result.json")
    failure = _Entry("failure.json")
    files = _Entry("files.json.gz")
    """The image files of each split, and their fingerprints."""
    checkpoints = _Entry("checkpoints")
    best = _Entry(f"{checkpoints.name}/{BEST_CHECKPOINT}")
    last = _Entry(f"{checkpoints.name}/{LAST_CHECKPOINT}")
    evaluations = _Entry("evaluations")
    progress = _Entry(PROGRESS)
    wandb = _Entry("wandb")
    lightning = _Entry("lightning")
    """Where the user's callbacks write unless they name a place."""
    spec = _Entry("spec.json")
    """The network of a search's trial."""

    def evaluation(self, name: str) -> Path:
        """The result of one entry of `eval.also`."""
        return self.evaluations / f"{name}.json"

    @property
    def has_work(self) -> bool:
        return self.result.exists() or any(self.checkpoints.glob("*.ckpt"))

    @classmethod
    def of_checkpoint(cls, file: Path) -> Self | None:
        """The run that a weights file lies in."""
        folder = file.absolute().parent
        run = cls(folder.parent)
        return run if folder == run.checkpoints and run.config.is_file() else None


def adversarial_folder(result: Path) -> Path:
    """Where the attacked images of an evaluation are kept, beside its result."""
    return result.with_name(f"{result.stem}-adversarial")


class SweepFolder(Folder):
    """A run folder for each job, and the list of those jobs."""

    jobs = _Entry("sweep.json")


class SearchFolder(Folder):
    """A search, live or against a table."""

    log = _Entry("search.json")
    best = _Entry("best.json")
    front = _Entry("front.csv")
    files = _Entry("files.json.gz")
    trials = _Entry("trials")
    analyses = _Entry("analyses.json")
    benchmark = _Entry("benchmark.csv")
