"""Import timm without wandb, which it loads wherever that is installed, for one logging call."""

import importlib
import sys
from typing import Any


class _WandbOnFirstUse:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(importlib.import_module("wandb"), name)


if "timm" not in sys.modules and "wandb" not in sys.modules:
    # This makes `import wandb` fail, which timm allows for.
    sys.modules["wandb"] = None  # type: ignore[assignment]
    try:
        summary = importlib.import_module("timm.utils.summary")
    finally:
        del sys.modules["wandb"]
    vars(summary)["wandb"] = _WandbOnFirstUse()
