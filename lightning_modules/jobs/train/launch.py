"""From what was typed after `ra train` to one run, a sweep, or a plan of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lightning_modules.jobs.config import Values, load_config
from lightning_modules.jobs.config.ablations import expand
from lightning_modules.jobs.config.composing import first_job
from lightning_modules.jobs.config.naming import folder_name
from lightning_modules.jobs.config.overrides import command_line
from lightning_modules.jobs.config.recipes import recipe_warnings
from lightning_modules.runtime.console import warn
from ra_blocks.core.errors import InputError
from ra_blocks.core.folders import RunFolder


@dataclass(frozen=True)
class Request:
    """Lightning is imported only once the overrides have been found sound."""

    typed: Sequence[str]
    config_dir: str | None
    multirun: bool

    def first_config(self) -> Values:
        overrides = expand(self.typed, self.config_dir, multirun=True)
        is_sweep = self.multirun or overrides != list(self.typed)
        return load_config("train", first_job(overrides) if is_sweep else overrides, self.config_dir)

    def _single(self) -> Values:
        if launcher := next((o for o in self.typed if o.startswith(("cluster=", "hydra/launcher="))), None):
            raise InputError(f"{launcher} launches the jobs of a multirun. Add -m.")
        values = load_config("train", expand(self.typed, self.config_dir, multirun=False), self.config_dir)
        path = Path(str(values["output_dir"] or f"runs/{folder_name(self.typed)}")).expanduser()
        return values | {"output_dir": str(path)}

    def dry_run(self) -> None:
        from lightning_modules.jobs.train.dry_run import show_plan
        from lightning_modules.jobs.train.sweep import plan_sweep

        if not self.multirun:
            values = self._single()
            jobs = {values["output_dir"]: list(self.typed)}
            show_plan({values["output_dir"]: values})
        elif jobs := (plan := plan_sweep(self.typed, self.config_dir)).jobs:
            show_plan(
                {
                    name: load_config("train", job, self.config_dir) | {"output_dir": str(plan.folder / name)}
                    for name, job in jobs.items()
                },
                in_sweep=True,
            )
        else:
            raise InputError("This sweeper chooses its jobs as it goes, so they cannot be listed.")
        for warning in recipe_warnings(jobs.values(), self.config_dir):
            warn(warning)

    def run(self) -> Path:
        """Returns the folder of the run or sweep."""
        values = None if self.multirun else self._single()

        from lightning_modules.runtime.processes import tied_to_peers

        with tied_to_peers():
            return self._run_sweep() if values is None else self._run_single(values)

    def _run_sweep(self) -> Path:
        from lightning_modules.jobs.train.sweep import run_sweep

        return run_sweep(self.typed, self.config_dir)

    def _run_single(self, values: Values) -> Path:
        from lightning_modules.jobs.config.train import TrainConfig
        from lightning_modules.jobs.train.job import run_job
        from lightning_modules.jobs.train.training import Job

        folder = RunFolder(Path(values["output_dir"]))
        command = command_line("train", self.typed, self.config_dir)
        warnings = recipe_warnings([self.typed], self.config_dir)
        run_job(Job(TrainConfig.parse(values), folder, command, warnings=warnings))
        return folder.path
