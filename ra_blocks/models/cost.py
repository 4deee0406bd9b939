"""The size of any network: a spec, a name or a module."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import timm
import torch
from torch import nn

from ra_blocks.core.arguments import suggestion
from ra_blocks.core.errors import InputError
from ra_blocks.models.anatomy import Anatomy
from ra_blocks.models.formulas import count_macs, totals
from ra_blocks.models.presets import PRESETS, REGISTERED, get_spec
from ra_blocks.models.spec import MAX_STAGES, NetworkSpec, wd_ratio
from ra_blocks.models.tracing import stated_size, trace

logger = logging.getLogger("ra_blocks")

Network = NetworkSpec | str | nn.Module
ImageSize = int | Sequence[int] | None


@dataclass(frozen=True)
class Cost:
    """The size of a network, as `cost` returns it.

    Attributes:
        params: The number of parameters.
        macs: The multiply-accumulate operations of the convolutions, linear layers and attention, for one
            image.
        wd_ratio: The mean of width / depth over every stage but the last. It is `None` with fewer than two
            stages.

    Examples:
        >>> from ra_blocks import cost
        >>> cost("resnet50")
        Cost(params=25557032, macs=4089184256, wd_ratio=32.0)
    """

    params: int
    macs: int
    wd_ratio: float | None


def spec_or_module(network: Network, **timm_args: object) -> NetworkSpec | nn.Module:
    """The spec of a preset's name, or the untrained model of timm or torchvision that has the name."""
    if isinstance(network, nn.Module):
        return network
    if not isinstance(network, str) or network.removeprefix("base_") in PRESETS or network in REGISTERED:
        return get_spec(network)
    from torchvision import models

    in_torchvision = models.list_models(models)
    if ":" not in network and timm.is_model(network):
        try:
            return timm.create_model(network, device="meta", **timm_args)  # type: ignore[arg-type]
        except RuntimeError as error:  # Such as an unknown tag.
            raise InputError(f"timm cannot build {network!r}: {error}") from error
    if network in in_torchvision:
        with torch.random.fork_rng(devices=[]):
            return models.get_model(network, **timm_args)
    hint = suggestion(network, [*PRESETS, *REGISTERED, *timm.list_models(), *in_torchvision])
    raise InputError(
        f"Unknown model {network!r}. {hint or 'Name a preset, or a model of timm or torchvision.'}"
    )


def anatomy_of(module: nn.Module, input_size: ImageSize) -> Anatomy:
    traced = trace(module, input_size)
    if input_size is None and stated_size(module) != (size := traced.images.shape[2:]):
        logger.warning(
            "The network states no input size. It is measured at %d×%d px; pass input_size.", *size
        )
    return Anatomy(traced)


def ratio_of(anatomy: Anatomy) -> float | None:
    return wd_ratio(anatomy.depths, anatomy.widths) if 2 <= len(anatomy.stages) <= MAX_STAGES else None


def measured_cost(anatomy: Anatomy) -> Cost:
    module = anatomy.trace.model
    return Cost(
        sum(parameter.numel() for parameter in module.parameters()),
        count_macs(module, anatomy.trace.images.clone())[0],
        ratio_of(anatomy),
    )


def cost(network: Network, *, input_size: ImageSize = None) -> Cost:
    """Count the parameters and multiply-accumulates (MACs) of a network.

    A spec is counted without allocating its weights. A module is run once on one image, and left as it was.
    Its stages are the runs of residual blocks that have one output shape.

    Args:
        network: A `NetworkSpec`, any `nn.Module`, or the name of a preset, a registered spec, or a model of
            timm or torchvision.
        input_size: One side or (height, width), or for a module also (channels, height, width). `None` takes
            the size that the network states. Where it states none, a warning names the size that was used.

    Returns:
        A `Cost` with the parameters, the MACs for one image and the WD ratio.

    Examples:
        >>> import torchvision
        >>> from ra_blocks import cost
        >>> size = cost("ra_resnet50")
        >>> size.params, round(size.macs / 1e9, 2), round(size.wd_ratio, 2)
        (26143228, 6.17, 8.99)
        >>> cost(torchvision.models.resnet18())
        Cost(params=11689512, macs=1814073344, wd_ratio=74.66666666666667)
    """
    found = spec_or_module(network)
    if isinstance(found, nn.Module):
        return measured_cost(anatomy_of(found, input_size))
    spec = found if input_size is None else found.replace(input_size=input_size)
    ratio = wd_ratio(spec.depths, spec.widths) if len(spec.depths) > 1 else None
    return Cost(*totals(spec, spec.depths, spec.widths), ratio)
