"""Finding the images and labels in a batch, however a loader packs them."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from ra_blocks.core.errors import InputError

Unpack = Callable[[object], tuple[Tensor, Tensor]]

_IMAGE_KEYS = ("image", "images", "img", "imgs", "pixel_values", "x", "input", "inputs", "data")
_LABEL_KEYS = ("label", "labels", "target", "targets", "y", "fine_label")
_INDEX_KEYS = ("index", "indices", "idx")


def _refusal(what: str, batch: object) -> InputError:
    parts = f" with the keys {list(batch)}" if isinstance(batch, Mapping) else ""
    return InputError(
        f"Cannot tell which tensor holds the {what} in a batch that is a {type(batch).__name__}{parts}. "
        "A batch is (images, labels), or has keys such as 'image' and 'label'. For another form, or several "
        "loaders at once, give the loader a collate_fn, or override the method's unpack(batch)."
    )


def _part(batch: object, what: str, position: int, keys: Sequence[str]) -> Tensor:
    if dataclasses.is_dataclass(batch):
        batch = vars(batch)
    if isinstance(batch, Mapping):
        found = [value for key, value in batch.items() if str(key).lower() in keys]
    else:
        found = list(batch[position : position + 1]) if isinstance(batch, Sequence) else []
    if len(tensors := [value for value in found if isinstance(value, Tensor)]) != 1:
        raise _refusal(what, batch)
    return tensors[0].as_subclass(Tensor)


def images_in(batch: object) -> Tensor:
    """The images of a batch that need have no labels."""
    return _part([batch] if isinstance(batch, Tensor) else batch, "images", 0, _IMAGE_KEYS)


def indices_in(batch: object) -> Tensor:
    """Each image's index in its data set: the last of three or more parts, or the part with a usual name."""
    try:
        indices = _part(
            batch, "indices", max(len(batch) - 1, 2) if isinstance(batch, Sequence) else 2, _INDEX_KEYS
        )
    except InputError:
        indices = None
    if indices is None or indices.dim() != 1 or indices.is_floating_point():
        raise InputError(
            "This method keeps something for each image, so a batch must hold each image's index. Wrap your "
            "dataset in lightning_modules.data.Indexed, or pass an ImageData to fit as the data module."
        )
    return indices.long()


def unpack(batch: object) -> tuple[Tensor, Tensor]:
    """The first two parts of a tuple, or the parts of a dictionary or dataclass that have the usual names."""
    return images_in(batch), _part(batch, "labels", 1, _LABEL_KEYS)
