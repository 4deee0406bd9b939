"""A run's folder: who may write to it, and whether a command may go on in it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from lightning_modules.jobs.config import Config
from lightning_modules.runtime.locks import exclusive
from ra_blocks.arguments import some_of
from ra_blocks.errors import InputError
from ra_blocks.io.files import PARTIAL_SUFFIX
from ra_blocks.io.text import write_json, write_text
from ra_blocks.records.folders import FORMAT_VERSION
from ra_blocks.records.keys import LIST_KEYS, LOCATION_KEYS, NEUTRAL_KEYS, changes
from ra_blocks.records.reading import read_config


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.csv"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def result(self) -> Path:
        return self.path / "result.json"

    @property
    def failure(self) -> Path:
        return self.path / "failure.json"

    @property
    def progress(self) -> Path:
        """The finished chunks of the final evaluation."""
        return self.path / ".progress"

    @property
    def has_work(self) -> bool:
        return self.result.exists() or any(self.checkpoints.glob("*.ckpt"))

    def read_config(self) -> Config:
        """Plain YAML: nothing in it is interpolated or imported."""
        return read_config(self.config)

    def check(self, config: Config) -> None:
        """Refuse to write over anything but this same run, or an attempt that saved nothing."""
        if self.path.is_file():
            raise InputError(f"output_dir={self.path} is a file. Name a folder.")
        if not self.config.is_file():
            if (
                self.has_work
                or self.metrics.exists()
                or any((self.path / n).exists() for n in ("sweep.json", "search.json"))
            ):
                raise InputError(
                    f"{self.path} holds the files of another run or sweep. Choose another output_dir."
                )
            return
        # Test images choose nothing, so they and their attack can change until they have been scored.
        free = (
            *NEUTRAL_KEYS,
            *LOCATION_KEYS,
            *LIST_KEYS,
            *([] if self.result.exists() else ["found.data.test", "eval"]),
        )
        if (changed := changes(self.read_config(), config, free)) and self.has_work:
            raise InputError(
                f"{self.path} holds a run with another config: {some_of(changed, 8)}. "
                "Choose another output_dir, or restore those keys."
            )

    @contextmanager
    def claim(self, config: Config) -> Iterator[None]:
        """Hold the folder for this run, and leave `failure.json` in it if the run fails."""
        self.check(config)
        with exclusive(self.path):
            self.check(config)
            if not self.result.exists():
                for folder in (self.path, self.checkpoints):
                    for leftover in folder.glob(f".*{PARTIAL_SUFFIX}"):
                        leftover.unlink()
                content = {"format_version": FORMAT_VERSION, **config}
                write_text(self.config, yaml.safe_dump(content, sort_keys=False, allow_unicode=True))
            self.failure.unlink(missing_ok=True)
            try:
                yield
            except Exception as error:
                self.mark_failed(error)
                raise

    def mark_failed(self, error: Exception) -> None:
        record: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "error": type(error).__name__,
            "message": str(error),
        }
        with suppress(OSError):  # The disk may be what failed.
            write_json(self.failure, record)
