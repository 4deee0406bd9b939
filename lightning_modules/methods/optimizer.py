"""The optimiser of a recipe."""

from dataclasses import dataclass

import torch
from torch import nn

from lightning_modules.methods.schedules import ScheduleValue
from ra_blocks.arguments import check_bool, check_choice, check_number

_DEFAULTS = {"sgd": {"lr": 0.1, "weight_decay": 5e-4}, "adamw": {"lr": 1e-3, "weight_decay": 0.05}}
_NORMS = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm)


@dataclass(frozen=True, kw_only=True)
class Optimizer:
    """The settings of SGD or AdamW, from which a `Method` builds its optimiser.

    Args:
        name: `"sgd"` or `"adamw"`.
        lr: The peak learning rate: 0.1 for SGD and 0.001 for AdamW, unless given.
        momentum: SGD's momentum, or AdamW's first beta.
        nesterov: Use Nesterov's momentum in SGD.
        beta2: AdamW's second beta.
        weight_decay: 0.0005 for SGD and 0.05 for AdamW, unless given.
        decay_on: What weight decay acts on. `"weights"` spares norm layers, biases and activation
            parameters, `"all_but_norms"` spares norm layers only, and `"all"` spares nothing.

    Example:
        >>> import torch
        >>> from lightning_modules import SAT
        >>> from lightning_modules.methods import Optimizer
        >>> method = SAT(torch.nn.Linear(4, 2), optimizer=Optimizer(name="adamw", lr=0.003))
        >>> [(group["lr"], group["weight_decay"]) for group in method.configure_optimizers().param_groups]
        [(0.003, 0.05), (0.003, 0.0)]
    """

    name: str = "sgd"
    lr: float = None  # type: ignore[assignment]
    momentum: float = 0.9
    nesterov: bool = False
    beta2: float = 0.95
    weight_decay: float = None  # type: ignore[assignment]
    decay_on: str = "weights"

    def __post_init__(self) -> None:
        check_choice("optimizer", self.name, _DEFAULTS)
        check_choice("optimizer.decay_on", self.decay_on, ("weights", "all_but_norms", "all"))
        check_bool("optimizer.nesterov", self.nesterov)
        for name, usual in _DEFAULTS[self.name].items():
            given = getattr(self, name)
            object.__setattr__(
                self, name, usual if given is None else check_number(f"optimizer.{name}", given)
            )
        for name in ("momentum", "beta2"):
            check_number(f"optimizer.{name}", getattr(self, name), 0, 1)

    def build(self, model: nn.Module) -> torch.optim.Optimizer:
        trainable = [p for p in model.parameters() if p.requires_grad]
        spared: set[nn.Parameter] = set()
        if self.decay_on != "all":
            spared |= {
                p for module in model.modules() if isinstance(module, _NORMS) for p in module.parameters()
            }
        if self.decay_on == "weights":
            spared |= {p for p in trainable if p.dim() <= 1}
        groups = [
            {"params": [p for p in trainable if p not in spared], "weight_decay": self.weight_decay},
            {"params": [p for p in trainable if p in spared], "weight_decay": 0.0},
        ]
        if self.name == "adamw":
            return torch.optim.AdamW(groups, lr=self.lr, betas=(self.momentum, self.beta2))
        return torch.optim.SGD(groups, lr=self.lr, momentum=self.momentum, nesterov=self.nesterov)

    def apply(self, optimizer: torch.optim.Optimizer, value: ScheduleValue) -> None:
        momentum = max(self.momentum - value.momentum_dip, 0.0)
        for group in optimizer.param_groups:
            group["lr"] = self.lr * value.lr_factor
            group.update(
                {"betas": (momentum, self.beta2)} if self.name == "adamw" else {"momentum": momentum}
            )
