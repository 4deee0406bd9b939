import math
import random

import numpy as np
import pytest
import torch

from ra_blocks import InputError
from ra_blocks.search import (
    GaussianProcess,
    LocalSearch,
    RandomSearch,
    RegularizedEvolution,
    Space,
    nares_space,
    ra_space,
)
from ra_blocks.search.algorithms import ALGORITHMS, MEMBERS, Ensemble, create_algorithm
from ra_blocks.search.benchmark import drive

SPACE = nares_space()
PEAK = (7, 14, 5, 10, 9, 12)
BOWL = {v: -sum((a - b) ** 2 for a, b in zip(v, PEAK, strict=True)) for v in SPACE}


def create(name, space=SPACE, queries=35, seed=0):
    return create_algorithm(
        name, space, queries=queries, seed=seed, **({"epochs": 3} if name == "bananas" else {})
    )


def questions(algorithm, answer):
    asked = []
    while (vector := algorithm.ask()) is not None:
        assert algorithm.ask() == vector and vector in algorithm.space
        asked.append(vector)
        algorithm.tell(vector, answer(vector))
    return asked


@pytest.mark.parametrize("name", ALGORITHMS)
def test_the_budget_holds_and_a_seed_repeats(name):
    space = SPACE.only(SPACE.listed[:3125])
    states = random.getstate(), torch.get_rng_state()
    first, again, other = (questions(create(name, space, seed=seed), BOWL.get) for seed in (0, 0, 1))
    assert len(first) == len(set(first)) == 35 and first == again != other
    assert random.getstate() == states[0] and torch.equal(torch.get_rng_state(), states[1])


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_small_space_runs_out_though_most_networks_fail(name):
    space = Space({"a": [1, 2, 3, 4, 5], "b": ["x", None, "z"]}, None)
    algorithm = create(name, space)
    assert (
        len(questions(algorithm, lambda v: {3: 0.1, 4: 0.2}.get(v[0], math.nan) if v[1] == "z" else None))
        == 15
    )
    assert algorithm.best == (4, "z")
    with pytest.raises(InputError, match="answers the last ask"):
        algorithm.tell((1, "x"), 1.0)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_space_too_large_to_list(name):
    algorithm = create(name, ra_space("ra_wrn_tiny"), queries=12 if name != "gp" else 4)
    assert len(set(questions(algorithm, lambda vector: vector[2]))) == algorithm.queries


def test_random_search_has_the_expected_best_rank():
    """The least of n ranks drawn from N without repeats has the mean (N + 1) / (n + 1)."""
    total, n, seeds = 15_625, 100, 1000
    order = random.Random(0).sample(SPACE.listed, total)
    scores = {vector: -rank for rank, vector in enumerate(order, 1)}
    ranks = [
        -max(drive(RandomSearch(SPACE, queries=n, seed=s), scores).values.values()) for s in range(seeds)
    ]
    variance = n * (total + 1) * (total - n) / ((n + 1) ** 2 * (n + 2))
    assert abs(np.mean(ranks) - (total + 1) / (n + 1)) < 3 * math.sqrt(variance / seeds)


def test_local_search_moves_only_upwards_and_then_restarts():
    asked = questions(LocalSearch(SPACE, queries=300), BOWL.get)
    current, peak_at = max(asked[:10], key=BOWL.get), asked.index(PEAK)
    for vector in asked[10 : peak_at + 1]:
        assert vector in SPACE.neighbours(current)
        current = max(current, vector, key=BOWL.get)
    assert not set(asked[peak_at + 1 : peak_at + 26]) <= set(SPACE.neighbours(PEAK))


def test_the_authors_local_search_also_moves_downwards():
    asked = questions(LocalSearch(SPACE, queries=100, accept="different"), BOWL.get)
    current, falls = max(asked[:10], key=BOWL.get), 0
    for vector in asked[10:]:
        assert vector in SPACE.neighbours(current)
        falls += BOWL[vector] < BOWL[current]
        current = vector if BOWL[vector] != BOWL[current] else current
    assert falls > 30


def test_evolution_drops_the_oldest_even_if_it_is_the_best():
    algorithm = RegularizedEvolution(SPACE, queries=60, population=3, tournament=3)
    asked = questions(algorithm, lambda vector: -len(algorithm.values))
    assert set(asked[3:4]) <= set(SPACE.neighbours(asked[0]))
    assert sum(vector in SPACE.neighbours(asked[0]) for vector in asked) < 10


def test_the_gaussian_process_finds_a_smooth_peak_in_few_queries():
    assert drive(GaussianProcess(SPACE, queries=60), BOWL).best == PEAK


def test_the_gaussian_process_does_not_take_labels_for_an_order():
    rng = random.Random(0)
    worth = [{value: rng.random() for value in values} for values in SPACE.choices.values()]
    scores = {vector: sum(map(dict.get, worth, vector)) for vector in SPACE}
    assert drive(GaussianProcess(SPACE, queries=80), scores).best == max(scores, key=scores.get)


def test_the_predictors_gradient_is_autograds():
    generator = torch.Generator().manual_seed(0)
    ensemble = Ensemble(30, generator)
    ensemble.weights += 0.01 * torch.randn(ensemble.weights.shape, generator=generator)
    x, y = torch.rand(MEMBERS, 7, 30, generator=generator), torch.randn(MEMBERS, 7, generator=generator)
    ensemble.backward(x, y)

    weights = ensemble.weights.clone().requires_grad_()
    first, hidden, last, biases, last_bias = ensemble.parts(weights)
    for matrix, bias in zip([first, *hidden], biases, strict=True):
        x = (x @ matrix + bias).relu()
    loss = ((x @ last + last_bias)[..., 0] - y).abs().mean(1).sum() + 0.2 * last.abs().sum()
    torch.testing.assert_close(ensemble.weights.grad, torch.autograd.grad(loss, weights)[0])


def test_the_predictors_learn():
    vectors, generator = random.Random(0).sample(SPACE.listed, 400), torch.Generator().manual_seed(0)
    x, y = torch.tensor(SPACE.encode(vectors)).float(), torch.tensor([float(BOWL[v]) for v in vectors])
    ensemble = Ensemble(30, generator)
    ensemble.fit(x[:128], ((y - y.mean()) / y.std())[:128], 500, generator)
    assert np.corrcoef(ensemble.predict(x[128:]).mean(0), y[128:])[0, 1] > 0.8
