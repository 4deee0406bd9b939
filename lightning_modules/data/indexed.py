"""A user's dataset, with each image's index beside it."""

from collections.abc import Mapping
from typing import Any

from torch.utils.data import Dataset


class Indexed(Dataset[Any]):
    """Adds each example's index to it, for a method that keeps something for each image, as `FGSMPGI` does.

    A tuple gets the index as its last part, and a dictionary gets it under the key `index`.

    Args:
        dataset: Any dataset that has a length and is read by index.

    Examples:
        >>> from lightning_modules.data import Indexed
        >>> Indexed([("a cat", 3), ("a dog", 5)])[1]
        ('a dog', 5, 1)
    """

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        example = self.dataset[index]
        return {**example, "index": index} if isinstance(example, Mapping) else (*example, index)
