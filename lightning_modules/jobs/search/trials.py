"""One trial of a live search: a training run that may be stopped early, and may fail alone."""

import statistics
from collections import defaultdict
from dataclasses import dataclass

from lightning_modules.callbacks.history import best_by_epoch
from lightning_modules.jobs.config import Values, load_config
from lightning_modules.jobs.config.overrides import command_line
from lightning_modules.jobs.config.train import TrainConfig
from lightning_modules.jobs.search.log import SearchLog
from lightning_modules.jobs.train.job import release_memory, run_job
from lightning_modules.jobs.train.training import Job
from lightning_modules.runtime.console import report_error, say
from ra_blocks import NetworkSpec, Result, cost
from ra_blocks.core.errors import ResumableError
from ra_blocks.core.folders import RunFolder, SearchFolder
from ra_blocks.evaluation.result import is_first_protocol
from ra_blocks.records.reading import read_history
from ra_blocks.search import Space
from ra_blocks.search.spaces import Vector
from ra_blocks.search.table import metrics_of

_TRIALS_BEFORE_STOPPING = 3


@dataclass(frozen=True)
class Trials:
    """Runs the next trial of `log`. `monitor` and `epochs` are those of each trial's training."""

    log: SearchLog
    space: Space
    overrides: list[str]
    config_dir: str | None
    monitor: str
    epochs: int

    def _floors(self) -> dict[int, float]:
        """The median rule: after a third of the epochs, a trial must match the median of the earlier ones."""
        reached = defaultdict(list)
        for trial in self.log.content["trials"]:
            path = RunFolder(self.log.folder.path / trial["folder"]).metrics
            if trial["status"] == "finished" and path.is_file():
                for epoch, best in best_by_epoch(read_history(path), self.monitor).items():
                    reached[epoch].append(best)
        return {
            epoch: statistics.median(values)
            for epoch, values in reached.items()
            if len(values) >= _TRIALS_BEFORE_STOPPING and self.epochs / 3 <= epoch + 1 < self.epochs
        }

    def _suite_options(self) -> dict[str, object]:
        """A search that release 0.1 began keeps its `fast`, so that all trials can be compared."""
        paths = [
            RunFolder(self.log.folder.path / trial["folder"]).result for trial in self.log.content["trials"]
        ]
        first = next((Result.load(path) for path in paths if path.is_file()), None)
        return {"escalate": False} if first and is_first_protocol(first) else {}

    def _train(self, spec: NetworkSpec, folder: RunFolder) -> Result:
        path = folder.spec
        spec.save(path)
        overrides = [*self.overrides, f"model.path={path}", f"output_dir={folder.path}"]
        job = Job(
            TrainConfig.parse(load_config("train", overrides, self.config_dir)),
            folder,
            command_line("train", overrides, self.config_dir),
            sweep=self.log.folder.path,
            floors=self._floors() if self.log.content["settings"]["prune"] else None,
            suite_options=self._suite_options(),
            files=self.log.folder.files,
        )
        run_job(job, brief=True)
        return Result.load(folder.result)

    def _holds_another(self, folder: str, spec: NetworkSpec) -> bool:
        begun = RunFolder(self.log.folder.path / folder).spec
        return begun.exists() and NetworkSpec.load(begun) != spec

    def run(self, vector: Vector) -> Values:
        number, spec = len(self.log.content["trials"]) + 1, self.space.spec(vector)
        size, folder = cost(spec), f"{SearchFolder.trials}/{number:03}"
        # On another machine, rounding can lead a predictor to another network than the one that was cut off.
        while self._holds_another(folder, spec):
            folder += "b"
        trial: Values = {
            "number": number,
            "folder": folder,
            "vector": vector,
            "params": size.params,
            "macs": size.macs,
        }
        say(
            f"\nTrial {number}: depths {list(spec.depths)}, widths {list(spec.widths)}, "
            f"{size.params:,} parameters"
        )
        try:
            result = self._train(spec, RunFolder(self.log.folder.path / folder))
        except Exception as error:
            if isinstance(error, OSError | ResumableError) and not isinstance(error, ChildProcessError):
                raise  # A full disk or a cut file is no fault of this network, whose trial goes on next time.
            report_error(error, f"error in trial {number}")
            trial |= {"status": "failed", "value": None, "error": str(error)}
        else:
            objective, training = self.log.content["settings"]["objective"], result.context["training"]
            trial |= {
                "status": "stopped" if training["stopped_early"] else "finished",
                "value": metrics_of(result)[objective],
                **{key: training[key] for key in ("epochs", "seconds")},
            }
            say(f"Trial {number} {trial['status']} with {objective} {trial['value']:.2%}")
        release_memory()
        return trial
