"""The part of a `Method` that writes its checkpoints and comes back from them."""

import copy
import logging
from typing import IO, Any, Self

import torch
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.model_helpers import _restricted_classmethod
from torch import Tensor, nn

from lightning_modules.methods import settings
from lightning_modules.methods.optimizing import Optimizing
from lightning_modules.methods.restoring import read_checkpoint, read_hparams, rebuild
from ra_blocks.attacks.classifier import Statistics
from ra_blocks.core.arguments import check_choice, keywords_of
from ra_blocks.core.files import PathLike
from ra_blocks.models.descriptions import uncompiled
from ra_blocks.models.loading import HEADER, header
from ra_blocks.models.network import RaNet
from ra_blocks.models.weights import named_as, sample_weights

logger = logging.getLogger("ra_blocks")


def _with_average(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The state dict, with the averaged weights in place of the live ones where there are any."""
    averaged = checkpoint.get(HEADER, {}).get("weights", {})
    return checkpoint["state_dict"] | {f"model.{name}": tensor for name, tensor in averaged.items()}


class Saving(Optimizing):
    """A checkpoint's `state_dict` has the live weights. Its header has the settings, and any average."""

    eps: float
    norm: str
    seed: int
    loader_statistics: Statistics | None
    _average: tuple[nn.Module, Tensor | None] | None = None
    """The averaged network, and for a final one a sample of the live weights that it belongs to.

    Within a tuple, the network stays out of the state dict and of DDP.
    """

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        """Note the arguments as they were given. A subclass's `__init__` may change them before ours runs."""
        method = super().__new__(cls)
        given = settings.named_arguments(cls, args, kwargs)
        vars(method)["_given"] = {name: (id(value), settings.encode(value)) for name, value in given.items()}
        return method

    def _keep_arguments(self, *, drew_seed: bool) -> None:
        self._arguments = {
            name: settings.NETWORK if identity == id(self.model) else value
            for name, (identity, value) in vars(self).pop("_given").items()
        }
        if drew_seed and "seed" in keywords_of(type(self)):
            self._arguments["seed"] = self.seed
        our_class = next(base for base in type(self).__mro__ if base.__module__.startswith(__package__))
        ours = keywords_of(our_class)
        shown = {n: v for n, v in self._arguments.items() if n in ours and v not in (None, settings.NETWORK)}
        self._shown = {"eps": self.eps, "norm": self.norm} | shown
        # As `save_hyperparameters` would, which takes the raw arguments and pickles the network.
        self._set_hparams(dict(self._shown))
        self._hparams_initial, self._log_hyperparams = copy.deepcopy(self.hparams), True

    def setup(self, stage: str) -> None:
        """Do not log a name that the data module logs too, such as `seed`. Lightning refuses two values."""
        theirs = getattr(getattr(self.trainer, "datamodule", None), "hparams", {})
        for name in self._shown.keys() & theirs.keys():
            self._hparams_initial.pop(name, None)

    @property
    def scored_model(self) -> nn.Module:
        """The network that validation, testing and prediction use: the averaged one where there is one."""
        if self._average is None:
            return self.model
        average, trained = self._average
        return average if trained is None or torch.equal(trained, sample_weights(self.model)) else self.model

    def score_with(self, model: nn.Module | None, *, is_final: bool = False) -> None:
        """Score this average of the network. A final one holds until other weights are loaded."""
        self._average = None if model is None else (model, sample_weights(self.model) if is_final else None)

    def _saved_settings(self) -> dict[str, Any]:
        arguments, network, takes = dict(self._arguments), uncompiled(self.model), keywords_of(type(self))
        if getattr(self, "_hparams_name", None) == "kwargs":
            # What save_hyperparameters ignored stays unsaved.
            arguments = {n: v for n, v in arguments.items() if n in self.hparams or v == settings.NETWORK}
        changed: dict[str, Any] = {}
        if getattr(self, "lr", None) not in (None, self._given_lr) and "lr" in takes:  # Tuner has set it.
            changed["lr"] = settings.encode(self.lr)
        if "configure_optimizers" in vars(self) and "optimizer" in takes:
            changed["optimizer"] = settings.unsaved("set from outside, as by LightningCLI")
        rates = ("drop_rate", "drop_path_rate") if type(network) is RaNet else ()
        return {
            "class": settings.constructor_of(type(self)),
            "arguments": arguments,
            "changed": changed,
            "drop_rates": {name: getattr(network, name) for name in rates if hasattr(network, name)},
        }

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        described = header(self.model, epoch=self.current_epoch, eps=self.eps, norm=self.norm)
        described["method"] = self._saved_settings()
        if statistics := self.loader_statistics:
            described["loader"] = {"mean": list(statistics.mean), "std": list(statistics.std)}
        if self.scored_model is not self.model:
            described["weights"] = self.scored_model.state_dict()
        checkpoint.setdefault(HEADER, {}).update(described)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Training goes on from the live weights. Validation, testing and prediction take the average."""
        if self._trainer is not None and self.trainer.state.fn != TrainerFn.FITTING:
            checkpoint["state_dict"] = _with_average(checkpoint)
            self.score_with(None)
        checkpoint["state_dict"] = named_as(self, checkpoint["state_dict"])

    @_restricted_classmethod
    def load_from_checkpoint(
        cls: Any,
        checkpoint_path: PathLike | IO[bytes],
        map_location: Any = None,
        hparams_file: PathLike | None = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        *,
        weights: str | None = None,
        **kwargs: Any,
    ) -> Any:
        """Build the method again, with the settings and weights that it was saved with.

        One of our networks or of timm's is rebuilt too. Any other is passed as `model=`. An argument that was
        code of your own, such as a lambda, must be passed again, and the error names it.

        Args:
            checkpoint_path: A file, an fsspec URL, or an open file.
            map_location: The device to put it on. The default is the CPU.
            hparams_file: A YAML or CSV file of arguments that replace the saved ones.
            strict: Whether every tensor must fit. The default is `True`.
            weights_only: `False` lets a file that you trust hold Python objects, which can run code.
            weights: `"averaged"` or `"live"`, for a run with weight averaging. The default is the average,
                which validation scored, and a warning says so.
            **kwargs: Arguments that replace the saved ones.
        """
        checkpoint = read_checkpoint(checkpoint_path, weights_only is not False)
        if check_choice("weights", weights or "averaged", ("averaged", "live")) == "averaged":
            checkpoint["state_dict"] = _with_average(checkpoint)
        if weights is None and "weights" in checkpoint.get(HEADER, {}):
            logger.warning('These are the averaged weights. For the live ones, pass weights="live".')
        from_file = {} if hparams_file is None else read_hparams(hparams_file)
        given = {
            n: settings.decode(v) for n, v in from_file.items() if n in keywords_of(cls) and n not in kwargs
        }
        method = rebuild(cls, checkpoint, given | kwargs)
        method.on_load_checkpoint(checkpoint)
        method.load_state_dict(
            checkpoint["state_dict"], strict=method.strict_loading if strict is None else strict
        )
        return method.to(map_location) if isinstance(map_location, str | torch.device) else method
