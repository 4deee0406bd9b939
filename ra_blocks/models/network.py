"""The network that a spec describes, with timm's model interface."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any, cast

import torch
from timm.layers import ClassifierHead
from timm.models import checkpoint_seq
from timm.models._features import feature_take_indices
from torch import Tensor, nn

from ra_blocks.arguments import check_choice, check_number
from ra_blocks.errors import InputError
from ra_blocks.io.limits import MAX_PARAMETERS
from ra_blocks.layers.activations import create_activation
from ra_blocks.layers.normalize import Normalize
from ra_blocks.models.cost import cost
from ra_blocks.models.parts import BLOCKS, STEMS, first_stage_stride
from ra_blocks.models.presets import get_spec
from ra_blocks.models.spec import NetworkSpec
from ra_blocks.speed.folding import folded_copy
from ra_blocks.speed.frozen import FrozenPass

_POOLINGS = ("avg", "max", "avgmax", "catavgmax")


class _NormalizingStem(nn.Module):
    """timm's feature extractors replay a model's children, so normalisation has to be in one."""

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__()
        self.normalize = Normalize(spec.mean, spec.std)
        self.body = STEMS[spec.stem](spec)

    def forward(self, x: Tensor) -> Tensor:
        return self.body(self.normalize(x))


def _check_size(spec: NetworkSpec) -> None:
    """Refuse a network with too many parameters, before any are allocated.

    The estimate counts a registered stem or block as a built-in one, so that the user's code need not run.
    """
    like = spec.replace(
        stem="cifar", block=spec.block if spec.block == "bottleneck" else "basic", omit_activations=()
    )
    if (params := cost(like).params) > MAX_PARAMETERS:
        raise InputError(
            f"depths {list(spec.depths)} and widths {list(spec.widths)} make about {params:,} parameters, "
            f"over the limit of {MAX_PARAMETERS:,}."
        )


def _check_pooling(global_pool: str | None) -> None:
    """timm ignores case, and has a variant of each pooling whose name starts with `fast`."""
    if global_pool is not None and (name := str(global_pool).lower().removeprefix("fast").lstrip("_")):
        check_choice("global_pool", name, _POOLINGS)


class RaNet(nn.Module):
    """A residual classifier from pixels in [0, 1] to logits.

    Args:
        spec: A `NetworkSpec`, or the name of a preset.
        in_chans, num_classes: Replace those of the spec.
        drop_rate: Dropout before the classifier.
        drop_path_rate: Stochastic depth of the last block, rising linearly from 0 at the first.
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
        _check_size(spec)
        _check_pooling(global_pool)
        check_number("drop_rate", drop_rate, 0, 1)
        self.in_chans, self.num_classes = spec.in_chans, spec.num_classes
        self.grad_checkpointing = False
        with nullcontext() if device is None else torch.device(device):
            self.stem = _NormalizingStem(spec)
            self.stages = self._build_stages(check_number("drop_path_rate", drop_path_rate, 0, 1))
            self.num_features: int = self.feature_info[-1]["num_chs"]
            self.norm: nn.Module = nn.Identity()
            if BLOCKS[spec.block].preactivation:
                self.norm = nn.Sequential(
                    nn.BatchNorm2d(self.num_features, momentum=spec.bn_momentum),
                    create_activation(spec.activation),
                )
            self.head = ClassifierHead(self.num_features, spec.num_classes, global_pool, drop_rate)
        self.head_hidden_size: int = self.head.num_features
        if dtype is not None:
            self.to(dtype)
        if not self.stem.normalize.mean.is_meta:
            self.init_weights(needs_reset=False)

    def _build_stages(self, drop_path_rate: float) -> nn.Sequential:
        spec = self.spec
        channels, reduction = spec.stem_width, int(cast(int, self.stem.body.reduction))
        self.feature_info: list[dict[str, Any]] = [
            {"num_chs": channels, "reduction": reduction, "module": "stem"}
        ]
        total = sum(spec.depths)
        rates = (drop_path_rate * i / max(total - 1, 1) for i in range(total))
        stages = nn.Sequential()
        for index, (depth, width) in enumerate(zip(spec.depths, spec.widths, strict=True)):
            stride = 2 if index else first_stage_stride(spec, reduction)
            stage = nn.Sequential()
            for position in range(depth):
                block = BLOCKS[spec.block].build(
                    spec, channels, width, 1 if position else stride, next(rates)
                )
                channels = cast(int, block.out_channels)
                stage.append(block)
            stages.append(stage)
            reduction *= stride
            self.feature_info.append(
                {"num_chs": channels, "reduction": reduction, "module": f"stages.{index}"}
            )
        return stages

    @torch.jit.ignore
    def init_weights(self, needs_reset: bool = True) -> None:
        """Draw new weights. After `to_empty`, `needs_reset` also fills norms, activations and buffers."""
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out")
            elif isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=0.01)
            elif needs_reset and callable(reset := getattr(module, "reset_parameters", None)):
                reset()
            if isinstance(module, nn.Conv2d | nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)
        for part in (
            self.stem.body,
            *(block for stage in self.stages.children() for block in stage.children()),
        ):
            if callable(own := getattr(part, "init_weights", None)):
                own()
        self.init_non_persistent_buffers()

    @torch.jit.ignore
    def init_non_persistent_buffers(self) -> None:
        self.stem.normalize.init_non_persistent_buffers()

    @torch.jit.ignore
    def group_matcher(self, coarse: bool = False) -> dict[str, object]:
        blocks = r"^stages\.(\d+)" if coarse else r"^stages\.(\d+)\.(\d+)"
        return {"stem": r"^stem", "blocks": [(blocks, None), (r"^norm", (99999,))]}

    @torch.jit.ignore
    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.grad_checkpointing = enable

    @torch.jit.ignore
    def get_classifier(self) -> nn.Module:
        return self.head.fc

    @torch.jit.ignore
    def copy_for_attacks(self) -> nn.Module | None:
        """A faster eval-mode copy for `evaluate` to take gradients through, or `None` if there is none.

        The copy only guides the attack. The adversarial images are scored on this network itself.
        """
        folded = folded_copy(self)
        if folded is not None and FrozenPass.suits(folded, self.stem.normalize.mean.device):
            return FrozenPass(folded)
        return folded

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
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
        """The outputs of the stem (index 0) and the stages. `norm` applies to the last stage only."""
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
        """Drop the layers that `forward_intermediates(indices)` does not need."""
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
        x = self.stem(x)
        if self.grad_checkpointing and not torch.jit.is_scripting():
            x = checkpoint_seq(self.stages, x, flatten=True)
        else:
            x = self.stages(x)
        return self.norm(x)

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        return self.head(x, pre_logits=True) if pre_logits else self.head(x)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))
