"""The metrics that every method logs."""

import torch
from torch import Tensor
from torchmetrics import Metric


class ImageMean(Metric):
    """A mean over images, exact across processes even where one of them saw none."""

    full_state_update = False
    total: Tensor
    count: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("total", torch.tensor(0.0), dist_reduce_fx="sum")
        self.add_state("count", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, values: Tensor) -> None:
        self.total += values.detach().float().sum()
        self.count += len(values)

    def compute(self) -> Tensor:
        return self.total / self.count
