"""What `help()` shows of every public object."""

import doctest
import inspect
import re
import runpy

import pytest
import torch
from support import ROOT

API = runpy.run_path(str(ROOT / "docs/hooks.py"))
OBJECTS = {value: name for name, value in reversed(API["public_objects"]().items())}
METHODS = {
    f"{name}.{member}": getattr(value, member)
    for value, name in OBJECTS.items()
    for member in API["public_members"](value)
    if inspect.isroutine(getattr(value, member, None)) and callable(getattr(value, member))
}


def _unnamed(value, text):
    if inspect.isclass(value) and issubclass(value, Exception):
        return []
    names = [name for name in inspect.signature(value).parameters if name != "self"]
    return [name for name in names if not re.search(rf"\b{name}\b", text)]


@pytest.mark.parametrize(("value", "name"), OBJECTS.items(), ids=OBJECTS.values())
def test_a_public_object_names_its_arguments_and_its_example_runs(value, name):
    text = inspect.cleandoc(value.__doc__)
    assert _unnamed(value, text.partition(">>>")[0]) == []
    torch.manual_seed(0)
    example = doctest.DocTestParser().get_doctest(text, {}, name, None, 0)  # It must import what it uses.
    report = []
    outcome = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example, out=report.append)
    assert outcome.attempted and not outcome.failed, "".join(report)


@pytest.mark.parametrize("name", METHODS)
def test_a_public_method_names_its_arguments(name):
    method = METHODS[name]
    assert inspect.getdoc(method) and _unnamed(method, inspect.getdoc(method)) == []
