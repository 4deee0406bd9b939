"""What older checkpoints say of their method, in today's terms."""

from typing import Any

_MODULES_OF_0_2 = ("lightning_modules.methods.", "ra_blocks.attacks.")


def shorten_class_paths(value: Any) -> Any:
    """Release 0.2 named an optimiser, schedule or attack by its module's path, at any depth of `value`."""
    if type(value) in (list, tuple):
        return type(value)(map(shorten_class_paths, value))
    if type(value) is not dict:
        return value
    if value.keys() == {"class_path", "init_args"} and str(value["class_path"]).startswith(_MODULES_OF_0_2):
        value = value | {"class_path": value["class_path"].rpartition(".")[2]}
    return {key: shorten_class_paths(item) for key, item in value.items()}
