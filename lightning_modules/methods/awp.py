"""Adversarial weight perturbation (Wu et al. 2020)."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.func import functional_call

from ra_blocks.attacks.objectives import underflow_scale
from ra_blocks.core.errors import InputError

Network = Callable[[Tensor], Tensor]


@contextmanager
def _refusing_recomputation(model: nn.Module) -> Iterator[None]:
    """A layer that runs again in the backward pass would do so with the unperturbed weights."""

    def refuse(*_: object) -> None:
        raise InputError("AWP gives wrong gradients under gradient checkpointing. Switch one of the two off.")

    with ExitStack() as hooks:
        for module in model.modules():
            if next(module.parameters(recurse=False), None) is not None:
                hooks.enter_context(module.register_forward_pre_hook(refuse))
        yield


def perturbed_network(model: nn.Module, loss: Callable[[Network], Tensor], gamma: float) -> Network:
    """`model` at w + v, where v = γ·‖w‖·g/‖g‖ raises `loss` in each tensor of two or more dimensions.

    The weights are never written to, so the gradient lands on w and nothing has to be undone.
    Processes share g, so that all of them perturb alike.
    """
    weights = {name: w for name, w in model.named_parameters() if w.dim() > 1 and w.requires_grad}
    probes = {name: w.detach().requires_grad_(True) for name, w in weights.items()}
    spare_buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    value = loss(lambda images: functional_call(model, probes | spare_buffers, (images,)))
    # Only the direction is used, so the scale is never taken out. It is squared for a mean over a batch.
    with _refusing_recomputation(model):
        gradients = torch.autograd.grad(
            value * underflow_scale(value.device) ** 2, list(probes.values()), materialize_grads=True
        )
    if dist.is_available() and dist.is_initialized():
        flat = torch.cat([g.reshape(-1) for g in gradients])
        dist.all_reduce(flat)
        pieces = flat.split([g.numel() for g in gradients])
        gradients = tuple(piece.view(g.shape) for piece, g in zip(pieces, gradients, strict=True))
    shifted = {
        name: w + (gamma * w.detach().norm() / (g.norm() + 1e-20) * g).nan_to_num(0, 0, 0)
        for (name, w), g in zip(weights.items(), gradients, strict=True)
    }
    return lambda images: functional_call(model, shifted, (images,))
