"""Send the activation functions that a module's own code calls, such as `F.relu`, through layers."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ra_blocks.layers.relaxing import KINKED

LAYERS = "rerouted"
"""The attribute of a rerouted module that holds the layers."""


def kinked_call(function: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[str, float] | None:
    """Which of `KINKED` a call of a torch function computes, and its slope below zero."""
    name = getattr(function, "__name__", "").rstrip("_")
    if name == "hardtanh":
        limits = tuple(args[1:3]) or (kwargs.get("min_val"), kwargs.get("max_val"))
        if limits == (0, 6):  # As `nn.ReLU6` calls it.
            name = "relu6"
    if name not in KINKED or not inspect.isroutine(function):
        return None
    if name != "leaky_relu":
        return name, 0.0
    return name, float(args[1] if len(args) > 1 else kwargs.get("negative_slope", 0.01))


def layer_name(old: str, slope: float) -> str:
    return f"{old}_{slope:g}".replace(".", "_") if slope else old


class _Rerouting(TorchFunctionMode):
    def __init__(self, layers: nn.ModuleDict) -> None:
        super().__init__()
        self.layers = layers

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        call = kinked_call(func, args, kwargs)
        if call is None or (name := layer_name(*call)) not in self.layers:
            return func(*args, **kwargs)
        x: Tensor = args[0] if args else kwargs["input"]
        overwrites = func.__name__.endswith("_") or kwargs.get("inplace")
        return x.copy_(self.layers[name](x.clone())) if overwrites else self.layers[name](x)


def _with_rerouting(method: Callable[..., Any]) -> Callable[..., Any]:
    def rerouted(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with _Rerouting(getattr(self, LAYERS)):
            return method(self, *args, **kwargs)

    # Without `__wrapped__`, TorchScript refuses this method rather than compile the old one in its place.
    functools.update_wrapper(rerouted, method)
    del rerouted.__wrapped__  # type: ignore[attr-defined]
    return rerouted


def _new_rerouted(base: Any) -> nn.Module:
    return object.__new__(_rerouted_class(base))


@functools.cache
def _rerouted_class(base: type[nn.Module]) -> type[nn.Module]:
    """A subclass of the same name, which reroutes in every method, since users also call `features(x)`."""
    written = [kind for kind in base.__mro__ if not kind.__module__.startswith(("torch.", "lightning"))]
    names = {"forward", *(name for kind in written for name in vars(kind) if not name.startswith("__"))}
    methods = {
        name: _with_rerouting(method)
        for name in names
        if inspect.isfunction(method := inspect.getattr_static(base, name))
    }
    return type(
        base.__name__,
        (base,),
        {
            **methods,
            "__qualname__": base.__qualname__,
            "__reduce_ex__": lambda self, _: (_new_rerouted, (base,), self.__getstate__()),
            "rerouted_from": base,
        },
    )


def authors_class(module: nn.Module) -> type[nn.Module]:
    """The class that `module` had before any rerouting."""
    return vars(type(module)).get("rerouted_from", type(module))


def reroute(module: nn.Module, old: str, slope: float, layer: nn.Module) -> None:
    """From now on, `layer` computes the function `old` wherever a method of `module` calls it."""
    if authors_class(module) is type(module):
        module.add_module(LAYERS, nn.ModuleDict().train(module.training))
        module.__class__ = _rerouted_class(cast(Any, type(module)))
    getattr(module, LAYERS)[layer_name(old, slope)] = layer
