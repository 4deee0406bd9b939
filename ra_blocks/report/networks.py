"""Opening the runs' networks, for the parts of a report that files alone cannot give."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from ra_blocks.core.arguments import check_int
from ra_blocks.core.errors import InputError, OutOfMemoryError, first_line
from ra_blocks.core.text import printable
from ra_blocks.evaluation.latency import Latency, measure_latency
from ra_blocks.evaluation.provenance import weights_hash
from ra_blocks.models.loading import load_model
from ra_blocks.report.settings import Measurement, Setting, Study, all_settings


class Networks:
    """Loads best checkpoints onto one device.

    Attributes:
        failures: A sentence for each network that could not be used.
    """

    def __init__(self, device: str | torch.device) -> None:
        try:
            torch.zeros(1, device=device).item()
        except (RuntimeError, AssertionError, TypeError, ImportError) as error:
            raise InputError(
                f"device={device} cannot be used here ({first_line(error)}). Choose cpu, or cuda on a GPU."
            ) from None
        self.device, self.failures = torch.device(device), dict[str, None]()

    @contextmanager
    def using(self, setting: Setting) -> Iterator[None]:
        """Record a failure, and skip the rest of the block, if that raises an `InputError`."""
        try:
            yield
        except OutOfMemoryError:
            raise
        except InputError as error:
            self.failures[printable(f"The network of {setting.name} was not opened. {error}")] = None

    def load(self, setting: Setting, measurement: Measurement) -> nn.Module | None:
        """The network that `measurement` scored. If it cannot be loaded, `failures` says why."""
        with self.using(setting):
            if measurement.run is None:
                raise InputError("This result was given without its run's folder, which holds the network.")
            network = load_model(measurement.run.folder)
            if weights_hash(network) != measurement.weights:
                raise InputError(
                    f"The checkpoint in {measurement.run.folder} is not the one that was scored."
                )
            return network.to(self.device)
        return None

    def measure(self, studies: Sequence[Study], batch_size: object) -> None:
        """Give each setting its latency. Settings that trained the same network share one measurement."""
        size = check_int("latency, which is a batch size,", batch_size)
        known: dict[Hashable, Latency] = {}
        for setting in all_settings(studies):
            first = next((m for m in setting.measurements if m.run), setting.measurements[0])
            shape = first.result.protocol["image_shape"]
            key = (setting.model.get("structure", setting.identity), *shape)
            if key not in known and (network := self.load(setting, first)) is not None:
                with self.using(setting):
                    known[key] = measure_latency(network, shape, batch_size=size)
            setting.latency = known.get(key)
        if not known:
            raise InputError(
                f"There is no network to measure the latency of. {next(iter(self.failures), '')} "
                "For a network in memory, call ra_blocks.measure_latency."
            )
