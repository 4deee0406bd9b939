"""The `logger` group: our own tracking by its `name`, or Lightning's loggers by `_target_`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Self

from lightning.pytorch.loggers import Logger

from lightning_modules.jobs.config.targets import Target, parse_targets
from ra_blocks.core.arguments import check_choice, check_mapping
from ra_blocks.core.errors import InputError


@dataclass(frozen=True, kw_only=True)
class LoggerConfig:
    """The fields between `name` and `targets` are wandb's."""

    name: str = "csv"
    project: str = "ra-blocks"
    entity: str | None = None
    group: str | None = None
    tags: Sequence[str] = ()
    offline: bool = False
    targets: Sequence[Target] = ()

    @classmethod
    def parse(cls, section: object) -> Self:
        if isinstance(section, list) or "_target_" in (values := check_mapping("logger", section or {})):
            return cls(targets=parse_targets("logger", section))
        named = {key: entry for key, entry in values.items() if isinstance(entry, Mapping)}
        check_choice("logger", values.get("name", "csv"), ("csv", "wandb"))
        # An experiment may set keys for a logger that is not the chosen one.
        own = {f.name: values[f.name] for f in fields(cls) if f.name in values and f.name != "targets"}
        return cls(**own, targets=parse_targets("logger", named))

    def build(self, folder: Path) -> list[Logger]:
        """Lightning's loggers, which write into `folder` unless they name another."""
        loggers = []
        for target in self.targets:
            if not target.is_subclass_of(Logger):
                raise InputError(f"{target.key}._target_={target.name} is no Lightning logger.")
            try:
                loggers.append(target.with_defaults(save_dir=str(folder)).build_nested())
            except ModuleNotFoundError as error:
                raise InputError(f"{target.name} needs a package: {' '.join(str(error).split())}") from error
        return loggers
