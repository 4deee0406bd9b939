"""The typed config of a training job. `conf/train.yaml` has the defaults, and says what each key does."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from lightning import Callback
from torch import nn

from lightning_modules.jobs.config import Values
from lightning_modules.jobs.config.ablations import retrofits_only, variants, with_spec, with_variant
from lightning_modules.jobs.config.composing import refuse_misspelt
from lightning_modules.jobs.config.data import DataConfig
from lightning_modules.jobs.config.logger import LoggerConfig
from lightning_modules.jobs.config.model import ModelConfig, SpecModel, parse_model
from lightning_modules.jobs.config.optimizing import build_optimizer, build_schedule
from lightning_modules.jobs.config.scoring import ScoringConfig
from lightning_modules.jobs.config.targets import Target, call, import_modules, parse_targets
from lightning_modules.jobs.config.trainer import TrainerConfig
from lightning_modules.methods import Method
from ra_blocks.attacks import PGD
from ra_blocks.attacks.norms import DEFAULT_NORM, parse_eps
from ra_blocks.core.arguments import check_choice, check_int, check_mapping, check_number
from ra_blocks.core.errors import InputError
from ra_blocks.models.loading import weights_file
from ra_blocks.models.spec import NetworkSpec
from ra_blocks.records.keys import Role, keys_with


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """Plain data only, so that it can be sent to the job's other processes.

    A section that is a mapping holds the keywords of the object that it is named for, which checks them.
    """

    values: Values
    """The config as it was composed, with any keys of the user's own."""
    imports: str | Sequence[str]
    seed: int
    eps: float
    norm: str
    init_from: str | None
    extend_from: str | None
    data: DataConfig
    model: ModelConfig
    ablation: Mapping[str, Any]
    variant: str | None
    method: Target
    schedule: Target | None
    optimizer: Mapping[str, Any]
    validation: Mapping[str, Any]
    trainer: TrainerConfig
    callbacks: Sequence[Target]
    speed: Mapping[str, Any]
    averaging: Mapping[str, Any]
    collapse: Mapping[str, Any]
    saving: Mapping[str, Any]
    logger: LoggerConfig
    eval: ScoringConfig

    @classmethod
    def parse(cls, values: Values) -> Self:
        """Refuse all that can be refused before the data is read."""
        known = [field.name for field in fields(cls) if field.name != "values"]
        known += ["output_dir", "scale", "recipe"]
        # Other keys may be the user's own, to interpolate from.
        refuse_misspelt([key for key in values if key not in known], known, likeness=0.75)
        import_modules(values.get("imports") or ())
        if (init_from := values.get("init_from")) is not None:
            weights_file(init_from := str(init_from))
        eps, norm = values.get("eps"), str(values.get("norm"))
        sections = ("optimizer", "validation", "speed", "averaging", "collapse", "saving")
        ablation = values.get("ablation") or {}
        variant = None if values.get("variant") is None else str(values["variant"])
        config = cls(
            values=values,
            imports=values.get("imports") or (),
            seed=check_int("seed", values.get("seed"), 0, 2**32 - 1),
            eps=parse_eps(eps, norm),
            norm=norm,
            init_from=init_from,
            extend_from=None if values.get("extend_from") is None else str(values["extend_from"]),
            data=DataConfig.parse(values.get("data")),
            model=with_variant(parse_model(values.get("model")), ablation, variant),
            ablation=ablation,
            variant=variant,
            method=Target.parse("method", values.get("method")),
            schedule=Target.parse("schedule", values["schedule"]) if values.get("schedule") else None,
            trainer=TrainerConfig.parse(values.get("trainer")),
            callbacks=parse_targets("callbacks", values.get("callbacks")),
            logger=LoggerConfig.parse(values.get("logger")),
            eval=call(ScoringConfig, "eval", values.get("eval")),
            **{name: check_mapping(name, values.get(name)) for name in sections},
        )
        if norm != DEFAULT_NORM and eps == "8/255":
            raise InputError(
                f"eps=8/255 is the default for {DEFAULT_NORM}. With norm={norm}, set eps too, as in eps=0.5."
            )
        if config.eval.norm != norm and config.eval.eps == eps:
            raise InputError(f"eps is an {norm} budget. With eval.norm={config.eval.norm}, set eval.eps too.")
        return config

    def network_spec(self, image_shape: Sequence[int], classes: int) -> NetworkSpec:
        """The spec that is trained on such data."""
        model = with_spec(self.model)
        spec = model.spec(image_shape[0]).replace(num_classes=classes, input_size=image_shape[1:])
        if self.variant is None:
            return model.within_budget(spec)
        if not self.ablation.get("variants"):
            raise InputError(f"variant={self.variant} needs an ablation that has variants, such as roadmap.")
        if model.has_budget and not isinstance(self.ablation["variants"], Mapping):
            raise InputError(
                f"ablation={self.ablation.get('name')} sizes its networks by the model's own cost, so "
                "model.params and model.macs would undo it. Choose a model of the size that you want."
            )
        networks = variants(self.ablation, spec)
        return model.within_budget(networks[check_choice("variant", self.variant, networks)])

    def build_model(self, image_shape: Sequence[int], classes: int, *, any_size: bool = False) -> nn.Module:
        """`any_size` says that training shows it images of other sizes too."""
        if isinstance(self.model, SpecModel) or not (self.variant is None or retrofits_only(self.ablation)):
            return with_spec(self.model).build(self.network_spec(image_shape, classes))
        channels, *size = image_shape
        return self.model.build(
            pretrained=False, any_size=any_size, in_chans=channels, num_classes=classes, input_size=size
        )

    def build_method(self, model: nn.Module) -> Method:
        if not self.method.is_subclass_of(Method):
            raise InputError(
                f"method._target_={self.method.name} is not a subclass of lightning_modules.Method."
            )
        validation = dict(self.validation)
        ratio = validation.pop("step_ratio", None)
        step = None if ratio is None else check_number("validation.step_ratio", ratio, 1e-6) * self.eps
        optimizer = build_optimizer(self.optimizer)
        method: Method = self.method.build(
            model,
            eps=self.eps,
            norm=self.norm,
            seed=self.seed,
            optimizer=optimizer,
            schedule=build_schedule(self.schedule, optimizer),
            validation_attack=call(
                PGD, "validation", validation, self.eps, norm=self.norm, step_size=step, early_stop=True
            ),
        )
        if method.awp_gamma and method.awp_start_epoch >= self.trainer.max_epochs:
            raise InputError(
                f"method.awp_start_epoch={method.awp_start_epoch} is past the last epoch, "
                "so AWP would never start."
            )
        return method

    def build_callbacks(self) -> list[Callback]:
        """The user's own."""
        built = [target.build_nested() for target in self.callbacks]
        for target, callback in zip(self.callbacks, built, strict=True):
            if not isinstance(callback, Callback):
                raise InputError(
                    f"{target.key}._target_={target.name} is not a subclass of lightning.Callback."
                )
        return built

    def recorded(self) -> Values:
        """The values as a run folder keeps them: with whole paths, and the ablation by its name."""
        record: Values = copy.deepcopy(self.values) | {"ablation": self.ablation.get("name")}
        for group, _, key in (path.rpartition(".") for path in keys_with(Role.PATH)):
            if key in (section := record[group] if group else record):
                section[key] = _absolute(section[key])
        return record


def _absolute(value: object) -> object:
    if isinstance(value, list):
        return [_absolute(item) for item in value]
    return value if value is None else str(Path(str(value)).expanduser().absolute())
