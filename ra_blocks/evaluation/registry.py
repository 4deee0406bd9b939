"""Suites by name."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ra_blocks.attacks import Attack
from ra_blocks.core.arguments import check_choice, check_options
from ra_blocks.core.errors import InputError
from ra_blocks.core.registry import Registry
from ra_blocks.evaluation import suites
from ra_blocks.evaluation.corruptions import CorruptionsSuite
from ra_blocks.evaluation.fast_suite import FastSuite
from ra_blocks.evaluation.given_attacks import GivenAttacks, TransferSuite
from ra_blocks.evaluation.result import Result
from ra_blocks.evaluation.suite import Suite

SUITES: Registry[type[Suite]] = Registry(
    "suite",
    {
        "fast": FastSuite,
        "pgd": suites.PGDSuite,
        "aa-compact": suites.CompactSuite,
        "autoattack": suites.AutoAttackSuite,
        "nares": suites.NaresSuite,
        "corruptions": CorruptionsSuite,
        "transfer": TransferSuite,
        "torchattacks": suites.TorchAttacksSuite,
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


def suite_of(result: Result) -> type[Suite]:
    """The class that reads `result`. One that is not registered in this process is read as a plain suite."""
    return SUITES.get(result.suite, Suite)
