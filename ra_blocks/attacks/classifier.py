"""What a classifier takes and gives: pixels in [0, 1], logits and labels, however others pack them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ra_blocks.core.arguments import check_number
from ra_blocks.core.devices import sent_to
from ra_blocks.core.errors import InputError
from ra_blocks.core.guard import device_of, eagerly, function_name, untouched, watching
from ra_blocks.core.passes import uncounted
from ra_blocks.core.seeds import seeded_generator

Network = Callable[[Tensor], Any]
ChannelValues = float | Sequence[float] | Tensor

PIXEL_TOLERANCE = 1e-5

_TRAINED_BEHIND = "_trained_behind"
"""The attribute in which `trained_behind` keeps its note."""


def _matrices(output: object) -> dict[Any, Tensor]:
    """What could be logits in a network's output, by key or position."""
    if not isinstance(output, Mapping):
        output = dict(enumerate(output)) if isinstance(output, Sequence) else {}
    return {
        key: v
        for key, v in output.items()
        if isinstance(v, Tensor) and v.dim() == 2 and v.is_floating_point()
    }


def _main_output(output: object) -> Tensor:
    if isinstance(output, Tensor):
        return output
    named = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    if isinstance(named, Tensor):
        return named
    matrices = _matrices(output)
    are_heads = 0 in matrices and all(matrix.shape == matrices[0].shape for matrix in matrices.values())
    if len(matrices) == 1 or are_heads:
        return next(iter(matrices.values()))
    choice = repr(next(iter(matrices))) if matrices else "lambda output: ..."
    shapes = ", ".join(f"{key!r}: {list(matrix.shape)}" for key, matrix in matrices.items())
    raise InputError(
        f"The network returns a {type(output).__name__}{f' ({shapes})' if shapes else ''}, and it is "
        f"unclear where the logits are. Name them, as in ra_blocks.Classifier(network, output={choice})."
    )


class OneOutputError(InputError):
    """Whoever can try the network on some images goes on with `two_classes` of it."""


def as_logits(output: object) -> Tensor:
    """The logits (N, classes) within what a network returned. Of several heads, the first is the main one."""
    logits = _main_output(output)
    if logits.dim() != 2 or logits.shape[1] < 2:
        is_binary = logits.shape[1:].numel() == 1
        adapter = "torch.stack([0 * z.flatten(), z.flatten()], 1)" if is_binary else "z.flatten(1)"
        raise (OneOutputError if is_binary else InputError)(
            f"The model must return logits (N, classes) for two classes or more, not shape "
            f"{list(logits.shape)}. Wrap it: ra_blocks.Classifier(model, output=lambda z: {adapter})."
        )
    return logits


class _LastSigmoid(TorchFunctionMode):
    given: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function_name(func)[0] in ("sigmoid", "expit") and args:
            self.given = args[0].clone()
        return func(*args, **(kwargs or {}))


class TwoClasses(nn.Module):
    """A network with one output, which is the logit of class 1 or else its probability."""

    def __init__(self, network: nn.Module, is_probability: bool) -> None:
        super().__init__()
        self.network, self.is_probability = network, is_probability
        self.training = getattr(network, "training", False)

    def _logit(self, images: Tensor) -> Tensor:
        with watching(sigmoid := _LastSigmoid()):
            output = _main_output(self.network(images)).flatten()
        with torch._C.DisableTorchFunction():
            # A sigmoid soon rounds to 1, and has no gradient there. What went into it has.
            given = sigmoid.given
            if given is not None and torch.equal(given.sigmoid().flatten(), output):
                return given.flatten()
            return output.logit(1e-7)

    def forward(self, images: Tensor) -> Tensor:
        logit = self._logit(images) if self.is_probability else _main_output(self.network(images)).flatten()
        return torch.stack([torch.zeros_like(logit), logit], 1)


def two_classes(network: nn.Module, images: Tensor) -> TwoClasses:
    """The output is a probability if it stays within [0, 1] on `images`, and on wildly magnified noise."""
    with untouched(network), torch.no_grad(), uncounted():
        noise = torch.randn((4, *images.shape[1:]), generator=seeded_generator("one output")).to(images)
        outputs = [_main_output(network(images[:64].clone())).flatten()]
        for wild in (noise.sigmoid(), 1000 * noise, -1000 * noise):
            with suppress(Exception):  # It may check the range of its input.
                outputs.append(_main_output(network(wild)).flatten())
    values = torch.cat(outputs)
    return TwoClasses(network, is_probability=not ((values < 0) | (values > 1)).any())


def auxiliary_logits(output: object) -> list[Tensor]:
    """The heads beside the main one, such as Inception returns in train mode."""
    main = as_logits(output)
    return [head for head in _matrices(output).values() if head is not main and head.shape == main.shape]


def forward_logits(model: Network, images: Tensor) -> Tensor:
    """One forward pass. The model gets a copy of `images`, which it may change in place."""
    return as_logits(model(images.clone()))


@dataclass(frozen=True)
class Statistics:
    """The mean and deviation of each channel, with which a loader normalises its images."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def parse(cls, mean: ChannelValues | None, std: ChannelValues | None) -> Self | None:
        if mean is None and std is None:
            return None
        if mean is None or std is None:
            raise InputError("Pass both mean and std, as the loader's Normalize has them.")

        def checked(name: str, values: ChannelValues, low: float) -> tuple[float, ...]:
            listed = (
                values
                if isinstance(values, Sequence)
                else torch.as_tensor(values, dtype=torch.float64).flatten().tolist()
            )
            return tuple(check_number(name, value, low) for value in listed)

        return cls(checked("mean", mean, -1e6), checked("std", std, 1e-6))

    def _as_tensors(self, images: Tensor) -> list[Tensor]:
        if not {len(self.mean), len(self.std)} <= {1, images.shape[1]}:
            raise InputError(
                f"mean={list(self.mean)} and std={list(self.std)} need one value, or one for each of the "
                f"{images.shape[1]} channels."
            )
        shape = (-1, *[1] * (images.dim() - 2))
        return [
            sent_to(images, torch.tensor(v, dtype=images.dtype).view(shape)) for v in (self.mean, self.std)
        ]

    def normalize(self, pixels: Tensor) -> Tensor:
        mean, std = self._as_tensors(pixels)
        return (pixels - mean) / std

    def to_pixels(self, images: Tensor) -> Tensor:
        mean, std = self._as_tensors(images)
        return images * std + mean


def check_pixels(images: Tensor, undone: Statistics | None = None) -> None:
    """Refuse anything but floats in [0, 1], give or take rounding.

    Args:
        undone: The normalisation that was taken off these images, if one was.
    """
    if not images.is_floating_point():
        raise InputError(f"Images must be floats in [0, 1], not {images.dtype}. Pass images.float() / 255.")
    low, high = (float(v) for v in torch.aminmax(images.detach()))
    if not (low >= -PIXEL_TOLERANCE and high <= 1 + PIXEL_TOLERANCE):
        if undone:
            remedy = (
                f"That is after undoing mean={list(undone.mean)} and std={list(undone.std)}. "
                "Are those the loader's, and are its images in [0, 1] before it normalises?"
            )
        elif low < -PIXEL_TOLERANCE:
            remedy = (
                "They look standardised. Pass the loader's mean= and std= to the method or to evaluate, "
                "use attack.normalized(mean, std), or normalise inside the model."
            )
        else:
            remedy = "Divide 0–255 pixels by 255." if high > 1 else "Remove the NaN pixels."
        raise InputError(f"Images must lie in [0, 1], and these span [{low:.3g}, {high:.3g}]. {remedy}")


class Classifier(nn.Module):
    """Adapts a network whose input or output is not what attacks expect.

    It maps pixels of shape (N, C, H, W) in [0, 1] to logits of shape (N, classes), and shares the network's
    weights. You seldom need `output`: an attribute or key called `logits`, the only matrix in a tuple or
    dictionary, and the first of several heads are found without it.

    Args:
        network: Any `nn.Module`.
        mean: What is subtracted from each channel before the network sees it. A network that normalises
            inside, as ours do, is given the pixels themselves.
        std: What each channel is then divided by.
        output: Where the logits are in what the network returns: a position, a key or attribute, or a
            function that gives them.

    Examples:
        >>> import torch
        >>> from ra_blocks import Classifier
        >>> class WithFeatures(torch.nn.Linear):
        ...     def forward(self, images):
        ...         return images.flatten(1), super().forward(images.flatten(1))
        >>> model = Classifier(WithFeatures(64, 10), mean=[0.3], std=[0.4], output=1)
        >>> model(torch.rand(2, 1, 8, 8)).shape
        torch.Size([2, 10])
    """

    def __init__(
        self,
        network: nn.Module,
        *,
        mean: ChannelValues | None = None,
        std: ChannelValues | None = None,
        output: int | str | Callable[[Any], Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.network, self.output = network, output
        self.statistics = expected_by(network, Statistics.parse(mean, std))
        self.training = getattr(network, "training", False)  # A frozen module has no mode.

    def forward(self, images: Tensor) -> Any:
        output = self.network(self.statistics.normalize(images) if self.statistics else images)
        if callable(self.output):
            return self.output(output)
        if self.output is None or isinstance(output, Tensor):  # Auxiliary heads run in train mode only.
            return output
        is_attribute = isinstance(self.output, str) and not isinstance(output, Mapping)
        return getattr(output, str(self.output)) if is_attribute else output[self.output]


def on_pixels(network: nn.Module, loader: Statistics | None) -> nn.Module:
    """`network` as a module that takes pixels, where its `loader` normalises them."""
    statistics = expected_by(network, loader)
    return Classifier(network, mean=statistics.mean, std=statistics.std) if statistics else network


def trained_behind(network: nn.Module, statistics: Statistics | None) -> nn.Module:
    """Note on `network` the normalisation that was in front of it in training. `None` says it took pixels."""
    vars(network)[_TRAINED_BEHIND] = statistics
    return network


_probed: WeakKeyDictionary[nn.Module, tuple[object, bool]] = WeakKeyDictionary()
"""The last question to `_takes_pixels` about each network, and its answer. Training asks at each step."""


def expected_by(network: nn.Module, loader: Statistics | None) -> Statistics | None:
    """The normalisation to put in front of `network`: the `loader`'s, unless it is known to take pixels."""
    if loader is None or not isinstance(network, nn.Module):
        return loader
    if _TRAINED_BEHIND in vars(network):
        return vars(network)[_TRAINED_BEHIND]
    layers = list(_layers_for_pixels(network))
    if not layers and any(vars(module).get(_TRAINED_BEHIND) for module in network.modules()):
        return loader
    question = loader, list(map(id, layers))
    if network not in _probed or _probed[network][0] != question:
        with untouched(network), torch.no_grad(), uncounted(), eagerly():
            _probed[network] = question, _takes_pixels(network, layers, loader)
    return None if _probed[network][1] else loader


def _layers_for_pixels(module: nn.Module, name: str = "") -> Iterator[nn.Module]:
    """The outermost parts that take pixels. `Normalize` is ours or torchvision's, compiled or not."""
    kind = getattr(module, "original_name", type(module).__name__)
    is_normalize = kind == "Normalize" or (kind, name) == ("Module", "normalize")
    if _TRAINED_BEHIND in vars(module):
        yield from [module] if vars(module)[_TRAINED_BEHIND] is None else []
    elif (isinstance(module, Classifier) and module.statistics) or (is_normalize and hasattr(module, "std")):
        yield module
    else:
        for child_name, child in module.named_children():
            yield from _layers_for_pixels(child, child_name)


def _gives_pixels(layer: Any) -> bool:
    """Whether it is a `Normalize` that undoes a loader's, or that changes nothing."""
    is_normalize = hasattr(layer, "std") and _TRAINED_BEHIND not in vars(layer)
    return is_normalize and bool(
        torch.as_tensor(layer.mean).le(0).all() & torch.as_tensor(layer.std).ge(1).all()
    )


class _Arrived(Exception):
    """Ends a forward pass early. Its argument is the median of what reached a layer."""


_GREY, _GREY_TOLERANCE = 0.75, 0.15
"""A level that the usual statistics move far, and how far a defence or a learned filter may move it."""


def _grey_images(network: nn.Module, loader: Statistics) -> list[Tensor]:
    """Batches that `network` may take. One that was exported takes only the shape of its example."""
    graphs = [module.graph for module in network.modules() if isinstance(module, torch.fx.GraphModule)]
    examples = [node.meta.get("val") for graph in graphs for node in graph.find_nodes(op="placeholder")]
    shapes = [tuple(map(int, example.shape)) for example in examples if isinstance(example, Tensor)]
    shapes += [(1, channels, 32, 32) for channels in dict.fromkeys((len(loader.mean), 3))]
    return [torch.full(shape, _GREY, device=device_of(network)) for shape in shapes]


class _MeanWatch(TorchDispatchMode):
    """Ends a forward pass where a mean is taken off grey pixels, or at its first weights."""

    has_seen_it = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if name in ("sub", "sub_") and isinstance(args[0], Tensor) and args[0].dim() > 2:
            level, mean = float(args[0].median()), torch.as_tensor(args[1])
            self.has_seen_it = any(  # Pixels may be scaled first. An image's own mean is the level itself.
                abs(level / scale - _GREY) < 0.005 and mean.min() > 0 and mean.max() < 0.99 * level
                for scale in (1, 2, 255)
            )
        if self.has_seen_it or name in ("convolution", "conv2d", "addmm", "linear"):
            raise _Arrived
        return func(*args, **(kwargs or {}))


def _subtracts_a_mean(network: nn.Module, batches: Iterable[Tensor]) -> bool:
    """Whether any batch comes to a normalisation as grey pixels, in plain arithmetic or in compiled code."""
    if any(map(is_lazy, network.parameters())):  # They would take the shape of these images.
        return False
    for images in batches:
        with suppress(Exception), torch.jit.optimized_execution(False), (watch := _MeanWatch()):
            network(images.clone())
        if watch.has_seen_it:
            return True
    return False


def _takes_pixels(network: nn.Module, layers: list[nn.Module], loader: Statistics) -> bool:
    """Whether `network` normalises its images as they come. A wrapper may undo the `loader` first."""
    layers, greys = [layer for layer in layers if not _gives_pixels(layer)], _grey_images(network, loader)
    if network in layers:
        return True
    if not layers:
        return _subtracts_a_mean(network, greys)
    if any(isinstance(each, torch.jit.ScriptModule) or type(each) is nn.Module for each in layers):
        # No hook sees inside compiled code.
        fitting = [grey for grey in greys if len(loader.mean) in (1, grey.shape[1])]
        undoes_loader = _subtracts_a_mean(network, map(loader.normalize, fitting))
        return not undoes_loader or _subtracts_a_mean(network, greys)

    def stop(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        raise _Arrived(float(inputs[0].median()))

    def error_on_arrival(images: Tensor) -> float | None:
        try:
            network(images.clone())
        except _Arrived as arrived:
            return abs(arrived.args[0] - _GREY)
        return None

    errors: list[float | None] = []
    weights_met: list[nn.Module] = []
    with ExitStack() as hooks:
        for module in network.modules():
            if module in layers:
                hooks.enter_context(module.register_forward_pre_hook(stop))
            elif list(module.parameters(recurse=False)) and not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(lambda m, _: weights_met.append(m)))
        for grey in greys:
            with suppress(Exception):
                errors = [error_on_arrival(grey), error_on_arrival(loader.normalize(grey))]
                break
    if not errors:  # It takes no images of that size. Weights that came first are another network's.
        return not weights_met
    as_pixels, as_normalised = errors
    if as_pixels is None or as_normalised is None:  # The layers are not on its path, as a teacher's are not.
        return False
    if not min(as_pixels, as_normalised) < _GREY_TOLERANCE:
        raise InputError(
            f"This {type(network).__name__} normalises inside, but not first, so it is unclear which images "
            "it takes. If it takes pixels, leave Normalize out of the loader, and mean and std out here. If "
            "not, use nn.Sequential(ra_blocks.Normalize(mean, std), network)."
        )
    return as_pixels <= as_normalised


def refuse_training_twice(network: nn.Module, loader: Statistics) -> None:
    """For a training loop that is not ours, and so gives `network` the `loader`'s images as they are."""
    if expected_by(network, loader) is None:
        raise InputError(
            f"This {type(network).__name__} normalises inside, so training it on normalised images would do "
            "that twice. Leave Normalize out of the loader, and .normalized(mean, std) out of the attack. "
            "To attack it without training it, call its eval() first."
        )


def as_labels(labels: object) -> Tensor:
    """Integers of any width, or a column of them, as int64. One-hot or mixed labels as floats."""
    if not isinstance(labels, Tensor):
        raise InputError(f"Labels must be a tensor of class numbers, not a {type(labels).__name__}.")
    labels = labels.as_subclass(Tensor).detach()
    if labels.dim() == 1 or labels.shape[1:] == (1,):
        return labels.flatten().long()
    if labels.dim() != 2:
        raise InputError(f"Labels must have the shape (N,) or (N, classes), not {list(labels.shape)}.")
    return labels.float()


def is_soft(labels: Tensor) -> bool:
    return labels.dim() == 2


def top_class(labels: Tensor) -> Tensor:
    """The class that counts as correct: for a mixed label, the one with the largest share."""
    return labels.argmax(1) if is_soft(labels) else labels


def check_label_values(labels: Tensor) -> None:
    """Refuse what `as_labels` would misread. It makes the host wait for a GPU."""
    if labels.dim() == 2 and labels.shape[1] > 1:
        if not ((labels >= 0).all() and ((labels.float().sum(1) - 1).abs() < 0.01).all()):
            raise InputError(
                "Labels of shape (N, classes) must be shares that sum to 1 for each image. "
                "Images with several independent labels are not supported."
            )
    elif labels.is_floating_point() and not torch.equal(labels, labels.round()):
        raise InputError("Labels of shape (N,) must be whole class numbers, and some of these are fractions.")


def class_numbers(labels: Tensor, needed_by: str) -> Tensor:
    """For what has no meaning on a mixture of classes. One-hot labels are accepted."""
    if is_soft(labels) and not (labels.amax(1) > 1 - 1e-6).all():
        raise InputError(
            f"{needed_by} needs one class for each image, and these labels are mixed. Pass labels.argmax(1)."
        )
    return top_class(labels)


def check_logits(output: object, labels: Tensor) -> int:
    """Check class numbers or shares against a model's logits. Returns the number of classes."""
    classes = as_logits(output).shape[1]
    if is_soft(labels):
        if labels.shape[1] != classes:
            raise InputError(
                f"The labels have shares for {labels.shape[1]} classes, and the model has {classes}."
            )
    elif labels.min() < 0 or labels.max() >= classes:
        raise InputError(
            f"Labels run from {int(labels.min())} to {int(labels.max())}, "
            f"and the model has {classes} classes. "
            f"Number them from 0 to {classes - 1}, in the model's order."
        )
    return classes
