"""The built-in suites of attacks, and all suites by name."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ra_blocks.attacks import APGD, FGSM, PGD, Attack, TorchAttack
from ra_blocks.attacks.adapters import AUTOATTACK_STAGES, RAND_STAGES, AutoAttackStage, Square
from ra_blocks.attacks.attack import changed
from ra_blocks.attacks.classifier import Statistics
from ra_blocks.attacks.eot import ExpectedMargin
from ra_blocks.attacks.fast import PROTOCOL, STAGES, Fast, LoggedFast, StageLog
from ra_blocks.attacks.noise import Generators
from ra_blocks.attacks.norms import DEFAULT_NORM, Threat, parse_eps
from ra_blocks.attacks.objectives import is_correct, logits_of, margin
from ra_blocks.core.arguments import check_choice, check_int, check_options
from ra_blocks.core.errors import InputError
from ra_blocks.core.guard import device_of, differ, untouched
from ra_blocks.core.registry import Registry
from ra_blocks.core.seeds import seeded_generator
from ra_blocks.evaluation.corruptions import CorruptionsSuite
from ra_blocks.evaluation.distances import find_distances, smallest_attack
from ra_blocks.evaluation.evaluator import Evaluator
from ra_blocks.evaluation.provenance import weights_hash
from ra_blocks.evaluation.schema import CodedWarning
from ra_blocks.evaluation.suite import AFTER, Columns, Conditions, Suite
from ra_blocks.evaluation.wrappers import Counted, count_classes, pixel_module

_LOGGED_STAGES = (*STAGES, "square")
FULL_CHECK_IMAGES, FULL_CHECK_QUERIES = 128, 1000
TELLING_SHARE = 0.1
"""Gradients have failed where queries break more than this share of the images that they did not break."""


def progress_suffix(suite: str) -> str:
    """Ends the name of a progress folder, so that `fast` never meets the chunks of an earlier protocol."""
    return f"-v{PROTOCOL}" if suite == "fast" else ""


@dataclass(frozen=True)
class FastSuite(Suite):
    """Our own `Fast` attack, or ascents on the expected margin for a random model."""

    follows_cross_entropy = False
    allows_stand_in = pools_images = looks_past_masking = True
    passes_per_image = 80

    def attacks(self, conditions: Conditions) -> dict[str, Attack]:
        if not conditions.draws:
            return {"fast": Fast(**vars(conditions.threat), batch_size=conditions.batch_size)}
        # Momentum makes up for the smaller number of draws in each step.
        shared = {**vars(conditions.threat), "draws": max(conditions.draws // 4, 1)}
        ranks = range(min(conditions.classes - 1, 3))
        return {
            "eot": ExpectedMargin(**shared),
            "eot-bpda": ExpectedMargin(**shared, steps=40, bpda=True),
            **{f"eot-target-{rank + 1}": ExpectedMargin(**shared, target=rank) for rank in ranks},
        }

    def run(self, evaluator: Evaluator, conditions: Conditions, indices: Tensor) -> Columns:
        if conditions.draws:
            return super().run(evaluator, conditions, indices)
        attacked, log = evaluator.robust.clone(), StageLog()
        attack = LoggedFast(
            **vars(conditions.threat),
            batch_size=conditions.batch_size,
            clean_outputs=evaluator.logits[attacked],
            log=log,
        )
        evaluator.run("fast", attack)
        evaluator.left_out |= log.failed
        return self._finish(evaluator, conditions, attacked, log) | {
            AFTER + "fast": evaluator.robust_scores()
        }

    def _finish(
        self, evaluator: Evaluator, conditions: Conditions, attacked: Tensor, log: StageLog
    ) -> Columns:
        """What each stage did to the `attacked` images, after the further check if that was asked for."""
        passes = {stage: torch.zeros_like(evaluator.labels) for stage in _LOGGED_STAGES}
        broken = {stage: torch.zeros_like(attacked) for stage in _LOGGED_STAGES}
        for stage in log.passes:
            passes[stage][attacked], broken[stage][attacked] = log.passes[stage].long(), log.broken[stage]
        if conditions.checks == "full" and evaluator.mask is None:
            passes["square"], broken["square"] = self._full_check(evaluator, conditions)
        columns: Columns = {}
        for stage in _LOGGED_STAGES:  # The evaluator has the last word on what was broken.
            columns |= {
                f"passes/{stage}": passes[stage],
                f"broken/{stage}": broken[stage] & ~evaluator.robust,
            }
        return columns

    @staticmethod
    def _full_check(evaluator: Evaluator, conditions: Conditions) -> tuple[Tensor, Tensor]:
        """Run the reference's Square attack on the images that are closest to being misclassified.

        Returns the passes spent on each image, and whether this broke it.
        """
        was_robust, passes = evaluator.robust.clone(), torch.zeros_like(evaluator.labels)
        rows = was_robust.nonzero()[:, 0]
        closest = margin(evaluator.logits, evaluator.labels)[rows].argsort(descending=True)
        if len(rows) and conditions.threat.eps and Square.suits(evaluator.images, conditions.threat.norm):
            attack = Square(**vars(conditions.threat), queries=FULL_CHECK_QUERIES)
            counter = next(each for each in evaluator.model.modules() if isinstance(each, Counted)).counter
            for batch in rows[closest[:FULL_CHECK_IMAGES]].split(conditions.batch_size):
                before = counter.passes
                evaluator.run("square", attack, batch)
                if "square" in evaluator.left_out:
                    break
                passes[batch] = max((counter.passes - before) // len(batch), 1)
        return passes, was_robust & ~evaluator.robust

    def metrics(self, columns: Columns) -> dict[str, Any]:
        stages = {}
        for stage in _LOGGED_STAGES:
            if (passes := columns.get(f"passes/{stage}")) is not None and passes.any():
                tried, broken = int((passes > 0).sum()), int(columns[f"broken/{stage}"].sum())
                stages[stage] = {"tried": tried, "broken": broken, "passes": int(passes.sum())}
        return {"stages": stages} if stages else {}

    def _warnings(self, conditions: Conditions, metrics: dict[str, Any]) -> list[CodedWarning]:
        stages, found = metrics.get("stages", {}), []
        if broken := stages.get("bpda", {}).get("broken"):
            text = (
                f"BPDA: the model hides its gradients, and {broken} image(s) fell only to an approximate "
                "backward pass. They count as broken here, and other attacks will overstate this model."
            )
            found.append(CodedWarning("bpda", text))
        broken = sum(stages.get(name, {}).get("broken", 0) for name in ("black-box", "square"))
        tried = stages.get("black-box", {}).get("tried", 0)
        if max(TELLING_SHARE * tried, 1) < broken < tried:
            text = (
                f"Black box: queries without gradients broke {broken} of the {tried} images that gradients "
                "did not break. They count as broken, but an attack made for this model may break more."
            )
            found.append(CodedWarning("black_box", text))
        return found


@dataclass(frozen=True)
class CurveSuite(FastSuite):
    """Each image's smallest misclassified change, up to `limit`. That is four times `eps` by default."""

    passes_per_image = 100

    limit: float | str | None = None

    def attacks(self, conditions: Conditions) -> dict[str, Attack]:
        if conditions.draws:
            raise InputError(
                "A random model has no smallest change that misclassifies an image. "
                "Use suite=fast with budgets=[...]."
            )
        return {"curve": smallest_attack(conditions)}

    def run(self, evaluator: Evaluator, conditions: Conditions, indices: Tensor) -> Columns:
        distances, proofs = find_distances(evaluator, conditions, log := StageLog())
        evaluator.robust = (distances > conditions.threat.eps).to(evaluator.robust.device)
        evaluator.adversarial, evaluator.predictions = proofs.adversarial, proofs.predictions
        columns = self._finish(evaluator, conditions, evaluator.clean, log)
        distances[columns["broken/square"].cpu()] = conditions.threat.eps
        return columns | {AFTER + "curve": evaluator.robust_scores(), "distance": distances}


@dataclass(frozen=True)
class PGDSuite(Suite):
    """One PGD attack. `PGD` describes the options."""

    allows_stand_in = includes_pgd = True

    steps: int = 20
    step_size: float | None = None
    restarts: int = 1
    loss: str = "ce"

    @property
    def passes_per_image(self) -> int:  # type: ignore[override]
        return self.steps * self.restarts + 5

    @property
    def name(self) -> str:
        return f"pgd-{self.steps}" if self.loss == "ce" else f"pgd-{self.loss}-{self.steps}"

    def attacks(self, conditions: Conditions) -> dict[str, Attack]:
        return {self.name: PGD(**vars(conditions.threat), **vars(self), early_stop=True)}


@dataclass(frozen=True)
class CompactSuite(Suite):
    """The two APGD attacks of AutoAttack, in our own implementation."""

    allows_stand_in = True
    passes_per_image = 1100

    def attacks(self, conditions: Conditions) -> dict[str, Attack]:
        return {
            "apgd-ce": APGD(**vars(conditions.threat)),
            "apgd-t": APGD(**vars(conditions.threat), loss="targeted", batch_size=conditions.batch_size),
        }


@dataclass(frozen=True)
class AutoAttackSuite(Suite):
    """AutoAttack, run by the reference code: its standard version, or `rand` for a random model."""

    can_aim = False
    passes_per_image = 8000

    def attacks(self, conditions: Conditions) -> dict[str, Attack]:
        options: dict[str, Any] = {
            "seed": conditions.seed,
            "batch_size": conditions.batch_size,
            "targets": min(conditions.classes - 1, 9),
            "draws": conditions.draws,
        }
        stages = RAND_STAGES if conditions.draws else AUTOATTACK_STAGES
        return {stage: AutoAttackStage(**vars(conditions.threat), stage=stage, **options) for stage in stages}


@dataclass(frozen=True)
class TorchAttacksSuite(Suite):
    """One attack of the torchattacks library. `TorchAttack` describes the options."""

    attack: str = "PGD"
    attack_args: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.attack == "AutoAttack":
            raise InputError("torchattacks' AutoAttack runs a tenth of the steps. Use suite=autoattack.")

    def attacks(self, conditions: Conditions) -> dict[str, Attack]:
        attack = TorchAttack(**vars(conditions.threat), name=self.attack, args=self.attack_args)
        return {f"torchattacks.{self.attack}": attack}


@dataclass(frozen=True)
class NaresSuite(CompactSuite):
    """NARes reports each attack alone, so each meets every image. Their worst case counts."""

    includes_pgd = True
    can_aim = False
    passes_per_image = 1250

    def attacks(self, conditions: Conditions) -> dict[str, Attack]:
        threat, step = vars(conditions.threat), conditions.threat.eps / 10
        return {
            "fgsm": FGSM(**threat),
            "pgd-20": PGD(**threat, steps=20, step_size=step),
            "pgd-cw-40": PGD(**threat, steps=40, step_size=step, loss="cw"),
            **super().attacks(conditions),
        }

    def run(self, evaluator: Evaluator, conditions: Conditions, indices: Tensor) -> Columns:
        attacks, columns = self.attacks(conditions), {}
        every_row = torch.arange(len(indices), device=evaluator.images.device)
        for name in ("fgsm", "pgd-20", "pgd-cw-40"):
            results = [
                evaluator.attack_rows(name, attacks[name], rows)
                for rows in every_row.split(conditions.batch_size)
            ]
            found, logits = (torch.cat(column) for column in zip(*results, strict=True))
            columns[AFTER + name] = evaluator.robust_scores()
            columns[f"mean/{name}/robust_accuracy"] = is_correct(logits, evaluator.labels)
            columns[f"mean/{name}/stable_accuracy"] = is_correct(logits, evaluator.logits.argmax(1))
            distance = (evaluator.images - found + 1e-6).flatten(1).abs().amax(1)
            columns[f"mean/{name}/lipschitz"] = (evaluator.logits - logits).abs().sum(1) / distance

        compact = evaluator.clean.clone()
        for name in ("apgd-ce", "apgd-t"):
            for rows in every_row[compact].split(conditions.batch_size) if compact.any() else ():
                _, logits = evaluator.attack_rows(name, attacks[name], rows)
                compact[rows] = is_correct(logits, evaluator.labels[rows])
            columns[AFTER + name] = evaluator.robust_scores()
        return columns | {"mean/aa-compact/robust_accuracy": compact}

    def metrics(self, columns: Columns) -> dict[str, Any]:
        metrics: dict[str, Any] = {}
        for key, values in columns.items():
            if key.startswith("mean/"):
                _, attack, metric = key.split("/")
                mean = values.double().mean()
                metrics.setdefault(attack, {})[metric] = float(mean) if mean.isfinite() else None
        return metrics


@dataclass(frozen=True)
class GivenAttacks(Suite):
    """What `suite=` makes of an `Attack`, or of a list of them."""

    given: Sequence[Attack]

    def __post_init__(self) -> None:
        if not self.given or not all(isinstance(attack, Attack) for attack in self.given):
            kinds = ", ".join(type(attack).__name__ for attack in self.given) or "an empty list"
            raise InputError(
                f"suite takes a name, a Suite, an Attack or a list of Attacks, not {kinds}. For an attack "
                "of your own, subclass ra_blocks.attacks.Attack. For normalised images, pass mean= and std=."
            )
        if any(part is not None for attack in self.given for part in attack._aim):
            raise InputError("Pass target= and mask= to evaluate, and not to the attacks that it is given.")

    def threat(self, eps: object, norm: str) -> Threat:
        """The attacks' budget, which must be the evaluation's where that has one."""
        threats = [attack.threat for attack in self.given]
        threats += [] if eps is None else [Threat(parse_eps(eps, norm), norm)]
        if eps is None and norm != DEFAULT_NORM:
            threats.append(Threat(threats[0].eps, norm))
        if len(set(threats)) > 1:
            listed = ", ".join(f"{threat.norm} {threat.eps:g}" for threat in dict.fromkeys(threats))
            raise InputError(
                f"One evaluation has one budget, and this one has {listed}. Give every attack the same, and "
                "leave eps and norm out."
            )
        return threats[0]

    @property
    def names(self) -> list[str]:
        kinds = [type(attack).__name__ for attack in self.given]
        return [
            f"{kind}-{kinds[: index + 1].count(kind)}" if kinds.count(kind) > 1 else kind
            for index, kind in enumerate(kinds)
        ]

    def attacks(self, conditions: Conditions) -> dict[str, Attack]:
        attacks = [changed(attack, eps=conditions.threat.eps, batchnorm="eval") for attack in self.given]
        return dict(zip(self.names, attacks, strict=True))

    def _options(self) -> dict[str, Any]:
        return {}


@dataclass(frozen=True, kw_only=True)
class _Transferred(Attack):
    """Runs `attack` on `source`, and never calls the model under evaluation."""

    averages_draws = True

    attack: Attack
    source: nn.Module
    classes: int

    def settings(self) -> dict[str, Any]:
        return self.attack.settings() | {"source_sha256": weights_hash(self.source)}

    def perturb(self, model: nn.Module, images: Tensor, labels: Tensor, generator: Generators) -> Tensor:
        source, device = self.source, device_of(self.source, images)
        with untouched(source):
            if (classes := count_classes(source, images[:1].to(device), labels.new_zeros(1))) != self.classes:
                raise InputError(f"The source has {classes} classes, and the model {self.classes}.")
        attacked = self.attack(source, images.to(device), labels.to(device), generator=generator)
        return attacked.to(images.device)


@dataclass(frozen=True)
class TransferSuite(Suite):
    """PGD on a source model, with the cross-entropy and then the margin. It is run to its last step.

    Attributes:
        source: A module that takes the same images as the model.
    """

    is_probed = can_aim = False
    passes_per_image = 3

    source: Any = None
    steps: int = 50

    def __post_init__(self) -> None:
        check_int("steps", self.steps)
        if self.source is None:
            raise InputError("The transfer suite needs source=MODEL. In `ra eval`, set transfer.source=RUN.")
        if not isinstance(self.source, nn.Module):
            raise InputError(
                f"source must be a module, not a {type(self.source).__name__}. "
                "Open a checkpoint with ra_blocks.load_model(path)."
            )

    def attacks(self, conditions: Conditions) -> dict[str, Attack]:
        threat, source = vars(conditions.threat), pixel_module(self.source, statistics=conditions.statistics)
        attacks = {
            "transfer-ce": PGD(**threat, steps=self.steps),
            "transfer-margin": ExpectedMargin(**threat, steps=self.steps, draws=1),
        }
        return {
            name: _Transferred(**threat, attack=attack, source=source, classes=conditions.classes)
            for name, attack in attacks.items()
        }

    def _options(self) -> dict[str, Any]:
        return {"source_sha256": weights_hash(self.source), "steps": self.steps}

    def _check_model(self, model: nn.Module, image: Tensor, loader: Statistics | None) -> None:
        source = pixel_module(self.source, statistics=loader)
        # Buffers do not count, since a wrapper may add some. Two models that show no weights may differ.
        own, other = (weights_hash(m, buffers=False) for m in (model, source))
        if own != other or own == weights_hash(nn.Identity()):
            return
        # A defence in front of the same weights makes another model, and may show only on noise.
        noise = torch.rand(image.shape, generator=seeded_generator("transfer")).to(image)
        with untouched(source):
            logits = logits_of(source, noise.to(device_of(source, noise))).to(image.device)
        if not differ(logits, logits_of(model, noise)):
            raise InputError(
                "The source has the same weights as the model, so that would be no transfer. Choose a source "
                "that was trained separately, or attack the model itself with suite=fast."
            )


SUITES: Registry[type[Suite]] = Registry(
    "suite",
    {
        "fast": FastSuite,
        "curve": CurveSuite,
        "pgd": PGDSuite,
        "aa-compact": CompactSuite,
        "autoattack": AutoAttackSuite,
        "nares": NaresSuite,
        "corruptions": CorruptionsSuite,
        "transfer": TransferSuite,
        "torchattacks": TorchAttacksSuite,
    },
)


def register_suite(name: str, suite: type[Suite]) -> None:
    """Make a subclass of `Suite` available as `suite=name`, in this process.

    For `ra eval` and `ra train`, list the module that makes this call in `imports`. Under `ra eval`, the
    suite's options are then the keys below its name, as in `+mine.steps=5`.

    Args:
        name: What results call the suite: letters, digits, hyphens and underscores. Registering it again
            replaces the suite.
        suite: The class. Its fields are its options.

    Examples:
        >>> import dataclasses, torch
        >>> from ra_blocks import Suite, evaluate, register_suite
        >>> from ra_blocks.attacks import APGD
        >>> @dataclasses.dataclass(frozen=True)
        ... class ShortAPGD(Suite):
        ...     steps: int = 10
        ...
        ...     def attacks(self, conditions):
        ...         threat = conditions.threat
        ...         return {"apgd": APGD(threat.eps, norm=threat.norm, steps=self.steps)}
        >>> register_suite("short-apgd", ShortAPGD)
        >>> model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))
        >>> images, labels = torch.rand(8, 1, 8, 8), torch.randint(10, (8,))
        >>> evaluate(model, images, labels, eps=0.1, suite="short-apgd", steps=3).protocol["options"]
        {'steps': 3}
    """
    if not re.fullmatch(r"[\w-]+", name):
        raise InputError(f"A suite's name can have only letters, digits, - and _, so {name!r} is refused.")
    if not (isinstance(suite, type) and issubclass(suite, Suite)):
        raise InputError(f"register_suite needs a subclass of Suite, not {suite!r}.")
    SUITES.add(name, suite)


def create_suite(suite: str | Suite | Attack | Sequence[Attack], options: Mapping[str, Any]) -> Suite:
    if isinstance(suite, list | tuple):
        suite = GivenAttacks(tuple(suite))
    elif callable(suite) and not isinstance(suite, Suite):
        suite = GivenAttacks((suite,))
    if isinstance(suite, Suite):
        if options:
            raise InputError(f"{', '.join(options)} cannot change a suite that is passed as an object.")
        return suite
    kind = SUITES[check_choice("suite", suite, SUITES)]
    check_options(f"The suite {suite}", kind, options)
    return kind(**{name: v.item() if isinstance(v, np.generic) else v for name, v in options.items()})


def name_of(suite: Suite) -> str:
    """Its registered name, or else its class's. A subclass never passes for the suite that it changes."""
    if isinstance(suite, GivenAttacks):
        return "+".join(f"own {name}" if name in SUITES else name for name in suite.names)
    kind = type(suite)
    own = f"{kind.__module__}.{kind.__name__}" if kind.__name__ in SUITES else kind.__name__
    return next((name for name, registered in SUITES.items() if registered is kind), own)
