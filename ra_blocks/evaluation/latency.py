"""How long a network takes to answer, measured on the machine at hand."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn

from ra_blocks.core.arguments import check_int, check_list, check_number
from ra_blocks.core.errors import InputError, memory_errors
from ra_blocks.core.guard import device_of, untouched
from ra_blocks.core.limits import MAX_IMAGE_SIDE
from ra_blocks.core.seeds import seeded_generator
from ra_blocks.evaluation.provenance import hardware
from ra_blocks.evaluation.wrappers import count_classes, pixel_module

_WARM_UP, _FEWEST_PASSES = 3, 5


@dataclass(frozen=True, repr=False)
class Latency:
    """The time of one forward pass, as `measure_latency` returns it. Printing it states the conditions.

    Attributes:
        milliseconds: The median time for a whole batch.
        quartiles: The lower and the upper quartile of that time. They lie far apart on a busy machine.
        batch_size: The images in a batch.
        hardware: The GPU, or the CPU with its number of threads.

    Examples:
        >>> from ra_blocks import Latency
        >>> Latency(milliseconds=2.5, quartiles=(2.4, 2.7), batch_size=8, hardware="NVIDIA H100")
        2.50 ms (quartiles 2.40 to 2.70) for a batch of 8 on NVIDIA H100
    """

    milliseconds: float
    quartiles: tuple[float, float]
    batch_size: int
    hardware: str

    def __repr__(self) -> str:
        median, low, high = map(format_milliseconds, (self.milliseconds, *self.quartiles))
        return f"{median} ms (quartiles {low} to {high}) for a batch of {self.batch_size} on {self.hardware}"


def format_milliseconds(value: float) -> str:
    """Three digits with any trailing zeros, such as 1.40, or else a whole number."""
    return f"{value:#.3g}" if value < 99.95 else f"{value:,.0f}"


def measure_latency(
    model: nn.Module | Callable[[Tensor], Any],
    image_shape: Sequence[int],
    *,
    batch_size: int = 1,
    seconds: float = 1.0,
) -> Latency:
    """Time the forward pass of a float32 model in eval mode, without gradients, on the device that it is on.

    The images are random, and are on that device already. Three passes warm up and are not counted.

    Args:
        model: From images to logits. It is left as it was.
        image_shape: The channels, height and width of an image.
        batch_size: The images in each pass.
        seconds: For how long to repeat the pass. It runs at least five times.

    Examples:
        >>> from ra_blocks import RaNet, measure_latency
        >>> latency = measure_latency(RaNet("ra_wrn_tiny"), (3, 32, 32), batch_size=2, seconds=0)
        >>> print("One pass takes", latency)
        One pass takes ... ms (quartiles ... to ...) for a batch of 2 on ...
    """
    shape = [check_int("image_shape", n, 1, MAX_IMAGE_SIDE) for n in check_list("image_shape", image_shape)]
    if len(shape) != 3:
        raise InputError(f"image_shape must be (channels, height, width), not {image_shape!r}.")
    batch_size, seconds = check_int("batch_size", batch_size), check_number("seconds", seconds)
    with memory_errors(f"Measure latency with a batch smaller than {batch_size}."):
        images = torch.rand(batch_size, *shape, generator=seeded_generator("latency"))
        network = pixel_module(model, images[:1])
        images = images.to(device := device_of(network))

        def timed_pass() -> float:
            started = perf_counter()
            network(images)
            # An accelerator's kernels run while Python goes on.
            if device.type == "mps":
                torch.mps.synchronize()
            elif device.type != "cpu":
                getattr(torch, device.type).synchronize(device)
            return perf_counter() - started

        with untouched(network), torch.no_grad():
            count_classes(network, images[:1], torch.zeros(1))
            for _ in range(_WARM_UP):
                timed_pass()
            times, total = list[float](), 0.0
            while len(times) < _FEWEST_PASSES or total < seconds:
                times.append(timed_pass())
                total += times[-1]
    low, median, high = (1000 * time for time in statistics.quantiles(times, method="inclusive"))
    return Latency(median, (low, high), batch_size, hardware(device))
