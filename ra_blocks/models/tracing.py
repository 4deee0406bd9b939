"""What any module computes, recorded by running images through it once.

A run sees every way of writing a network, where `torch.fx` stops at the first branch on a shape.
"""

import inspect
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ra_blocks.attacks.guard import device_of, untouched, watching
from ra_blocks.core.arguments import check_size
from ra_blocks.core.errors import InputError, first_line
from ra_blocks.layers.rerouting import kinked_call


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


def tensors_in(value: object) -> list[Tensor]:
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
                self.outputs = tensors_in(model(given))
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
        given = tensors_in((args, kwargs))
        inputs = [self._step_of[id(tensor)][0] for tensor in given if id(tensor) in self._step_of]
        if inputs and (made := tensors_in(output)):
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


def _sizes_to_try(model: nn.Module, first: nn.Conv2d | None) -> Iterator[tuple[int, int]]:
    if stated := stated_size(model):
        yield stated
    sides = (224, 32, 64, 28) if first is not None and first.stride[0] > 1 else (32, 28, 64, 224)
    yield from ((side, side) for side in sides)


def probe_images(model: nn.Module, shape: Sequence[int], count: int = 1) -> Tensor:
    """Seeded noise in [0, 1], on the model's device and of its floating-point type."""
    dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)
    noise = torch.rand(count, *shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return noise.to(device_of(model), dtype)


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
