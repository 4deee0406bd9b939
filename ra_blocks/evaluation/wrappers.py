"""Whatever maps images to logits, as a module that attacks can run."""

import copy
import itertools
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parameter import is_lazy

from ra_blocks.attacks.classifier import (
    OneOutputError,
    Statistics,
    as_logits,
    check_logits,
    forward_logits,
    on_pixels,
    two_classes,
)
from ra_blocks.attacks.objectives import logits_of
from ra_blocks.core.devices import Compiled, is_accelerator, is_stock, prefers_channels_last
from ra_blocks.core.errors import InputError, first_line
from ra_blocks.core.guard import differ, is_device_error, is_watched, untouched
from ra_blocks.core.passes import PassCounter
from ra_blocks.evaluation.schema import CodedWarning


class _Function(nn.Module):
    """A plain function. The modules that it calls become its children, and so are attacked in eval mode."""

    def __init__(self, function: Callable[[Tensor], Any], image: Tensor) -> None:
        super().__init__()
        self.function, self.called = function, nn.ModuleList()
        known: set[nn.Module] = set()
        with ExitStack() as stack:

            def adopt(module: nn.Module, _: object = None) -> None:
                if module not in known:
                    known.update(module.modules())
                    self.called.append(module)
                    stack.enter_context(untouched(module))

            if isinstance(owner := getattr(function, "__self__", None), nn.Module):
                adopt(owner)
            # An error comes again, with its explanation, when the model is tried on its own device.
            with register_module_forward_pre_hook(adopt), suppress(Exception):
                function(image.clone())

    def forward(self, images: Tensor) -> Any:
        return self.function(images)


class _FixedBatch(nn.Module):
    """An exported module that takes only batches of the size that it was exported with."""

    def __init__(self, model: nn.Module, size: int) -> None:
        super().__init__()
        self.model, self.size = model, size

    def forward(self, images: Tensor) -> Tensor:
        padded = torch.cat([images, images.new_zeros(-len(images) % self.size, *images.shape[1:])])
        logits = torch.cat([forward_logits(self.model, part) for part in padded.split(self.size)])
        return logits[: len(images)]


def _exported(model: torch.fx.GraphModule) -> nn.Module:
    norms = [node for node in model.graph.nodes if str(node.target) == "aten.batch_norm.default"]
    if any(norm.args[3] and norm.args[5] for norm in norms):  # Its `running_mean` and `training`.
        raise InputError("The model was exported in train mode. Call model.eval() and export it again.")
    example = next(node for node in model.graph.nodes if node.op == "placeholder").meta.get("val")
    is_fixed = isinstance(example, Tensor) and isinstance(example.shape[0], int)
    return _FixedBatch(model, example.shape[0]) if is_fixed else model


def as_module(model: Any, image: Tensor | None = None) -> nn.Module:
    """`model` itself, unless it is a function, was exported, or has weights made in inference mode.

    Args:
        image: A batch of one, on which a function is tried.
    """
    if isinstance(model, torch.export.ExportedProgram):
        model = model.module()
    if isinstance(model, torch.fx.GraphModule):
        model = _exported(model)
    if isinstance(model, type) or not callable(model):
        raise InputError(
            f"The model must be a module or a function from images to logits, not a {type(model).__name__}. "
            "Build it first, or open a checkpoint with ra_blocks.load_model(path)."
        )
    if not isinstance(model, nn.Module):
        assert image is not None
        return _Function(model, image)
    tensors = itertools.chain(model.parameters(), model.buffers())
    if any(not is_lazy(tensor) and tensor.is_inference() for tensor in tensors):
        with torch.inference_mode(False):  # No gradient can pass such weights, but one can pass their copies.
            return copy.deepcopy(model)
    return model


def scored_network(model: Any, loader: Statistics | None = None) -> tuple[Any, Statistics | None]:
    """The network to evaluate, and how its loader normalises. A `Method` names both itself."""
    return model.for_evaluation() if hasattr(type(model), "for_evaluation") else (model, loader)


def pixel_module(model: Any, image: Tensor | None = None, statistics: Statistics | None = None) -> nn.Module:
    """The `scored_network` as a module that takes pixels. `image` is as for `as_module`."""
    network, loader = scored_network(model, statistics)
    return on_pixels(as_module(network, image), loader)


_DEPENDS_ON_BATCH = (
    "The model's answer for an image depends on the rest of its batch, as with a BatchNorm that has no "
    "running statistics. No image then has a verdict of its own. Fix those statistics, or use a norm such "
    "as GroupNorm."
)


def refuse_batch_statistics(model: nn.Module, image: Tensor) -> None:
    """Dynamic quantisation also looks at the whole batch, but moves the logits far less than this allows."""
    try:
        first, second = (
            logits_of(model, torch.cat([image, other]))[:1] for other in (0.5 * image, 1 - image)
        )
    except Exception:  # If it fails on the real images too, its error comes from there.
        return
    if differ(first, second, 0.15):
        raise InputError(_DEPENDS_ON_BATCH)


def with_classes(model: nn.Module, images: Tensor, labels: Tensor) -> tuple[nn.Module, int]:
    """`model` with an output for each class, and their number. One output is judged by all of `images`."""
    try:
        return model, count_classes(model, images[:1], labels)
    except OneOutputError:
        return with_classes(two_classes(model, images), images, labels)


def count_classes(model: nn.Module, image: Tensor, labels: Tensor) -> int:
    """Try the model on one image, and check the labels against its outputs."""
    if other := {p.dtype for p in model.parameters() if p.is_floating_point()} - {torch.float32}:
        raise InputError(f"Evaluation needs float32, and the model is in {other.pop()}. Pass model.float().")
    try:
        with torch.no_grad():
            output = model(image.clone())
    except ValueError as error:
        if "more than 1 value per channel" in str(error):
            raise InputError(_DEPENDS_ON_BATCH) from error
        raise
    except (RuntimeError, AssertionError) as error:
        if is_device_error(error):
            raise
        raise InputError(
            f"The model cannot take images of shape {list(image.shape[1:])}; they should be (C, H, W) "
            f"as it was trained on. It said: {first_line(error)}"
        ) from error
    return check_logits(output, labels)


class _Wrapper(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model


class _SavingCopies(_Wrapper):
    """For a model that overwrites a tensor which its backward pass needs."""

    def forward(self, images: Tensor) -> Any:
        with torch.autograd.graph.saved_tensors_hooks(
            lambda saved: saved.detach().clone(), lambda kept: kept
        ):
            return self.model(images)


class _WithoutGradient(_Wrapper):
    """For a model that fails when asked for a gradient. BPDA still gets to try."""

    def forward(self, images: Tensor) -> Any:
        return self.model(images if is_watched.get() else images.detach())


def with_backward_pass(model: nn.Module, image: Tensor) -> tuple[nn.Module, list[CodedWarning]]:
    """`model` in a form whose backward pass raises no error, and a warning if that has no gradient."""
    errors = []
    for form in (model, _SavingCopies(model)):
        try:
            point = image.clone().requires_grad_()
            if (logits := as_logits(form(point.clone()))).requires_grad:
                torch.autograd.grad(logits.sum(), point, allow_unused=True)
            return form, []
        except Exception as error:
            if is_device_error(error):
                raise
            errors.append(first_line(error))
    text = f"No backward pass: the model fails when asked for one. It said: {errors[0]}"
    return _WithoutGradient(model), [CodedWarning("no_backward_pass", text)]


def _contiguous(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.contiguous()


class Counted(nn.Module):
    """The model as an evaluation calls it, with a `counter` of its passes.

    Passes that take a gradient may go through a faster form of it. Verdicts never take one.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.counter, self.training = model, PassCounter(), False
        self.compiled: nn.Module | None = None
        self.layout = torch.preserve_format

    def speed_up(self, image: Tensor, *, compile_for: int | None) -> None:
        """Take the faster layout on a CPU, and compile for a batch size if one is given."""
        is_plain = image.dim() == 4 and not is_accelerator(image.device) and is_stock(self.model)
        if is_plain and prefers_channels_last(self.model, image.device):
            self.layout = torch.channels_last
        if compile_for:
            self.compiled = Compiled(self.model, batch_size=compile_for)

    def forward(self, images: Tensor) -> Tensor:
        if not (images.requires_grad and torch.is_grad_enabled()):
            self.counter.passes += len(images)
            return forward_logits(self.model, images)
        images = images.view_as(images)  # The hooks must not outlive this pass on the caller's tensor.
        images.register_hook(_contiguous)  # Other libraries' attacks call `view` on the gradient.
        self.counter.count([images])  # Not at the outputs, since an attack may start from before the head.
        if is_watched.get():
            return forward_logits(self.model, images)
        if self.compiled is not None:
            return as_logits(self.compiled(images))
        return as_logits(self.model(images.clone(memory_format=self.layout)))
