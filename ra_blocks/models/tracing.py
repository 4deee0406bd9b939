"""What any module computes, and its stem, residual blocks and stages, found by running it once.

A run sees every way of writing a network, where `torch.fx` stops at the first branch on a shape.
"""

import inspect
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ra_blocks.core.arguments import check_size
from ra_blocks.core.errors import InputError, first_line
from ra_blocks.core.guard import device_of, differ, untouched, watching
from ra_blocks.core.passes import uncounted
from ra_blocks.models.edits import RelaxingActivation, dtype_of, kinked_call


@dataclass(eq=False, repr=False)
class Step:
    """One call of a torch function on something that depends on the images.

    Attributes:
        owners: The modules that were running, by name, from the network itself to the one that called it.
        weight: The shape of its weight, for a convolution or a linear layer.
        kink: The kinked activation that it computes, with its slope.
        constants: The plain numbers among its arguments.
        fork: The last step that every path from the images to this one passes.
        users: The steps that take its output.
        made_by: The modules that returned its output, in the order that they did.
    """

    index: int
    function: str
    inputs: list["Step"]
    shape: tuple[int, ...]
    owners: tuple[str, ...] = ()
    weight: tuple[int, ...] = ()
    kink: tuple[str, float] | None = None
    constants: tuple[float, ...] = ()
    fork: "Step | None" = None
    users: list["Step"] = field(default_factory=list)
    made_by: list[str] = field(default_factory=list)

    @property
    def owner(self) -> str:
        return self.owners[-1]

    @property
    def is_conv(self) -> bool:
        return self.function == "conv2d"

    @property
    def kernel(self) -> int:
        return min(self.weight[2:]) if self.is_conv else 0

    def since(self, start: "Step") -> list["Step"]:
        """The steps on the paths from `start` to this one, in order, with this one and without `start`."""
        found, waiting = set(), [self]
        while waiting:
            if (step := waiting.pop()).index > start.index and step not in found:
                found.add(step)
                waiting += step.inputs
        return sorted(found, key=lambda step: step.index)


def _common_fork(steps: Sequence[Step]) -> Step:
    """The last step that every path from the images to any of `steps` passes."""
    reached = set(steps)
    while len(reached) > 1:
        latest = max(reached, key=lambda step: step.index)
        reached = (reached - {latest}) | {latest.fork or latest}
    return reached.pop()


def _tensors_in(value: object) -> list[Tensor]:
    """The tensors in a nested value, including the mappings that Hugging Face's models return."""
    leaves = tree_leaves(dict(value) if isinstance(value, Mapping) else value)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


class Trace(TorchFunctionMode):
    """The steps of one forward pass in eval mode, which leaves the model as it was.

    Attributes:
        steps: The steps in the order that they ran. The first stands for the images.
        calls: How often each module ran, by name.
        outputs: The tensors that the model returned.
    """

    def __init__(self, model: nn.Module, images: Tensor) -> None:
        super().__init__()
        self.model, self.images = model, images
        self.steps = [Step(0, "images", [], tuple(images.shape))]
        self.calls: Counter[str] = Counter()
        self._running: list[str] = []
        given = images.clone()
        # Each tensor is held beside the step that made it, so that its id is not reused.
        self._step_of = {id(given): (self.steps[0], given)}
        with ExitStack() as stack:
            for name, module in model.named_modules():
                self._watch(name, module, stack)
            with untouched(model), torch.no_grad(), watching(self):
                self.outputs = _tensors_in(model(given))
        self._step_of.clear()

    def _watch(self, name: str, module: nn.Module, stack: ExitStack) -> None:
        def enter(*_: object) -> None:
            self.calls[name] += 1
            self._running.append(name)

        def leave(_: object, __: object, output: object) -> None:
            self._running.pop()
            if id(output) in self._step_of:
                self._step_of[id(output)][0].made_by.append(name)

        stack.enter_context(module.register_forward_pre_hook(enter))
        stack.enter_context(module.register_forward_hook(leave))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        given = _tensors_in((args, kwargs))
        inputs = [self._step_of[id(tensor)][0] for tensor in given if id(tensor) in self._step_of]
        if inputs and (made := _tensors_in(output)):
            # ATen's operators get no name: a relaxing activation calls them, and must not count as kinked.
            name = func.__name__.strip("_") if inspect.isroutine(func) else ""
            step = Step(
                index=len(self.steps),
                function={"iadd": "add", "radd": "add", "imul": "mul", "rmul": "mul"}.get(name, name),
                inputs=inputs,
                shape=tuple(made[0].shape),
                owners=tuple(self._running),
                weight=tuple(given[1].shape) if name in ("conv2d", "linear") else (),
                kink=kinked_call(func, args, kwargs),
                constants=tuple(value for value in args if type(value) in (int, float)),
                fork=_common_fork(inputs),
            )
            self.steps.append(step)
            for source in inputs:
                source.users.append(step)
            self._step_of |= {id(tensor): (step, tensor) for tensor in made}
        return output

    def module(self, name: str) -> nn.Module:
        return self.model.get_submodule(name)


class Unfused(TorchFunctionMode):
    """Changes no call. But PyTorch's transformer layers take no fused path while any mode is active."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


def outputs_of(model: nn.Module, images: Tensor) -> list[Tensor]:
    """The tensors that the model returns in eval mode. It is left as it was, and nothing is compiled."""
    with untouched(model), torch.no_grad(), uncounted(), watching(Unfused()):
        return _tensors_in(model(images.clone()))


def same_outputs(wanted: Sequence[Tensor], found: Sequence[Tensor], tolerance: float) -> bool:
    """Whether two networks' outputs agree within `tolerance`, or within the rounding of their type."""
    return len(wanted) == len(found) and not any(
        differ(first, second, max(tolerance, 8 * torch.finfo(first.dtype).eps))
        for first, second in zip(wanted, found, strict=True)
        if first.is_floating_point() and not first.is_meta
    )


def _torchvision_size(kind: type) -> int | None:
    if not kind.__module__.startswith("torchvision.models"):
        return None
    return 299 if kind.__name__ == "Inception3" else 224


def stated_size(model: nn.Module) -> tuple[int, int] | None:
    """The (height, width) that a network of ours, of timm or of torchvision says it was made for."""
    for module in model.modules():
        config = getattr(module, "pretrained_cfg", None)
        sizes = (
            getattr(getattr(module, "spec", module), "input_size", None),
            getattr(getattr(module, "patch_embed", None), "img_size", None),
            getattr(module, "image_size", None),
            config.get("input_size") if isinstance(config, Mapping) else None,
            _torchvision_size(type(module)),
        )
        for size in sizes:
            if isinstance(size, int):
                return size, size
            if isinstance(size, list | tuple) and len(size) in (2, 3):
                return size[-2], size[-1]
    return None


def note_image_shape(model: nn.Module, shape: Sequence[int]) -> None:
    """Record the (channels, height, width) that a network is trained on, for its checkpoints and exports."""
    vars(getattr(model, "_orig_mod", model))["_trained_image_shape"] = list(shape)


def noted_image_shape(model: nn.Module) -> list[int] | None:
    return next(filter(None, (vars(module).get("_trained_image_shape") for module in model.modules())), None)


def _sizes_to_try(model: nn.Module, first: nn.Conv2d | None) -> Iterator[tuple[int, int]]:
    if stated := stated_size(model):
        yield stated
    if noted := noted_image_shape(model):
        yield noted[-2], noted[-1]
    sides = (224, 32, 64, 28) if first is not None and first.stride[0] > 1 else (32, 28, 64, 224)
    yield from ((side, side) for side in sides)


def probe_images(model: nn.Module, shape: Sequence[int], count: int = 1) -> Tensor:
    """Seeded noise in [0, 1], on the model's device and of its floating-point type."""
    noise = torch.rand(count, *shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return noise.to(device_of(model), dtype_of(model))


def trace(model: nn.Module, input_size: int | Sequence[int] | None = None) -> Trace:
    """Trace at `input_size`, or else at the size that the model states or the first usual one that runs.

    `input_size` is one side, (height, width) or (channels, height, width).
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"The network must be a built torch.nn.Module, not {model!r}.")
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise InputError(
            "The layers of a TorchScript module cannot be seen. Pass the module that was scripted."
        )
    first = next((module for module in model.modules() if isinstance(module, nn.Conv2d)), None)
    channels = [first.in_channels, 3, 1] if first is not None and 0 < first.in_channels <= 16 else [3, 1]
    if isinstance(input_size, Sequence) and len(input_size) == 3:
        channels, input_size = [input_size[0]], input_size[1:]
    sizes = _sizes_to_try(model, first) if input_size is None else [check_size("input_size", input_size)]
    failures = []
    for shape in dict.fromkeys((count, *size) for size in sizes for count in channels):
        try:
            return Trace(model, probe_images(model, shape))
        except (RuntimeError, AssertionError, ValueError, TypeError) as error:
            failures.append((shape, error))
    shape, cause = failures[0]
    raise InputError(
        f"The network does not run on images of shape {shape} ({first_line(cause)}). "
        "Pass the size that it takes, as in input_size=(3, 64, 64)."
    ) from cause


# The parts of a network, read from its trace.


SMOOTH = ("silu", "gelu", "mish", "softplus")
OTHER_KINKS = ("prelu", "rrelu", "elu", "selu", "celu", "hardtanh", "threshold")
"""Activations that are not smooth, and that a retrofit has no rule to replace."""

_SPLITS = ("split", "chunk", "tensor_split")


def _weighted(steps: list[Step]) -> list[Step]:
    return [step for step in steps if step.weight]


def _is_gate(step: Step) -> bool:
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
        return [step for step in self.branch if _is_gate(step)]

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
