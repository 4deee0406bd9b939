"""The `model.retrofit` key."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Self

from torch import nn

from lightning_modules.jobs.config.targets import call
from ra_blocks.core.arguments import check_bool, check_number
from ra_blocks.design.retrofit import retrofit
from ra_blocks.models.edits import DEFAULT_SPAN


@dataclass(frozen=True, kw_only=True)
class RetrofitConfig:
    """The arguments of `retrofit`, and the share of the run over which its activations relax."""

    stem: bool = True
    se_ratio: float | None = 4
    activation: str | None = "silu"
    gradual: bool = True
    relax_over: float = DEFAULT_SPAN

    def __post_init__(self) -> None:
        check_number("model.retrofit.relax_over", self.relax_over, 1e-6, 1)

    @classmethod
    def parse(cls, value: object) -> Self | None:
        """`true` takes the defaults, and setting any of the keys under it switches it on."""
        if isinstance(value, Mapping):
            return call(cls, "model.retrofit", value)
        return cls() if value is not None and check_bool("model.retrofit", value) else None

    def apply(self, model: nn.Module, image_shape: list[int] | tuple[int, ...] | None) -> nn.Module:
        options = {key: value for key, value in asdict(self).items() if key != "relax_over"}
        return retrofit(model, **options, input_size=image_shape, verbose=False)
