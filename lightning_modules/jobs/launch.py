"""From what was typed after `ra train` to one run, a sweep, or a plan of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lightning_modules.jobs.ablation import expand
from lightning_modules.jobs.config import Config, combinations, load_config
from lightning_modules.jobs.naming import folder_name
from lightning_modules.jobs.overrides import command_line
from lightning_modules.jobs.recipes import surprises
from lightning_modules.runtime.console import warn
from ra_blocks.errors import InputError


@dataclass(frozen=True)
class Request:
    """Lightning is imported only once the config has been found sound."""

    typed: Sequence[str]
    config_dir: str | None
    multirun: bool

    def first_config(self) -> Config:
        overrides = expand(self.typed, self.config_dir, multirun=True)
        is_sweep = self.multirun or overrides != list(self.typed)
        return load_config("train", combinations(overrides)[0] if is_sweep else overrides, self.config_dir)

    def _single(self) -> tuple[Path, Config]:
        if launcher := next((o for o in self.typed if o.startswith(("cluster=", "hydra/launcher="))), None):
            raise InputError(f"{launcher} launches the jobs of a multirun. Add -m.")
        config = load_config("train", expand(self.typed, self.config_dir, multirun=False), self.config_dir)
        return Path(str(config["output_dir"] or f"runs/{folder_name(self.typed)}")).expanduser(), config

    def dry_run(self) -> None:
        from lightning_modules.jobs.dry_run import show_plan
        from lightning_modules.jobs.sweep import plan_sweep

        if not self.multirun:
            path, config = self._single()
            jobs = {str(path): list(self.typed)}
            show_plan({str(path): config})
        elif jobs := plan_sweep(self.typed, self.config_dir).jobs:
            show_plan({name: load_config("train", job, self.config_dir) for name, job in jobs.items()})
        else:
            raise InputError("This sweeper chooses its jobs as it goes, so they cannot be listed.")
        for warning in surprises(jobs.values(), self.config_dir):
            warn(warning)

    def run(self) -> None:
        if self.multirun:
            from lightning_modules.jobs.sweep import run_sweep

            run_sweep(self.typed, self.config_dir)
            return
        path, config = self._single()

        from lightning_modules.jobs.preparation import Job
        from lightning_modules.jobs.run_folder import RunFolder
        from lightning_modules.jobs.training import run_job

        command = command_line("train", self.typed, self.config_dir)
        run_job(
            Job(
                config | {"output_dir": str(path)},
                RunFolder(path),
                command,
                warnings=surprises([self.typed], self.config_dir),
            )
        )
