"""The checked config of a training job. `conf/train.yaml` has the defaults, and says what each key does."""

import copy
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, InstanceOf, PlainValidator, model_validator

from lightning_modules.jobs.compose import refuse_misspelt
from lightning_modules.jobs.datasets import DataConfig
from lightning_modules.jobs.defaults import settle
from lightning_modules.jobs.networks import (
    ModelConfig,
    listed_variants,
    parse_model,
    variants,
    with_spec,
    without_unused_keys,
)
from lightning_modules.jobs.overrides import Command
from lightning_modules.jobs.sections import Positive, Section, Text, Values, import_modules, named_targets
from lightning_modules.runtime.processes import Placement, place
from ra_blocks.attacks.norms import parse_eps, usual_budgets
from ra_blocks.core.arguments import check_choice, check_int, check_mapping, check_number
from ra_blocks.core.errors import InputError
from ra_blocks.core.folders import RunFolder
from ra_blocks.evaluation.suite import Suite
from ra_blocks.evaluation.suites import SUITES, create_suite
from ra_blocks.models.loading import weights_file
from ra_blocks.models.spec import NetworkSpec
from ra_blocks.records.configs import Role, keys_with

FIXED_TRAINER_OPTIONS = {
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
    "reload_dataloaders_every_n_epochs": 1,
    "use_distributed_sampler": False,
}
_RESERVED_TRAINER_OPTIONS = ("plugins", "enable_checkpointing", "val_check_interval", "max_time", "barebones")


class Devices(Section):
    """The `trainer` keys that say where a job runs. `place` checks them against the machine."""

    accelerator: Any = "auto"
    devices: Any = 1
    num_nodes: Any = 1

    def place(self) -> Placement:
        return place(self.accelerator, self.devices, self.num_nodes)


class TrainerConfig(Devices):
    """The `trainer` keys that we read ourselves. Any others go to Lightning as they are."""

    model_config = ConfigDict(extra="allow")

    max_epochs: Positive | None
    max_steps: Any = -1
    strategy: Literal["auto", "ddp", "ddp_find_unused_parameters_true"] = "ddp"
    precision: Any = "32-true"
    accumulate_grad_batches: Positive = 1
    sync_batchnorm: bool = False
    check_val_every_n_epoch: Positive = 1
    limit_train_batches: Any = None
    limit_val_batches: Any = None

    @property
    def epochs(self) -> int:
        """`max_epochs`, once the data has decided one that was null."""
        assert self.max_epochs is not None
        return self.max_epochs

    @property
    def limits(self) -> dict[str, int | float | None]:
        """A whole number counts micro-batches, and any other is a share of them."""
        return {"limit_train_batches": self.limit_train_batches, "limit_val_batches": self.limit_val_batches}

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key in self.model_extra or ():
            refusal = f"trainer.{key} cannot be set under `ra train`."
            if key in ("callbacks", "logger"):
                raise InputError(f"{refusal} Set {key} at the top level.")
            if key in (*FIXED_TRAINER_OPTIONS, *_RESERVED_TRAINER_OPTIONS):
                raise InputError(f"{refusal} Use a Trainer of your own for that.")
            if key == "fast_dev_run":
                raise InputError(
                    "trainer.fast_dev_run saves no checkpoint to score. Use trainer.max_steps=2."
                )
        precisions = ("auto", "32-true", "32", "bf16-mixed", "16-mixed")
        check_choice("trainer.precision", str(self.precision), precisions)
        if self.max_steps != -1:
            check_int("trainer.max_steps", self.max_steps)
        for key, limit in self.limits.items():
            check_number(f"trainer.{key}", 1 if limit is None else limit)
        if self.limit_train_batches == 0:
            raise InputError("trainer.limit_train_batches=0 would train nothing.")
        return self

    def place(self) -> Placement:
        placement = super().place()
        if self.precision == "16-mixed" and placement.accelerator == "cpu":
            raise InputError("trainer.precision=16-mixed needs a GPU. On a CPU, use bf16-mixed or 32-true.")
        if self.sync_batchnorm and placement.accelerator != "cuda":
            raise InputError(
                "trainer.sync_batchnorm needs GPUs: PyTorch does not synchronise BatchNorm on a CPU."
            )
        return placement

    def precision_on(self, placement: Placement, begun_with: str | int | None = None) -> str | int:
        """Under `auto`, a run keeps the precision that it was begun with wherever the device has that."""
        if self.precision != "auto":
            return self.precision
        usable = ["32-true", "32"]
        if placement.accelerator != "cpu":
            usable.append("16-mixed")
        if placement.has_bf16:
            usable.append("bf16-mixed")
        if begun_with is not None and str(begun_with) in usable:
            return begun_with
        return "bf16-mixed" if placement.has_bf16 else "32-true"


class Score(Section):
    """One evaluation of a run. `options` are the suite's."""

    suite: Any
    eps: Any
    norm: Any
    samples: Positive | None
    options: Values

    def build(self) -> Suite:
        return create_suite(self.suite, self.options)


class ScoringConfig(Section):
    """The `eval` keys: what the best checkpoint is scored with."""

    suite: Any
    eps: Any
    norm: Any
    split: Literal["test", "val"]
    samples: Positive | None
    batch_size: Positive
    options: Values | None = None
    also: dict[Text, Any] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in self.options or {}:
            check_choice("suite under eval.options", name, SUITES)
        for score in self.scores:
            score.build()
        return self

    @property
    def scores(self) -> list[Score]:
        return [self.main, *self.further.values()]

    @property
    def main(self) -> Score:
        """That of `result.json`."""
        return self._score("eval", {})

    @property
    def further(self) -> dict[str, Score]:
        """Those of `eval.also`, by the names of their files."""
        named = {name: own for name, own in (self.also or {}).items() if own is not None}
        if odd := [name for name in named if not re.fullmatch(r"[\w-]+", name)]:
            raise InputError(
                f"A name under eval.also can have only letters, digits, - and _. Rename {odd[0]!r}."
            )
        return {name: self._score(f"eval.also.{name}", own) for name, own in named.items()}

    def _score(self, key: str, given: object) -> Score:
        """The main evaluation, with the keys that are `given` under `key` in place of its own."""
        own = check_mapping(key, given)
        if own.get("norm", self.norm) != self.norm and "eps" not in own:
            raise InputError(
                f"eval.eps is meant for {self.norm}. Under {own['norm']}, set {key}.eps too. "
                f"Usual budgets are {usual_budgets(own['norm'])}."
            )
        suite, eps, norm = (own.pop(field, getattr(self, field)) for field in ("suite", "eps", "norm"))
        parse_eps(eps, norm, f"{key}.eps")
        check_choice(f"{key}.suite", suite, [name for name, kind in SUITES.items() if kind.has_budget])
        limits = [n for n in (own.pop("samples", None), self.samples) if n is not None]
        samples = min((check_int(f"{key}.samples", n) for n in limits), default=None)
        options = check_mapping(f"eval.options.{suite}", (self.options or {}).get(suite) or {}) | own
        return Score(suite=suite, eps=eps, norm=norm, samples=samples, options=options)


class LoggerConfig(Section):
    """Our own tracking by its `name`, with wandb's keys, or Lightning's loggers as `targets`."""

    model_config = ConfigDict(extra="ignore")  # An experiment may set keys for a logger that is not chosen.

    name: Literal["csv", "wandb"] = "csv"
    project: Text = "ra-blocks"
    entity: Text | None = None
    group: Text | None = None
    tags: list[Text] | None = None
    offline: bool = False
    targets: dict[str, Values]

    @model_validator(mode="before")
    @classmethod
    def _gather_targets(cls, section: object) -> Values:
        if isinstance(section, list) or "_target_" in (values := check_mapping("logger", section or {})):
            return {"targets": named_targets("logger", section)}
        named = {key: entry for key, entry in values.items() if isinstance(entry, Mapping)}
        return values | {"targets": named_targets("logger", named)}


class TrainConfig(Section):
    """A section of plain `Values` holds the keywords of the object that it is named for, which checks them.

    Attributes:
        values: The config as it was composed, with any keys of the user's own.
        command: What would be typed to run this job alone.
        sweep: The folder of the sweep or search that the job belongs to.
        is_former, fine_tunes, lengths: See `Settled`.
    """

    values: Values
    command: InstanceOf[Command]
    sweep: Path | None
    is_former: bool
    fine_tunes: bool
    lengths: Values

    output_dir: Text | None = None
    imports: Any = ()
    seed: Annotated[int, Field(strict=True, ge=0, lt=2**32)]
    eps: float
    norm: Text
    init_from: Text | None = None
    extend_from: Text | None = None
    data: Annotated[DataConfig, PlainValidator(DataConfig.parse)]
    model: Annotated[ModelConfig, PlainValidator(parse_model)]
    ablation: Values
    variant: Text | None = None
    method: Values
    optimizer: Values
    schedule: Values | None = None
    validation: Values
    trainer: TrainerConfig
    callbacks: Annotated[dict[str, Values], BeforeValidator(lambda own: named_targets("callbacks", own))]
    speed: Values
    averaging: Values
    collapse: Values
    saving: Values
    logger: LoggerConfig
    eval: ScoringConfig

    @classmethod
    def of(cls, values: Values, command: Command, sweep: Path | None = None) -> Self:
        """Import the user's modules, and refuse all that can be refused before the data is read."""
        import_modules(values.get("imports") or ())
        settled = settle(values, command, sweep)
        values = settled.values
        origin = {"values": values, "command": command, "sweep": sweep}
        origin |= {
            "is_former": settled.is_former,
            "fine_tunes": settled.fine_tunes,
            "lengths": settled.lengths,
        }
        keys = [key for key in cls.model_fields if key not in origin]
        known = [*keys, "scale", "recipe"]
        # Other keys may be the user's own, to interpolate from.
        refuse_misspelt([key for key in values if key not in known], known, likeness=0.75)
        taken: Values = {key: values.get(key) for key in keys}
        taken["eps"], taken["ablation"] = parse_eps(taken["eps"], str(taken["norm"])), taken["ablation"] or {}
        if taken["variant"] is not None and (listed := listed_variants(taken["ablation"])):
            changes = listed[check_choice("variant", str(taken["variant"]), listed)]
            if "retrofit" in changes:  # The other changes are to the spec, which depends on the data.
                taken["model"] = check_mapping("model", taken["model"]) | {"retrofit": changes["retrofit"]}
        if settled.is_former:
            taken["model"] = without_unused_keys(taken["model"])
        config = cls.parse(taken | origin)
        if settled.refusals:
            raise InputError(settled.refusals[0])
        return config

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.init_from is not None and not (self.extend_from or self.folder.has_work):
            weights_file(self.init_from)
        return self

    @property
    def folder(self) -> RunFolder:
        return RunFolder(Path(str(self.output_dir)))

    @property
    def initial_weights(self) -> str:
        """What the run's first step starts from, in a few words."""
        if self.init_from is not None:
            return f"weights loaded from {self.init_from}"
        return self.model.weights(pretrained=False)

    def network_spec(self, image_shape: Sequence[int], classes: int) -> NetworkSpec:
        """The spec that is trained on such data."""
        model = with_spec(self.model)
        spec = model.spec(image_shape, classes)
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

    def with_trainer(self, **keys: object) -> Self:
        return self.model_copy(update={"trainer": self.trainer.model_copy(update=keys)})

    def recorded(self) -> Values:
        """The values as a run folder keeps them: with whole paths, and the ablation by its name."""
        record: Values = copy.deepcopy(self.values) | {"ablation": self.ablation.get("name")}
        for group, _, key in (path.rpartition(".") for path in keys_with(Role.PATH)):
            if key in (section := record[group] if group else record):
                section[key] = _absolute(section[key])
        if self.init_from is not None and not Path(record["init_from"]).exists():
            record["init_from"] = self.init_from  # The name of pretrained weights.
        return record


def _absolute(value: object) -> object:
    if isinstance(value, list):
        return [_absolute(item) for item in value]
    return value if value is None else str(Path(str(value)).expanduser().absolute())
