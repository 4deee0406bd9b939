import random
from pathlib import Path

import pytest
import timm
import torch

from ra_blocks import InputError, RaNet, cost, get_spec
from ra_blocks.models.cost import measure
from ra_blocks.models.spec import STEMS
from ra_blocks.search import Space, load_space, nares_space, ra_space

PUBLISHED = {
    (4, 8, 4, 8, 4, 8): (23_354_842, 3_360_084_992),
    (5, 8, 4, 16, 9, 10): (84_504_282, 9_996_523_776),
    (4, 8, 5, 16, 5, 12): (74_685_402, 9_991_282_176),
    (4, 12, 9, 10, 4, 14): (72_117_722, 9_998_623_488),
    (4, 14, 5, 14, 5, 10): (56_534_490, 9_999_669_504),
}


def test_the_nares_space_has_15625_networks_with_24_neighbours_each():
    space = nares_space()
    assert len({space.spec(vector) for vector in space}) == 15_625
    assert {len(set(space.neighbours(vector))) for vector in space} == {24}


@pytest.mark.parametrize("vector", PUBLISHED)
def test_published_sizes_by_formula_and_through_timm(vector):
    size = cost(nares_space().spec(vector))
    with torch.device("meta"):
        built = measure(timm.create_model("nares_wrn", vector=list(vector)), torch.empty(1, 3, 32, 32))
    assert (size.params, size.macs) == built[:2] == PUBLISHED[vector]


def test_mutation_reaches_each_neighbour_and_nothing_else():
    space, rng, start = nares_space(), random.Random(0), (5, 10, 5, 10, 5, 10)
    mutants = {space.mutate(start, rng) for _ in range(500)}
    assert mutants == set(space.neighbours(start))
    assert {sum(a != b for a, b in zip(start, other, strict=True)) for other in mutants} == {1}


def test_encodings():
    space, vector = nares_space(), (4, 16, 7, 10, 11, 8)
    assert space.encode([vector])[0].nonzero()[0].tolist() == [0, 9, 12, 16, 24, 25]
    assert space.encode([vector], ordered=True).tolist() == [[0, 1, 0.5, 0.25, 1, 0]]
    with pytest.raises(InputError, match="not in this space"):
        space.spec([6, 10, 5, 10, 5, 10])


@pytest.mark.parametrize(
    ("base", "budget"),
    [
        ("ra_wrn_tiny", {"params": 3e4}),
        ("ra_wrn28_10", {"macs": 2e9}),
        ("ra_resnet50", {"params": 26e6, "macs": 5e9}),
    ],
)
def test_the_ra_space_keeps_to_its_budget_and_covers_the_principles(base, budget):
    space, rng = ra_space(base, **budget), random.Random(0)
    vectors = {space.sample(rng) for _ in range(60)}
    vectors |= set(space.neighbours(min(vectors, key=str)))
    specs = {space.spec(vector) for vector in vectors}
    assert len(specs) == len(vectors)
    for kind, limit in budget.items():
        assert limit / 2 < max(getattr(cost(spec), kind) for spec in specs) <= limit
    assert len({len(spec.depths) for spec in specs}) == 3
    for field in ("depths", "widths", "stem", "stem_width", "se_ratio", "activation"):
        assert len({getattr(spec, field) for spec in specs}) > 1


SPACE = """base: wrn10_1
params: 60K
choices:
  stages: [2, 3]
  width3: [32, 48, 640]
  activation: [relu, silu]
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "windows-1252"])
def test_a_declared_space(encoding):
    Path("mine.yaml").write_text(f"# Größe in €\n{SPACE}", encoding, newline="\r\n")
    space = load_space("mine.yaml", num_classes=3)
    networks = {(spec.widths, spec.activation) for spec in map(space.spec, space)}
    assert len(list(space)) == 6
    assert networks == {(w, a) for w in [(16, 32), (16, 32, 32), (16, 32, 48)] for a in ("relu", "silu")}
    assert RaNet(space.spec([2, 32, "relu"]))(torch.rand(2, 3, 8, 8)).shape == (2, 3)
    assert space.spec([3, 48, "silu"]).stem_width == get_spec("wrn10_1").stem_width


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("activation:", "activaton:", "Did you mean 'activation'"),
        ("silu]", "swish]", "Unknown activation 'swish'"),
        ("[2, 3]", "[2, 4]", "add choices for depth4"),
        ("[2, 3]", "[2]", "never reaches"),
        ("[32, 48, 640]", "32", "needs a list"),
        ("[32, 48, 640]", "[[{a: 1}]]", "needs a list of numbers"),
        ("width3", "widths", "Each choice of widths must be a list"),
        ("width3: [32, 48, 640]", "widths: [[8, 8, 8, 8]]", "a choice for 4 stages"),
        ("48", "32", "different values"),
        ("60K", "lots", "params must be a number"),
        ("  stages", "\tstages", "not tabs"),
        ("base", "format_version: 2\nbase", "Upgrade ra-blocks"),
    ],
)
def test_a_bad_space_is_refused_by_name(old, new, message):
    Path("mine.yaml").write_text(SPACE.replace(old, new))
    with pytest.raises(InputError, match=f"mine.yaml.*{message}"):
        load_space("mine.yaml")


def test_a_budget_that_nothing_meets():
    Path("mine.yaml").write_text(SPACE)
    with pytest.raises(InputError, match="no network of this space within its budget"):
        load_space("mine.yaml", params=100).sample(random.Random(0))


@pytest.mark.parametrize("kind", [ValueError, TypeError])
def test_an_error_in_a_registered_part_is_not_blamed_on_the_file(kind, monkeypatch):
    def broken(spec):
        raise kind("the user's own")

    monkeypatch.setitem(STEMS, "broken", broken)
    Path("mine.yaml").write_text("choices: {stem: [cifar, broken]}")
    with pytest.raises(kind, match=r"^the user's own$") as caught:
        load_space("mine.yaml")
    assert caught.traceback[-1].name == "broken"


def test_bad_vectors_and_choices():
    space = Space({"depth": [1, 2]}, None)
    with pytest.raises(InputError, match="A vector is a list"):
        space.spec(1)
    with pytest.raises(InputError, match=r"\[3\] is not in this space, whose depth is one of \[1, 2\]"):
        space.encode([(1,), (3,)])
    with pytest.raises(InputError, match="depth needs a list of numbers"):
        Space({"depth": [{1}, {2}]}, None)
