"""The stem, residual blocks and stages of any network, read from its trace."""

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ra_blocks.layers.relaxing import RelaxingActivation
from ra_blocks.models.tracing import Step, Trace

SMOOTH = ("silu", "gelu", "mish", "softplus")
OTHER_KINKS = ("prelu", "rrelu", "elu", "selu", "celu", "hardtanh", "threshold")
"""Activations that are not smooth, and that a retrofit has no rule to replace."""

_SPLITS = ("split", "chunk", "tensor_split")


def _weighted(steps: list[Step]) -> list[Step]:
    return [step for step in steps if step.weight]


def is_gate(step: Step) -> bool:
    """Whether a step multiplies a feature map by factors computed from its channel means, as SE does."""
    if step.function != "mul" or len(step.inputs) != 2 or len(step.shape) != 4 or step.fork is None:
        return False
    steps = step.since(step.fork)
    has_weights = any(s.weight or s.function == "conv1d" for s in steps)
    return has_weights and any(s.function in ("mean", "adaptive_avg_pool2d", "avg_pool2d") for s in steps)


@dataclass(frozen=True)
class Residual:
    """A sum of a shortcut and a branch with more layers. Either may pass through further steps."""

    fork: Step
    branch: list[Step]
    shortcut: list[Step]
    total: Step

    @property
    def name(self) -> str:
        """The innermost module that holds the sum and the whole branch."""
        together = zip(self.total.owners, *(step.owners for step in _weighted(self.branch)), strict=False)
        return [names[0] for names in itertools.takewhile(lambda names: len(set(names)) == 1, together)][-1]

    @cached_property
    def gates(self) -> list[Step]:
        return [step for step in self.branch if is_gate(step)]

    @cached_property
    def ungated(self) -> list[Step]:
        """The branch without the steps that compute a gate's factors."""
        in_gates = {step for gate in self.gates if gate.fork for step in gate.since(gate.fork)}
        return [step for step in self.branch if step not in in_gates]

    @property
    def convs(self) -> list[Step]:
        return [step for step in self.ungated if step.is_conv]


def _residual(step: Step) -> Residual | None:
    fork = step.fork
    if step.function != "add" or len(step.inputs) != 2 or fork is None or fork.function in _SPLITS:
        return None
    if any(source.shape != step.shape for source in step.inputs):
        return None
    shortcut, branch = sorted((source.since(fork) for source in step.inputs), key=lambda s: len(_weighted(s)))
    is_lopsided = len(_weighted(shortcut)) < len(_weighted(branch)) or (
        any(s.kernel > 1 for s in branch) and not any(s.kernel > 1 for s in shortcut)
    )
    found = Residual(fork, branch, shortcut, step)
    # A skip around a gate alone is part of SE, and no block.
    return found if is_lopsided and (found.convs or not found.gates) else None


class Block(NamedTuple):
    """A block of a stage. As in a spec, `width` is a bottleneck's channels per group, or the output's."""

    shape: tuple[int, ...]
    width: int
    groups: int
    is_bottleneck: bool


class Anatomy:
    """The parts of a traced network that the design principles concern."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.residuals = [found for step in trace.steps if (found := _residual(step))]
        self.first_conv = next((step for step in trace.steps if step.is_conv), None)

    @cached_property
    def patch_size(self) -> int | None:
        """The side of the patches, if the stem cuts the image into patches that do not overlap."""
        conv = self.first_conv
        if conv is None or conv.kernel < 2 or conv.weight[2] != conv.weight[3]:
            return None
        layer = self.trace.module(conv.owner)
        is_patches = conv.shape[2:] == tuple(side // conv.kernel for side in conv.inputs[0].shape[2:])
        return conv.kernel if is_patches and getattr(layer, "stride", None) == conv.weight[2:] else None

    @cached_property
    def stem(self) -> list[Step]:
        """The steps before the first residual block. Without one, those before the fourth convolution."""
        steps = self.trace.steps
        if self.residuals:
            return self.residuals[0].fork.since(steps[0])
        convs = [step for step in steps if step.is_conv]
        return steps[1 : convs[3].index if len(convs) > 3 else None]

    @cached_property
    def stem_pool(self) -> Step | None:
        return next((s for s in self.stem if s.function.startswith(("max_pool2d", "avg_pool2d"))), None)

    @property
    def stem_kind(self) -> str:
        """The nearest value of a spec's `stem`."""
        if self.patch_size:
            return "patchify"
        if self.stem_pool:
            return "resnet"
        is_strided = self.first_conv and self.first_conv.shape[2] < self.first_conv.inputs[0].shape[2]
        return "postponed" if is_strided else "cifar"

    @property
    def stem_width(self) -> int:
        return next((step.weight[0] for step in reversed(self.stem) if step.weight), 0)

    @property
    def se_ratio(self) -> int | None:
        """The largest reduction from a block's or its gate's input, if every block has a gate."""
        ratios = []
        for block in self.residuals:
            layers = [step for gate in block.gates if gate.fork for step in _weighted(gate.since(gate.fork))]
            if len(layers) < 2:
                return None
            hidden, channels = layers[0].weight[:2]
            ratios.append(max(round(min(channels, block.fork.shape[1]) / hidden), 1))
        return max(ratios, default=None)

    @property
    def activations(self) -> list[str]:
        """The activations in the blocks' branches, outside their gates. A blend counts as `"relaxing"`."""
        found = []
        for step in (step for block in self.residuals for step in block.ungated):
            if any(isinstance(self.trace.module(name), RelaxingActivation) for name in step.owners):
                found.append("relaxing")
            elif step.kink or step.function in (*SMOOTH, *OTHER_KINKS):
                found.append(step.kink[0] if step.kink else step.function)
        return list(dict.fromkeys(found))

    @cached_property
    def stages(self) -> list[list[Block]]:
        """The runs of blocks that have one output shape.

        A module without a shortcut is a block too, if other modules of its class are residual blocks.
        """
        trace = self.trace
        names = {residual.name for residual in self.residuals}
        kinds = {type(trace.module(name)) for name in names}
        holders = {name for name in trace.calls if type(trace.module(name)) in kinds and name}
        # Sums written in the network's own `forward` have no module to stand for them.
        groups = [[*r.branch, r.total] for r in self.residuals if not r.name]
        for name, steps in itertools.groupby(
            trace.steps[1:], lambda step: next((o for o in reversed(step.owners) if o in holders), None)
        ):
            if name:
                groups.append(list(steps))
        blocks = [_block(steps) for steps in sorted(groups, key=lambda s: s[0].index) if _weighted(steps)]
        return [list(stage) for _, stage in itertools.groupby(blocks, lambda block: block.shape)]

    @property
    def depths(self) -> tuple[int, ...]:
        return tuple(len(stage) for stage in self.stages)

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(stage[-1].width for stage in self.stages)


def _block(steps: list[Step]) -> Block:
    shape, spatial = steps[-1].shape[1:], [step for step in steps if step.kernel > 1]
    if not spatial:  # A transformer's channels are those of its last linear layer.
        return Block(shape, _weighted(steps)[-1].weight[0], 1, False)
    conv = spatial[-1]
    per_group, before = conv.weight[1], conv.since(steps[0]) + steps[:1]
    is_bottleneck = per_group > 1 and any(step.kernel == 1 for step in before)
    groups = conv.inputs[0].shape[1] // per_group
    return Block(shape, per_group if is_bottleneck else shape[0], groups, is_bottleneck)
