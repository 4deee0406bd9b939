"""A faster way through a Ra WRN on a CPU, for attacks, which want no gradient but the images'.

Activations are channels-last, and elementwise work sees them as rows of W·C values. PyTorch's
loops run along the last axis, and are several times slower where that is a few channels.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeGuard, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ra_blocks.layers.blocks import BasicBlock
from ra_blocks.layers.squeeze_excite import SqueezeExcite
from ra_blocks.speed.channels_last import NARROWEST_SHARED_NORM, allows_channels_last, is_stock
from ra_blocks.speed.folding import folded_weights, is_foldable, scale_and_shift

if TYPE_CHECKING:
    from ra_blocks.models.network import RaNet

_FEWEST_VALUES = 2**19
"""Below this many values in the first stage's activations, the extra calls cost more than they save."""


def _rows(x: Tensor) -> Tensor:
    """View feature maps (N, C, H, W) as rows (N, H, W·C). It copies nothing if they are channels-last."""
    return x.permute(0, 2, 3, 1).flatten(2)


def _feature_maps(rows: Tensor, channels: int) -> Tensor:
    """The inverse of `_rows`."""
    return rows.unflatten(2, (-1, channels)).permute(0, 3, 1, 2)


def _tiled(values: Tensor, rows: Tensor) -> Tensor:
    """Values of shape (C,) or (N, 1, C), repeated along a row."""
    return values.unsqueeze(-2).expand(*values.shape[:-1], rows.shape[-1] // values.shape[-1], -1).flatten(-2)


def _channel_sums(rows: Tensor, channels: int) -> Tensor:
    return rows.sum(1).view(len(rows), -1, channels).sum(1, keepdim=True)


class _GatedSum(torch.autograd.Function):
    """A block's residual sum with its SE gate: `skip + branch * gate(channel means of branch)`.

    The backward pass is written out, so that it takes half as many passes over memory as autograd's.
    """

    @staticmethod
    def forward(
        ctx: Any, skip: Tensor, branch: Tensor, gate: Callable[[Tensor], Tensor], channels: int
    ) -> Tensor:
        ctx.pixels = branch[0].numel() // channels
        with torch.enable_grad():
            ctx.means = (_channel_sums(branch.detach(), channels) / ctx.pixels).requires_grad_()
            ctx.gates = gate(ctx.means.view(-1, channels, 1, 1)).view_as(ctx.means)
        gates = _tiled(ctx.gates, branch)
        ctx.save_for_backward(branch, gates)
        return torch.addcmul(skip, branch, gates)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        branch, gates = ctx.saved_tensors
        product = gradient * branch
        grad_gates = _channel_sums(product, ctx.means.shape[2])
        (grad_means,) = torch.autograd.grad(ctx.gates, ctx.means, grad_gates, retain_graph=True)
        grad_branch = torch.addcmul(_tiled(grad_means / ctx.pixels, branch), gradient, gates, out=product)
        return gradient, grad_branch, None, None


class _BatchStatistics(torch.autograd.Function):
    """BatchNorm in train mode, on rows.

    The mean and variance are first taken for each of the W·C positions in a row, and then pooled by channel.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, norm: Any) -> Tensor:
        channels, count = norm.num_features, rows.numel() // norm.num_features
        means, variances = (
            values.view(-1, channels)
            for values in torch.batch_norm_update_stats(rows.flatten(0, 1), None, None, 0)
        )
        mean = means.mean(0)
        variance = (variances + (means - mean).square()).mean(0)
        norm.running_mean.lerp_(mean, norm.momentum)
        norm.running_var.lerp_(variance * count / (count - 1), norm.momentum)
        norm.num_batches_tracked += 1
        inverse_std = (variance + norm.eps).rsqrt()
        scale = norm.weight * inverse_std
        ctx.save_for_backward(rows, mean, inverse_std, scale)
        return torch.addcmul(_tiled(norm.bias - mean * scale, rows), rows, _tiled(scale, rows))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, mean, inverse_std, scale = ctx.saved_tensors
        scales, means, inverse_stds = (_tiled(values, rows) for values in (scale, mean, inverse_std))
        flat = gradient.flatten(0, 1), rows.flatten(0, 1)
        _, *sums = torch.ops.aten.native_batch_norm_backward(
            *flat, scales, None, None, means, inverse_stds, True, 0, [False, True, True]
        )
        mean_grad_weight, mean_grad_bias = (
            values.view(-1, len(mean)).mean(0) / len(flat[0]) for values in sums
        )
        slope = -scale * inverse_std * mean_grad_weight
        grad_rows = torch.addcmul(_tiled(-scale * mean_grad_bias - slope * mean, rows), gradient, scales)
        return grad_rows.addcmul_(rows, _tiled(slope, rows)), None


def _is_standard_norm(norm: nn.Module) -> TypeGuard[nn.BatchNorm2d]:
    return is_foldable(norm) and bool(norm.momentum)


def _normalized(norm: nn.Module, x: Tensor) -> Tensor:
    rows, channels = _rows(x), x.shape[1]
    if _is_standard_norm(norm) and not norm.training:
        scale, shift = scale_and_shift(norm)
        return _feature_maps(torch.addcmul(_tiled(shift, rows), rows, _tiled(scale, rows)), channels)
    if _is_standard_norm(norm) and channels < NARROWEST_SHARED_NORM and len(x) > 1:
        return _feature_maps(_BatchStatistics.apply(rows, norm), channels)
    return norm(x)


def _block_forward(block: BasicBlock, x: Tensor) -> Tensor:
    """What `BasicBlock.forward` computes."""
    branch, conv = block.act1(_normalized(block.norm1, x)), block.conv1
    if isinstance(shortcut := block.shortcut, nn.Conv2d):
        # Striding first keeps clear of the crash that `allows_channels_last` describes.
        strided = branch if shortcut.stride == (1, 1) else F.avg_pool2d(branch, 1, shortcut.stride)
        x = F.conv2d(strided, shortcut.weight, shortcut.bias)
    if _is_standard_norm(block.norm2) and not block.norm2.training:
        branch = conv._conv_forward(block.pad(branch), *folded_weights(conv, block.norm2))
    else:
        branch = _normalized(block.norm2, conv(block.pad(branch)))
    branch = block.conv2(block.act2(branch))
    se = block.se
    if type(se) is not SqueezeExcite:
        return x + block.drop_path(se(branch))

    def gate(means: Tensor) -> Tensor:
        return block.drop_path(se.gate(means))

    return _feature_maps(_GatedSum.apply(_rows(x), _rows(branch), gate, x.shape[1]), x.shape[1])


def _is_standard_block(block: nn.Module) -> bool:
    if type(block) is not BasicBlock or type(block.conv1) is not nn.Conv2d:
        return False
    shortcut = block.shortcut
    return shortcut is None or (
        type(shortcut) is nn.Conv2d
        and (shortcut.kernel_size, shortcut.padding, shortcut.groups) == ((1, 1), (0, 0), 1)
    )


class FrozenPass(nn.Module):
    """A faster forward and backward pass through a `RaNet`, for gradients with respect to the images.

    It uses the weights, modes and running statistics of `model`. Never train through it: the gradients
    of the weights are incomplete.
    """

    def __init__(self, model: RaNet) -> None:
        super().__init__()
        self.model, self.training = model, model.training

    @staticmethod
    def suits(model: RaNet, device: torch.device) -> bool:
        """Whether this `RaNet` is an unaltered one of basic blocks, on a CPU."""
        return (
            device.type == "cpu"
            and is_stock(model)
            and allows_channels_last(model.stem, device)
            and all(
                type(stage) is nn.Sequential and all(map(_is_standard_block, stage)) for stage in model.stages
            )
        )

    def forward(self, images: Tensor) -> Tensor:
        model = self.model
        is_small = images[:, 0].numel() * model.spec.widths[0] < _FEWEST_VALUES
        if (
            is_small
            or model.grad_checkpointing
            or torch.compiler.is_compiling()
            or torch.is_autocast_enabled("cpu")
        ):
            return model(images)
        return self.lean(images)

    def lean(self, images: Tensor) -> Tensor:
        """The faster pass itself, at any size."""
        model = self.model
        x = images.clone(memory_format=torch.channels_last)
        if x.requires_grad:  # Attacked images must not carry this layout into the model itself.
            x.register_hook(Tensor.contiguous)
        x = model.stem(x)
        for stage in model.stages:
            for block in cast(Iterable[BasicBlock], stage):
                x = _block_forward(block, x)
        for layer in model.norm if type(model.norm) is nn.Sequential else [model.norm]:
            x = _normalized(layer, x)
        return model.forward_head(x)
