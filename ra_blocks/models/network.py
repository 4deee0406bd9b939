"""The network that a spec describes, with timm's model interface."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from timm.layers import ClassifierHead
from timm.models import checkpoint_seq
from timm.models._features import feature_take_indices
from torch import Tensor, nn

from ra_blocks.core.arguments import check_choice, check_number
from ra_blocks.core.errors import InputError
from ra_blocks.core.limits import MAX_PARAMETERS
from ra_blocks.layers.activations import create_activation
from ra_blocks.layers.normalization import Normalize, create_norm
from ra_blocks.models.cost import totals
from ra_blocks.models.parts import BLOCKS, build_block, build_stem, first_stage_stride
from ra_blocks.models.presets import get_spec
from ra_blocks.models.spec import NetworkSpec

_POOLINGS = ("avg", "max", "avgmax", "catavgmax")


class _NormalizingStem(nn.Module):
    """timm's feature extractors replay a model's children, so normalisation has to be in one."""

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__()
        self.normalize = Normalize(spec.mean, spec.std)
        self.body = build_stem(spec)

    def forward(self, x: Tensor) -> Tensor:
        return self.body(self.normalize(x))


def check_parameter_limit(spec: NetworkSpec) -> None:
    """Refuse a network with too many parameters, before any are allocated.

    The estimate counts a registered stem or block as a built-in one, so that the user's code need not run.
    """
    block = spec.block if spec.block in BLOCKS.built_in else "basic"
    like = spec.replace(stem="cifar", block=block, omit_activations=(), norm_layer="batch")
    if (params := totals(like, spec.depths, spec.widths)[0]) > MAX_PARAMETERS:
        raise InputError(
            f"depths {list(spec.depths)} and widths {list(spec.widths)} make about {params:,} parameters, "
            f"over the limit of {MAX_PARAMETERS:,}."
        )


def _check_pooling(global_pool: str | None) -> None:
    """timm ignores case, and has a variant of each pooling whose name starts with `fast`."""
    if global_pool is not None and (name := str(global_pool).lower().removeprefix("fast").lstrip("_")):
        check_choice("global_pool", name, _POOLINGS)


class RaNet(nn.Module):
    """The residual image classifier that a `NetworkSpec` describes, with timm's model interface.

    It maps pixels (N, in_chans, H, W) in [0, 1] to logits (N, num_classes), and normalises the pixels
    itself. H and W need not be the spec's `input_size`. The attribute `spec` holds the spec that was built.

    Args:
        spec: A `NetworkSpec`, or the name of a preset or registered spec.
        in_chans: The number of image channels, if it should differ from the spec's.
        num_classes: The number of classes, if it should differ from the spec's. With 0, the network
            returns pooled features instead of logits.
        global_pool: The pooling before the classifier: `"avg"`, `"max"`, `"avgmax"`, `"catavgmax"`, or
            `""` for none.
        drop_rate: The probability of dropout before the classifier.
        drop_path_rate: The stochastic depth of the last block. It rises linearly from 0 at the first block.
        device: The device to create the weights on. `"meta"` allocates nothing.
        dtype: The floating-point type of the weights.

    Examples:
        >>> import torch
        >>> from ra_blocks import RaNet
        >>> model = RaNet("ra_wrn_tiny", num_classes=5).eval()
        >>> images = torch.rand(2, 3, 32, 32)
        >>> model(images).shape
        torch.Size([2, 5])
        >>> maps = model.forward_intermediates(images, intermediates_only=True)
        >>> [tuple(features.shape[1:]) for features in maps]  # The stem and three stages.
        [(8, 32, 32), (8, 32, 32), (32, 16, 16), (64, 8, 8)]
    """

    def __init__(
        self,
        spec: NetworkSpec | str,
        *,
        in_chans: int | None = None,
        num_classes: int | None = None,
        global_pool: str = "avg",
        drop_rate: float = 0.0,
        drop_path_rate: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        changes = {"in_chans": in_chans, "num_classes": num_classes}
        self.spec = spec = get_spec(spec).replace(**{k: v for k, v in changes.items() if v is not None})
        check_parameter_limit(spec)
        _check_pooling(global_pool)
        self.drop_rate = check_number("drop_rate", drop_rate, 0, 1)
        self.drop_path_rate = check_number("drop_path_rate", drop_path_rate, 0, 1)
        self.in_chans, self.num_classes = spec.in_chans, spec.num_classes
        self.grad_checkpointing = False
        with nullcontext() if device is None else torch.device(device):
            self.stem = _NormalizingStem(spec)
            self.stages = self._build_stages()
            self.num_features: int = self.feature_info[-1]["num_chs"]
            self.norm: nn.Module = nn.Identity()
            if BLOCKS[spec.block].preactivation and spec.final_norm:
                self.norm = nn.Sequential(
                    create_norm(spec.norm_layer, self.num_features, spec.bn_momentum),
                    create_activation(spec.activation),
                )
            self.head = ClassifierHead(self.num_features, spec.num_classes, global_pool, drop_rate)
        self.head_hidden_size: int = self.head.num_features
        if dtype is not None:
            self.to(dtype)
        if not self.stem.normalize.mean.is_meta:
            self.init_weights(needs_reset=False)

    def _build_stages(self) -> nn.Sequential:
        spec = self.spec
        channels, reduction = spec.stem_width, int(self.stem.body.reduction)
        self.feature_info: list[dict[str, Any]] = [
            {"num_chs": channels, "reduction": reduction, "module": "stem"}
        ]
        total = sum(spec.depths)
        rates = (self.drop_path_rate * i / max(total - 1, 1) for i in range(total))
        stages = nn.Sequential()
        for index, (depth, width) in enumerate(zip(spec.depths, spec.widths, strict=True)):
            stride = 2 if index else first_stage_stride(spec, reduction)
            stage = nn.Sequential()
            for position in range(depth):
                block = build_block(spec, channels, width, 1 if position else stride, next(rates))
                channels = block.out_channels
                stage.append(block)
            stages.append(stage)
            reduction *= stride
            self.feature_info.append(
                {"num_chs": channels, "reduction": reduction, "module": f"stages.{index}"}
            )
        return stages

    @torch.jit.ignore
    def init_weights(self, needs_reset: bool = True) -> None:
        """Draw new weights for the convolutions and linear layers.

        A block or stem that has an `init_weights()` of its own is called afterwards.

        Args:
            needs_reset: Whether to reset the other layers too, such as BatchNorm and learned activations.
                They need it after `to_empty`.
        """
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out")
            elif isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=0.01)
            elif needs_reset and callable(reset := getattr(module, "reset_parameters", None)):
                reset()
            if isinstance(module, nn.Conv2d | nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)
        blocks = [block for stage in self.stages.children() for block in stage.children()]
        for part in (self.stem.body, *blocks):
            if callable(own := getattr(part, "init_weights", None)):
                own()
        self.init_non_persistent_buffers()

    @torch.jit.ignore
    def init_non_persistent_buffers(self) -> None:
        """Fill in the input statistics, which the state dict does not hold."""
        self.stem.normalize.init_non_persistent_buffers()

    @torch.jit.ignore
    def group_matcher(self, coarse: bool = False) -> dict[str, object]:
        """The patterns by which timm groups parameters, as for layer-wise learning-rate decay.

        Args:
            coarse: Whether to make one group for each stage, rather than for each block.

        Returns:
            Regular expressions for parameter names, under the keys `stem` and `blocks`.
        """
        blocks = r"^stages\.(\d+)" if coarse else r"^stages\.(\d+)\.(\d+)"
        return {"stem": r"^stem", "blocks": [(blocks, None), (r"^norm", (99999,))]}

    @torch.jit.ignore
    def set_grad_checkpointing(self, enable: bool = True) -> None:
        """Save memory by recomputing each block's activations in the backward pass.

        Args:
            enable: Whether to turn gradient checkpointing on or off.
        """
        self.grad_checkpointing = enable

    @torch.jit.ignore
    def get_classifier(self) -> nn.Module:
        """Return the last linear layer, which is an `nn.Identity` if there are no classes."""
        return self.head.fc

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        """Replace the classifier with a new, untrained one, and update `spec`.

        Args:
            num_classes: The new number of classes. 0 removes the classifier.
            global_pool: The new pooling, as for the constructor. `None` keeps the present one.
        """
        _check_pooling(global_pool)
        self.spec = self.spec.replace(num_classes=num_classes)
        self.num_classes = num_classes
        like = self.stem.normalize.mean
        self.head.reset(
            num_classes, global_pool, in_features=self.num_features, device=like.device, dtype=like.dtype
        )
        self.head_hidden_size = self.head.num_features

    def forward_intermediates(
        self,
        x: Tensor,
        indices: int | Sequence[int] | None = None,
        norm: bool = False,
        stop_early: bool = False,
        output_fmt: str = "NCHW",
        intermediates_only: bool = False,
    ) -> list[Tensor] | tuple[Tensor, list[Tensor]]:
        """Run the network without its head, and collect the feature maps of the stem and the stages.

        Args:
            x: Pixels (N, C, H, W) in [0, 1].
            indices: Which feature maps to return, where 0 is the stem and 1 the first stage. A number n
                means the last n, and `None` means all.
            norm: Whether to apply the final BatchNorm and activation to the last stage's feature map.
                Only networks of pre-activation blocks have them.
            stop_early: Whether to skip the stages after the last one in `indices`.
            output_fmt: The layout of the feature maps. Only `"NCHW"` is supported.
            intermediates_only: Whether to return the list of feature maps alone.

        Returns:
            The final features and the list of feature maps, or only that list with `intermediates_only`.
        """
        check_choice("output_fmt", output_fmt, ["NCHW"])
        last = len(self.stages)
        wanted, deepest = feature_take_indices(last + 1, indices)  # type: ignore[arg-type]
        intermediates = []
        parts: Iterable[nn.Module] = [self.stem, *self.stages][: (deepest if stop_early else last) + 1]
        for index, part in enumerate(parts):
            x = checkpoint_seq(part, x) if index and self.grad_checkpointing else part(x)
            before_norm = x
            if index == last and (norm or not intermediates_only):
                x = self.norm(x)
            if index in wanted:
                intermediates.append(x if norm else before_norm)
        return intermediates if intermediates_only else (x, intermediates)

    def prune_intermediate_layers(
        self, indices: int | Sequence[int] = 1, prune_norm: bool = False, prune_head: bool = True
    ) -> list[int]:
        """Remove the stages that `forward_intermediates` does not need for some feature maps.

        Args:
            indices: The feature maps to keep, as for `forward_intermediates`.
            prune_norm: Whether to remove the final BatchNorm and activation. They are always removed
                along with the last stage.
            prune_head: Whether to remove the pooling and the classifier.

        Returns:
            The indices of those feature maps, counted from the stem.
        """
        wanted, deepest = feature_take_indices(len(self.stages) + 1, indices)  # type: ignore[arg-type]
        if prune_norm or deepest < len(self.stages):
            self.norm = nn.Identity()
        self.stages = nn.Sequential(*list(self.stages)[:deepest])
        self.feature_info = self.feature_info[: deepest + 1]
        self.num_features = self.feature_info[-1]["num_chs"]
        if prune_head:
            self.reset_classifier(0, "")
        return wanted

    def forward_features(self, x: Tensor) -> Tensor:
        """Run everything before the pooling and the classifier.

        Args:
            x: Pixels (N, C, H, W) in [0, 1].

        Returns:
            The last feature map, of shape (N, num_features, H', W').
        """
        x = self.stem(x)
        if self.grad_checkpointing and not torch.jit.is_scripting():
            x = checkpoint_seq(self.stages, x, flatten=True)
        else:
            x = self.stages(x)
        return self.norm(x)

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        """Pool a feature map and classify it.

        Args:
            x: The output of `forward_features`.
            pre_logits: Whether to stop before the last linear layer.

        Returns:
            Logits (N, num_classes), or with `pre_logits` the pooled features (N, head_hidden_size).
        """
        return self.head(x, pre_logits=True) if pre_logits else self.head(x)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))
