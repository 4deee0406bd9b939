"""Networks, files and vectors that come in a less usual form."""

import json
from pathlib import Path

import pytest
import torch
from support import TINY
from torch import nn
from torch.overrides import TorchFunctionMode

from ra_blocks import InputError, RaNet, TimmClassifier, cost, load_model, relax, retrofit, roadmap
from ra_blocks.models.descriptions import describe
from ra_blocks.models.edits import relaxation
from ra_blocks.search import Algorithm, RandomSearch, load_space, nares_space


def test_measuring_or_describing_a_compiled_network_compiles_nothing():
    graphs = []
    model = torch.compile(RaNet(TINY), backend=lambda graph, _: graphs.append(graph) or graph)
    partly = RaNet(TINY)
    partly.stages = torch.compile(partly.stages, backend=lambda graph, _: graphs.append(graph) or graph)
    assert cost(model) == cost(TINY) and describe(model) == describe(partly) == describe(RaNet(TINY))
    assert graphs == []


def test_a_redesign_keeps_the_normalisation_inside_a_module():
    spec = TINY.replace(depths=[2, 2], widths=[32, 64], mean=[0.3], std=[0.4])
    for model, mean, std in (
        (RaNet(spec), (0.3,), (0.4,)),
        (TimmClassifier("resnet10t", input_size=(64, 64), mean=[0.5], std=[0.2]), (0.5,) * 3, (0.2,) * 3),
    ):
        assert {(step.mean, step.std) for step in roadmap(model).values()} == {(mean, std)}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"block": "robust_res", "block_args": {"scales": 1}}, "scales must be a whole number of at least 2"),
        ({"stem": "patchify", "stem_args": {"padded": "no"}}, "padded must be true or false"),
    ],
)
def test_a_network_that_cannot_be_built_has_no_cost(fields, message):
    for function in (cost, RaNet):
        with pytest.raises(InputError, match=message):
            function(TINY.replace(**fields))


def test_a_resnet_for_signals_is_refused_by_name():
    shapes = {"conv1": (4, 3, 7), "bn1": (4,), "layer1.0.conv2": (4, 4, 3), "fc": (2, 4)}
    torch.save({f"{name}.weight": torch.zeros(shape) for name, shape in shapes.items()}, "audio.pt")
    with pytest.raises(InputError, match=r"audio\.pt.*\[4, 3, 7\].*into=model"):
        load_model("audio.pt")


def test_relaxing_never_reads_a_tensor_back():
    model = retrofit(RaNet(TINY.replace(activation="relu")), stem=False, se_ratio=None, verbose=False)
    called = set()

    class Recording(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            called.add(func.__name__)
            return func(*args, **(kwargs or {}))

    for fraction in (0.5, 1, 2, 0.25, 1):
        with Recording():
            relax(model, fraction)
        assert relaxation(model) == min(fraction, 1)
        assert isinstance(model.stages[0][0].act1, nn.SiLU) == (fraction >= 1)
    assert "fill_" in called and not called & {"__bool__", "__float__", "item"}


def space_with(choices):
    Path("space.yaml").write_text(json.dumps({"choices": choices}))
    return load_space("space.yaml", base=TINY)


def test_a_vector_can_come_back_from_json():
    space = space_with({"depths": [[1, 1], [2, 1]]})
    algorithm = RandomSearch(space)
    while (vector := algorithm.ask()) is not None:
        algorithm.tell(json.loads(json.dumps(vector)), vector[0][0])
    assert algorithm.best == ((2, 1),) == space.mutate([[1, 1]], algorithm.rng)


def test_an_algorithm_can_propose_lists():
    class Listing(Algorithm):
        def propose(self):
            while True:
                yield [4, 8, 4, 8, 4, 8]

    assert Listing(nares_space()).ask() == (4, 8, 4, 8, 4, 8)


def test_a_space_refuses_widths_that_no_network_uses():
    space_with({"depths": [[1, 1], [1, 1, 1]], "widths": [[8, 16, 32]]})
    with pytest.raises(InputError, match="a choice for 3 stages"):
        space_with({"widths": [[8, 16, 32], [8, 16, 64]]})
