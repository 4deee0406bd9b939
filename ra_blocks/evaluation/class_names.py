"""The names of classes, for messages."""

from collections.abc import Sequence


def class_name(label: int, names: Sequence[object], classes: int) -> str | None:
    """The label's name in quotes. `None` if it is the number itself, or `names` are not the model's."""
    if len(names) != classes or not 0 <= label < classes or str(names[label]) == str(label):
        return None
    return repr(str(names[label]))
