"""An exponential moving average of the weights."""

import copy
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_modules.methods import Method
from lightning_modules.methods.position import position
from ra_blocks.core.arguments import check_number
from ra_blocks.core.errors import InputError
from ra_blocks.models.loading import FORMAT_VERSION, HEADER
from ra_blocks.models.weights import named_as, sample_weights


def _network_of(module: LightningModule) -> nn.Module:
    return module.model if isinstance(module, Method) else module


def _copy_of(network: nn.Module) -> nn.Module | None:
    """A frozen copy, or `None` where lazy layers, a lock or the older weight norm prevent copying."""
    if any(map(is_lazy, network.parameters())):
        return None
    try:
        return copy.deepcopy(network).eval().requires_grad_(False)
    except (TypeError, RuntimeError):
        return None


class WeightAveraging(Callback):
    """Keeps a moving average of the weights, which validation scores and `load_model` returns.

    It works on any LightningModule. Validation, testing and prediction use the average. Outside them the
    module has its live weights, and a checkpoint has both.

    It follows Wang et al. (2023). The average is a copy of the weights during the warm-up, and t updates
    after that its decay is min(decay, (1 + t)/(10 + t)). BatchNorm statistics are the live network's.
    Lightning's callback of this name has neither rule.

    Args:
        decay: The share of the average that is kept at each update.
        warmup: The fraction of the run before averaging starts.

    Examples:
        >>> import lightning, timm, torch
        >>> from lightning_modules import FastAT
        >>> from lightning_modules.callbacks import WeightAveraging
        >>> method, callback = FastAT(timm.create_model("ra_wrn_tiny")), WeightAveraging(decay=0.9)
        >>> loader = torch.utils.data.DataLoader([(torch.rand(3, 8, 8), 1)] * 8, batch_size=4)
        >>> quiet = dict(enable_progress_bar=False, enable_model_summary=False)
        >>> lightning.Trainer(max_epochs=2, callbacks=[callback], **quiet).fit(method, loader, loader)
        >>> torch.equal(method.scored_model.head.fc.weight, method.model.head.fc.weight)
        False
    """

    def __init__(self, decay: float = 0.995, warmup: float = 0.025) -> None:
        self.decay = check_number("averaging.decay", decay, 0, 1)
        self.warmup = check_number("averaging.warmup", warmup, 0, 1)
        self.average: nn.Module | None = None
        """For a `Method`, the copy of its network that holds the average."""
        self._averages: list[Tensor] = []
        self._averaged_updates = 0
        self._saved_weights: dict[str, Tensor] | None = None
        self._step_before = 0
        self._is_swapped = False
        self._names: list[str] = []
        self._trained: Tensor | None = None
        """After training, a sample of the live weights that the average belongs to."""

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        network, self._trained = _network_of(pl_module), None
        self._names = [name for name, _ in network.named_parameters()]
        self.average = _copy_of(network) if isinstance(pl_module, Method) else None
        self._averages = [] if self.average is None else list(self.average.parameters())
        if self.average is not None and isinstance(pl_module, Method):
            if self._saved_weights is not None:
                self.average.load_state_dict(named_as(self.average, self._saved_weights))
                self._saved_weights = None
            pl_module.score_with(self.average)
        else:
            self._start_from(network)

    @torch.inference_mode(False)
    def _start_from(self, network: nn.Module) -> None:
        """Without a copy of the network, start averages of its parameters, once none of them is lazy."""
        if self._saved_weights is not None:
            saved, self._saved_weights = named_as(network, self._saved_weights), None
            names = {id(tensor): name for name, tensor in network.state_dict(keep_vars=True).items()}
            self._averages = [saved[names[id(p)]].to(p.device, copy=True) for p in network.parameters()]
        elif not self._averages and not any(map(is_lazy, network.parameters())):
            self._averages = [parameter.detach().clone() for parameter in network.parameters()]

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int
    ) -> None:
        self._step_before = trainer.global_step

    @torch.no_grad()
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: object, batch: object, batch_idx: int
    ) -> None:
        if trainer.global_step == self._step_before:
            return
        network = _network_of(pl_module)
        if self.average is None:
            self._start_from(network)
        if [name for name, _ in network.named_parameters()] != self._names:
            raise InputError(
                "The network's parameters have changed, as under pruning, so they have no average."
            )
        epoch, epochs = position(trainer, batch_idx)
        decay = 0.0
        if epoch / epochs >= self.warmup or epochs == float("inf"):
            decay = min(self.decay, (1 + self._averaged_updates) / (10 + self._averaged_updates))
            self._averaged_updates += 1
        pairs = [
            (average, live)
            for average, live in zip(self._averages, network.parameters(), strict=True)
            if live.is_floating_point() or live.is_complex()
        ]
        torch._foreach_lerp_([average for average, _ in pairs], [live for _, live in pairs], 1 - decay)
        if self.average is not None:
            for kept, live in zip(self.average.buffers(), network.buffers(), strict=True):
                kept.copy_(live)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._trained = sample_weights(_network_of(pl_module))
        if self.average is not None and isinstance(pl_module, Method):
            pl_module.score_with(self.average, is_final=True)

    def _swap(self, pl_module: LightningModule, *, averaged: bool) -> None:
        """Where there is no copy, the module itself holds the average while it is scored."""
        if self.average is None and self._averages and self._is_swapped != averaged:
            self._is_swapped = averaged
            with torch.inference_mode(False), torch.no_grad():
                for kept, parameter in zip(self._averages, _network_of(pl_module).parameters(), strict=True):
                    held = parameter.clone()
                    parameter.copy_(kept)
                    kept.copy_(held)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.average is None and self._saved_weights is not None:  # A checkpoint is being scored.
            self._start_from(_network_of(pl_module))
            self._trained = (
                None if trainer.state.fn == TrainerFn.FITTING else sample_weights(_network_of(pl_module))
            )
        elif self._trained is not None and not torch.equal(
            self._trained, sample_weights(_network_of(pl_module))
        ):
            self._averages = []  # Other weights have been loaded, or this is another module.
        self._swap(pl_module, averaged=True)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._swap(pl_module, averaged=False)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._swap(pl_module, averaged=False)

    on_test_start = on_predict_start = on_validation_start
    on_test_end = on_predict_end = on_validation_end

    def state_dict(self) -> dict[str, Any]:
        return {"averaged_updates": self._averaged_updates}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._averaged_updates = state_dict["averaged_updates"]

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """A `Method` saves its copy itself."""
        if self.average is None and self._averages:
            network = _network_of(pl_module)
            averages = dict(zip(map(id, network.parameters()), self._averages, strict=True))
            tensors = network.state_dict(keep_vars=True).items()
            weights = {name: averages.get(id(tensor), tensor) for name, tensor in tensors}
            checkpoint.setdefault(HEADER, {"format_version": FORMAT_VERSION})["weights"] = weights

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._saved_weights = checkpoint.get(HEADER, {}).get("weights")
        if self.average is None:
            self._averages = []
