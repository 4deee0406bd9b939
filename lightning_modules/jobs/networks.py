"""The `model` group: a class for each way to name a network, and the variants that ablations make of it."""

import hashlib
import importlib.util
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pydantic import field_validator
from torch import nn
from torch.export import ExportedProgram

from lightning_modules.jobs.sections import Section, Text, Values, call
from ra_blocks.core.arguments import check_bool, check_choice, check_mapping, check_number
from ra_blocks.core.errors import InputError
from ra_blocks.core.files import existing_file, read_bytes
from ra_blocks.core.registry import cached_until_registration
from ra_blocks.design.allocator import Budget, fit_stages
from ra_blocks.design.retrofit import retrofit
from ra_blocks.design.variants import across_wd_ratios, beside_ra_wrn, roadmap_with_equal_macs
from ra_blocks.models.edits import DEFAULT_SPAN
from ra_blocks.models.nares import nares_spec
from ra_blocks.models.network import RaNet
from ra_blocks.models.presets import CIFAR_STATISTICS, PRESETS, REGISTERED, get_spec, sized_spec
from ra_blocks.models.spec import DATA_FIELDS, DESIGN_FIELDS, OPTIONAL_FIELDS, NetworkSpec, plain
from ra_blocks.models.timm_classifier import TimmClassifier, any_size_arguments

INHERIT = "inherit"
"""The value of a spec field that the user left as the file has it."""

RANDOM_WEIGHTS = "random weights"

_reallocated = cached_until_registration(64)(fit_stages)

_CHOSEN = "_chosen_"
"""While a config is composed, the preset that its fields came from."""


def model_choices() -> dict[str, Values]:
    """The choices of `model=` that have no YAML file."""
    unset = dict.fromkeys(OPTIONAL_FIELDS)  # Null leaves these as the preset or file has them.
    inherited = dict.fromkeys(DESIGN_FIELDS, INHERIT) | unset
    shaping = {"params": None, "macs": None, "multiple": None, "retrofit": None}
    rates = {"drop_rate": 0.0, "drop_path_rate": 0.0, **shaping}
    choices: dict[str, Values] = {}
    for name, spec in (PRESETS | REGISTERED).items():
        fields = {key: value for key, value in spec.to_dict().items() if key in DESIGN_FIELDS}
        for key, usual in CIFAR_STATISTICS.items():  # A recipe's statistics replace these, and no others.
            if list(fields[key]) == list(usual):
                fields[key] = f"${{oc.select:recipe.statistics.{key},{list(usual)}}}"
        choices[name] = {"kind": "preset", "name": name, **fields, **unset, **rates, _CHOSEN: name}
    nares = {"kind": "nares", "name": "nares", "vector": [5, 10, 5, 10, 5, 10], "base_width": 16}
    return choices | {
        "spec": {"kind": "spec", "path": None, **inherited, **rates},
        "nares": {**nares, **inherited, **rates},
        "sized": {"kind": "sized", "name": "sized", **inherited, **rates},
        "saved": {"kind": "saved", **inherited},
    }


def check_model_name(values: Values, *, is_chosen_last: bool) -> None:
    """Refuse a name that was laid over another network's fields, and take out the mark that tells.

    Args:
        is_chosen_last: Whether the user chose the network, and any other name is an experiment's.
    """
    name, kind, chosen = values.get("name"), values.get("kind"), values.pop(_CHOSEN, None)
    if is_chosen_last and chosen:
        name = values["name"] = chosen
    is_preset = isinstance(name, str) and name in PRESETS | REGISTERED
    if (kind == "preset" and chosen not in (None, name)) or (kind in ("nares", "sized") and is_preset):
        remedy = (
            f"Write model={name}." if is_preset else f"For a timm model, write model=timm model.name={name}."
        )
        raise InputError(f"model.name={name} would only rename the network {chosen or kind}. {remedy}")


class RetrofitConfig(Section):
    """The arguments of `retrofit`, and the share of the run over which its activations relax."""

    stem: bool = True
    strides: bool = True
    se_ratio: Any = 4
    activation: str | None = "silu"
    gradual: bool | None = None
    relax_over: float = DEFAULT_SPAN

    @field_validator("relax_over", mode="before")
    @classmethod
    def _check_share(cls, value: object) -> float:
        return check_number("model.retrofit.relax_over", value, 1e-6, 1)

    def apply(self, model: nn.Module, image_shape: Sequence[int] | None) -> nn.Module:
        options = self.model_dump(exclude={"relax_over"})
        return retrofit(model, **options, input_size=image_shape, verbose=False)


class _Model(Section):
    retrofit: RetrofitConfig | Literal[False] | None = None

    @field_validator("retrofit", mode="before")
    @classmethod
    def _parse_retrofit(cls, value: object) -> RetrofitConfig | Literal[False] | None:
        """`true` takes the defaults, and setting any of the keys under it switches it on."""
        if isinstance(value, Mapping):
            return RetrofitConfig.parse(value, "model.retrofit")
        return None if value is None else check_bool("model.retrofit", value) and RetrofitConfig()

    def weights(self, *, pretrained: bool) -> str:
        """What `build` gives the network, in a few words."""
        return RANDOM_WEIGHTS

    def source(self) -> dict[str, str]:
        """What identifies the network's code, where the config alone does not."""
        return {}


class SpecModel(_Model):
    """One of our networks: a preset, a spec file, a NARes vector or one sized to the data.

    Some `fields` may be replaced.
    """

    kind: str
    fields: Values
    name: Text | None = None
    path: Text | None = None
    vector: Any = ()
    base_width: Any = 16
    drop_rate: Any = 0.0
    drop_path_rate: Any = 0.0
    params: Any = None
    macs: Any = None
    multiple: Any = None

    @property
    def label(self) -> str:
        return str(self.name or self.path)

    def _base(self, size: Sequence[int] = (32, 32), classes: int = 10) -> NetworkSpec:
        if self.kind == "sized":
            return sized_spec(size, classes)
        if self.kind == "nares":
            return nares_spec(self.vector, base_width=self.base_width)
        if self.kind == "preset":
            return get_spec(str(self.name))
        if self.path is None:
            raise InputError("model=spec needs model.path=FILE, such as `ra design` writes.")
        return NetworkSpec.load(self.path)

    def own_fields(self, spec: NetworkSpec | None = None) -> Values:
        """The fields in which the config departs from `spec`, which is by default its preset or file."""
        base = plain(vars(spec or self._base()))
        own = {key: value for key, value in self.fields.items() if value != base[key]}
        for part in ("block", "stem"):  # One option is set at a time, and the others stay.
            if part not in own and f"{part}_args" in own:
                own[f"{part}_args"] = base[f"{part}_args"] | check_mapping(
                    f"model.{part}_args", own[f"{part}_args"]
                )
        return own

    @property
    def has_budget(self) -> bool:
        return self.params is not None or self.macs is not None

    def within_budget(self, spec: NetworkSpec) -> NetworkSpec:
        """`spec` with as many stages, whose depths and widths meet `model.params` and `model.macs`."""
        if not self.has_budget:
            if self.multiple is not None:
                raise InputError("model.multiple rounds the widths that model.params or model.macs chooses.")
            return spec
        if self.retrofit:
            raise InputError("model.retrofit adds layers beyond model.params or model.macs. Choose one.")
        return _reallocated(spec, Budget.parse(self.params, self.macs), len(spec.depths), self.multiple or 1)

    def spec(self, image_shape: Sequence[int] | None = None, classes: int = 10) -> NetworkSpec:
        """The network for such data. Without `image_shape`, it is that of the preset or file."""
        if image_shape is None:
            return self._base().replace(**self.own_fields())
        base, data = (
            self._base(image_shape[1:], classes),
            {"num_classes": classes, "input_size": image_shape[1:]},
        )
        # The preset's statistics adapt to the data's channels, and the user's own must match them.
        return base.replace(in_chans=image_shape[0], **self.own_fields(base)).replace(**data)

    def build(self, spec: NetworkSpec) -> RaNet:
        drop_rate = check_number("model.drop_rate", self.drop_rate, 0, 1)
        return RaNet(spec, drop_rate=drop_rate, drop_path_rate=self.drop_path_rate)


class TimmModel(_Model):
    name: Text | None = None
    pretrained: bool | None = None
    mean: Any = None
    std: Any = None
    args: Values = {}  # noqa: RUF012  Pydantic copies it.

    @property
    def label(self) -> str:
        return str(self.name)

    def _is_pretrained(self, default: bool) -> bool:
        return default if self.pretrained is None else self.pretrained

    def weights(self, *, pretrained: bool) -> str:
        if file := self.args.get("checkpoint_path"):
            return f"weights loaded from {file}"
        return "pretrained weights" if self._is_pretrained(pretrained) else RANDOM_WEIGHTS

    def build(
        self, *, pretrained: bool, any_size: bool = False, begun: Values | None = None, **data: object
    ) -> TimmClassifier:
        """`pretrained` holds where the config does not say. `data` has the channels, classes and size.

        Args:
            begun: The description of this network in a run that has its weights, so that nothing is fetched.
        """
        if self.name is None:
            raise InputError("model=timm needs model.name=NAME.")
        name = f"hf-hub:{self.label}" if "/" in self.label and ":" not in self.label else self.label
        args = (any_size_arguments(name) if any_size else {}) | self.args | data
        own = {
            "pretrained": not begun and self._is_pretrained(pretrained),
            "mean": self.mean,
            "std": self.std,
        }
        if not (begun and ":" in name):
            return call(TimmClassifier, "model.args", args, name, **own)
        own |= {"mean": begun["mean"], "std": begun["std"]}
        model = call(TimmClassifier, "model.args", begun["args"] | args, begun["name"], **own)
        model.description["name"] = begun["name"]  # Without the registry's tag.
        return model


class PythonModel(_Model):
    """What a `function` in the user's `file` returns."""

    file: Text | None = None
    function: Text = "build"
    args: Values = {}  # noqa: RUF012  Pydantic copies it.

    @property
    def label(self) -> str:
        return str(self.file)

    def weights(self, *, pretrained: bool) -> str:
        return f"the weights that {self.function}() gives it"

    def source(self) -> dict[str, str]:
        """A checksum of the file, since the same path can hold another network tomorrow."""
        return {"file_sha256": hashlib.sha256(read_bytes(self.label)).hexdigest()}

    def build(self, **_: object) -> nn.Module:
        if self.file is None:
            raise InputError("model=python needs model.file=FILE.py.")
        path = existing_file(self.label, "model.file")
        module_spec = importlib.util.spec_from_file_location(f"ra_user_{path.stem}", path)
        if module_spec is None:
            raise InputError(f"model.file={path} is not a Python file.")
        module = sys.modules[module_spec.name] = importlib.util.module_from_spec(module_spec)
        sys.path.append(str(path.resolve().parent))
        # Not the loader, whose cached bytecode misses an edit of the same length within one second.
        exec(compile(read_bytes(path), path, "exec"), vars(module))
        names = [name for name, value in vars(module).items() if callable(value) and not name.startswith("_")]
        function = getattr(module, check_choice("model.function", self.function, names))
        model = call(function, "model.args", self.args)
        model = model.module() if isinstance(model, ExportedProgram) else model
        if not isinstance(model, nn.Module):
            advice = " Call it from the forward method of one." if callable(model) else ""
            raise InputError(
                f"{self.function}() in {path} must return an nn.Module, not a {type(model).__name__}.{advice}"
            )
        return model


ModelConfig = SpecModel | TimmModel | PythonModel

_SPEC_KEYS = ("name", "drop_rate", "drop_path_rate", "params", "macs", "multiple", "retrofit")
_SPEC_SOURCES = {"preset": (), "sized": (), "spec": ("path",), "nares": ("vector", "base_width")}
_WITHOUT_SPEC: dict[str, type[TimmModel | PythonModel]] = {"timm": TimmModel, "python": PythonModel}


def spec_changes(values: Mapping[str, Any], others: Sequence[str] = ()) -> dict[str, Any]:
    """The spec fields that a model config sets. It may have the keys `others` too."""
    for key in values:
        if key in DATA_FIELDS:
            raise InputError(f"model.{key} comes from the data, and cannot be set.")
        check_choice("model key", key, (*DESIGN_FIELDS, "kind", *others))
    unset = {key for key in OPTIONAL_FIELDS if values.get(key) is None}
    return {
        key: values[key] for key in DESIGN_FIELDS if values.get(key, INHERIT) != INHERIT and key not in unset
    }


def parse_model(section: object) -> ModelConfig:
    values = check_mapping("model", section)
    kind = check_choice("model.kind", values.pop("kind", None), (*_SPEC_SOURCES, *_WITHOUT_SPEC))
    if kind in _SPEC_SOURCES:
        own = (*_SPEC_KEYS, *_SPEC_SOURCES[kind])
        taken = {key: values[key] for key in own if key in values}
        return SpecModel.parse(taken | {"kind": kind, "fields": spec_changes(values, own)}, "model")
    if budget := [key for key in ("params", "macs") if values.get(key) is not None]:
        raise InputError(f"model.{budget[0]} reallocates a spec, and model={kind} has none. Choose a preset.")
    if unused := sorted(values.keys() - _WITHOUT_SPEC[kind].model_fields.keys()):
        raise InputError(
            f"model={kind} does not use model.{unused[0]}. Leave it out, with '~model.{unused[0]}' if an "
            "experiment sets it. The network's own options go under model.args."
        )
    return _WITHOUT_SPEC[kind].parse(values, "model")


def without_unused_keys(section: Values) -> Values:
    """The keys that a run took before it would have refused the others."""
    chosen = _WITHOUT_SPEC.get(str(section.get("kind")))
    return {k: v for k, v in section.items() if chosen is None or k == "kind" or k in chosen.model_fields}


def with_spec(model: ModelConfig) -> SpecModel:
    if not isinstance(model, SpecModel):
        raise InputError(f"The model {model.label} has no spec to vary. Choose a preset, or model=spec.")
    return model


def listed_variants(ablation: Mapping[str, Any]) -> dict[str, dict[str, Any]] | None:
    """What each variant changes, or `None` where the variants are computed from the model."""
    listed = ablation.get("variants") or {}
    if not isinstance(listed, Mapping):
        return None
    return {str(name): check_mapping(f"The variant {name}", keys or {}) for name, keys in listed.items()}


def variants(ablation: Mapping[str, Any], baseline: NetworkSpec) -> dict[str, NetworkSpec]:
    if (listed := listed_variants(ablation)) is not None:
        fields = {name: {k: v for k, v in keys.items() if k != "retrofit"} for name, keys in listed.items()}
        return {name: baseline.replace(**changes) for name, changes in fields.items()}
    kind = check_choice(
        "ablation.variants", ablation["variants"], ("roadmap", "wd_ratios", "ra_at_equal_macs")
    )
    if kind == "wd_ratios":
        return across_wd_ratios(baseline, ablation.get("count", 24))
    return roadmap_with_equal_macs(baseline) if kind == "roadmap" else beside_ra_wrn(baseline)


def retrofits_only(ablation: Mapping[str, Any]) -> bool:
    """Whether the variants change no spec field, so that any model can take them."""
    listed = listed_variants(ablation) or {}
    changed = {key for keys in listed.values() for key in keys}
    return changed == {"retrofit"}
