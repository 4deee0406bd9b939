"""What `help()` shows of every public object."""

import doctest
import importlib
import inspect
import json
import re

import pytest
import torch
from support import ROOT

INTERFACE = json.loads((ROOT / "tests/compatibility/interface.json").read_text())["python"]


def _resolve(name):
    path, _, member = name.partition(":")
    module, _, attribute = path.rpartition(".")
    value = getattr(importlib.import_module(module), attribute)
    return getattr(value, member) if member else value


OBJECTS = {_resolve(name): name for name in reversed(INTERFACE) if ":" not in name}
METHODS = [name for name, arguments in INTERFACE.items() if ":" in name and arguments is not None]


def _unnamed(value, text):
    if inspect.isclass(value) and issubclass(value, Exception):
        return []
    names = [name for name in inspect.signature(value).parameters if name != "self"]
    return [name for name in names if not re.search(rf"\b{name}\b", text)]


@pytest.mark.parametrize("name", sorted(OBJECTS.values()))
def test_a_public_object_names_its_arguments_and_its_example_runs(name):
    value = _resolve(name)
    text = inspect.cleandoc(value.__doc__)
    assert _unnamed(value, text.partition(">>>")[0]) == []
    torch.manual_seed(0)
    example = doctest.DocTestParser().get_doctest(text, {}, name, None, 0)  # It must import what it uses.
    report = []
    outcome = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example, out=report.append)
    assert outcome.attempted and not outcome.failed, "".join(report)


@pytest.mark.parametrize("name", METHODS)
def test_a_public_method_names_its_arguments(name):
    method = _resolve(name)
    assert inspect.getdoc(method) and _unnamed(method, inspect.getdoc(method)) == []
