"""The finished chunks of an evaluation, kept on disk so that a killed one can go on."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ra_blocks.core.errors import FileError, InputError
from ra_blocks.core.files import PathLike, check_format
from ra_blocks.core.tensor_files import read_tensors, write_tensors
from ra_blocks.core.text import read_json, write_json

FORMAT_VERSION = 1


def _without_batch_size(value: Any) -> Any:
    """The batch size may change, so that an evaluation that ran out of memory keeps what it has finished."""
    if not isinstance(value, dict):
        return value
    return {key: _without_batch_size(item) for key, item in value.items() if key != "batch_size"}


class Progress:
    """A folder that belongs to one protocol. With no folder, nothing is kept."""

    def __init__(
        self, folder: PathLike | None, protocol: Mapping[str, Any], chunk_size: int, *, write: bool
    ) -> None:
        self.folder = None if folder is None else Path(folder).expanduser()
        self.chunk_size = chunk_size
        if self.folder is None:
            return
        path, protocol = self.folder / "protocol.json", json.loads(json.dumps(protocol))
        if path.is_file():
            saved = read_json(path)
            check_format(path, saved, FORMAT_VERSION)
            before, now = _without_batch_size(saved["protocol"]), _without_batch_size(protocol)
            if changed := [key for key in now if before.get(key) != now[key]]:
                raise self.refusal(", ".join(changed))
            self.chunk_size = saved["chunk_size"]
        elif write:
            write_json(
                path, {"format_version": FORMAT_VERSION, "chunk_size": chunk_size, "protocol": protocol}
            )

    def refusal(self, changed: str) -> InputError:
        return InputError(
            f"{self.folder} holds part of an evaluation with other {changed}. "
            "Restore them to go on, or remove that folder to start again."
        )

    def load(self, index: int) -> dict[str, Any] | None:
        path = self.folder and self.folder / f"chunk-{index:05}.pt"
        try:
            return read_tensors(path) if path and path.is_file() else None
        except FileError:
            raise
        except InputError as error:
            logging.getLogger("ra_blocks").warning(
                "A part of the saved progress cannot be used, and is measured again. %s", error
            )
            return None

    def save(self, index: int, chunk: Mapping[str, Any]) -> None:
        if self.folder is not None:
            write_tensors(self.folder / f"chunk-{index:05}.pt", chunk)
