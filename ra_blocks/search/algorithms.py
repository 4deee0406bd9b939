"""Search algorithms. Each is a generator of networks behind one ask-and-tell interface."""

import itertools
import math
import operator
import random
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ra_blocks.core.arguments import check_choice, check_int, check_options
from ra_blocks.core.errors import InputError
from ra_blocks.search.spaces import Space, Vector, as_vector

_MAX_REPEATS = 2000
"""After this many proposals in a row that were all seen before, a random unseen network is asked for."""

_KERNELS = ((1 / 3, 0.1), (1, 0.01), (1, 0.4))
"""A Gaussian process's choices: how far a value tells of others, in shares of the entries, and its noise."""

_PARENTS = 10
"""The best networks, whose mutants BANANAS predicts."""


class Algorithm(ABC):
    """The base class of search algorithms. Call `ask` for a network, measure it, and `tell` its value.

    Higher values are better. A network is a vector: a tuple with one value for each entry of the space. No
    network is asked for twice, and the same seed and values give the same sequence of networks.

    To write your own, subclass this and write `propose`. It can use `self.space`, `self.values`, which maps
    each network told so far to its value, and `self.rng`, a `random.Random`.

    Args:
        space: The networks to choose from.
        queries: How many different networks may be asked for.
        seed: Decides every random choice.

    Examples:
        >>> from ra_blocks.search import Algorithm, nares_space
        >>> class MutateTheBest(Algorithm):
        ...     def propose(self):
        ...         yield from self.random_networks(5)
        ...         while True:
        ...             yield self.space.mutate(self.ranked()[0], self.rng)
        >>> algorithm = MutateTheBest(nares_space(), queries=60)
        >>> while (vector := algorithm.ask()) is not None:
        ...     algorithm.tell(vector, sum(vector))  # In place of validation accuracy.
        >>> algorithm.best
        (11, 16, 11, 16, 11, 16)
    """

    def __init__(self, space: Space, *, queries: int = 500, seed: int = 0) -> None:
        if not isinstance(space, Space):
            raise InputError(
                f"space must be a Space, such as table.space or nares_space(), not {space!r:.80}."
            )
        self.space, self.queries = space, check_int("queries", queries)
        self.rng = random.Random(check_int("seed", seed, 0))
        self.values: dict[Vector, float] = {}
        """The value of each network that was told, in order. A failed network has −inf."""
        self._proposals = self.propose()
        self._pending: Vector | None = None

    @abstractmethod
    def propose(self) -> Iterator[Vector]:
        """Yield the networks to measure, without end.

        When the generator resumes, the value of the network that it yielded is in `self.values`. It may
        yield a network again, which uses no query.
        """

    def ask(self) -> Vector | None:
        """The next network to measure, or `None` once the queries or the space are used up.

        It returns the same network until `tell` is given its value.
        """
        limit = min(self.queries, len(self.space.listed)) if self.space.listed else self.queries
        if self._pending is None and len(self.values) < limit:
            for vector in map(as_vector, itertools.islice(self._proposals, _MAX_REPEATS)):
                if vector not in self.values:
                    self._pending = vector
                    break
            else:
                self._pending = self._random_unseen()
        return self._pending

    def _random_unseen(self) -> Vector | None:
        pool = self.space.listed or [self.space.sample(self.rng) for _ in range(_MAX_REPEATS)]
        unseen = [vector for vector in pool if vector not in self.values]
        return self.rng.choice(unseen) if unseen else None

    def tell(self, vector: Sequence[Any], value: float | None) -> None:
        """Record the value of the network that `ask` returned last.

        Args:
            vector: That network.
            value: Its score, where higher is better. `None` or NaN marks a network that failed.
        """
        if self._pending is None or as_vector(vector) != self._pending:
            raise InputError(f"tell() answers the last ask(), which did not give {list(vector)}.")
        self.values[self._pending] = -math.inf if value is None or not math.isfinite(value) else float(value)
        self._pending = None

    def ranked(self) -> list[Vector]:
        """The networks told so far, best first. Of two with equal values, the earlier comes first."""
        return sorted(self.values, key=self.values.__getitem__, reverse=True)

    @property
    def best(self) -> Vector | None:
        """The best network so far, or `None` until one has succeeded."""
        return next((vector for vector in self.ranked() if self.values[vector] > -math.inf), None)

    def random_networks(self, count: int) -> Iterator[Vector]:
        """Yield random networks until `count` new ones have been told. Use it in `propose`."""
        goal = len(self.values) + count
        while len(self.values) < goal:
            yield self.space.sample(self.rng)

    def targets(self) -> list[float]:
        """The values told so far, standardised to mean 0 and variance 1 for a predictor to learn.

        They are in the order of `self.values`. A failed network gets the value of the worst that succeeded.
        """
        worst = min((value for value in self.values.values() if value > -math.inf), default=0.0)
        values = [max(value, worst) for value in self.values.values()]
        mean = math.fsum(values) / len(values)
        spread = math.sqrt(math.fsum((value - mean) ** 2 for value in values) / len(values))
        return [(value - mean) / (spread or 1) for value in values]


class RandomSearch(Algorithm):
    """Draw networks at random, without repeats. It is the baseline that other algorithms must beat.

    Args:
        space: The networks to choose from.
        queries: How many different networks may be asked for.
        seed: Decides every random choice.

    Examples:
        >>> from ra_blocks.search import RandomSearch, nares_space
        >>> algorithm = RandomSearch(nares_space(), queries=100)
        >>> while (vector := algorithm.ask()) is not None:
        ...     algorithm.tell(vector, sum(vector))  # In place of validation accuracy, which peaks at 81.
        >>> len(algorithm.values), sum(algorithm.best)
        (100, 69)
    """

    def propose(self) -> Iterator[Vector]:
        """Yield random networks."""
        while True:
            yield self.space.sample(self.rng)


class LocalSearch(Algorithm):
    """Move to the first better neighbour until there is none, and then restart.

    A neighbour differs in one entry of the vector.

    Args:
        space: The networks to choose from.
        initial: How many random networks are measured at each start. The search moves on from their best.
        accept: `"better"`, or `"different"` for the search in NARes's code. That moves to the first new
            neighbour whose value differs, even if it is worse, and so is close to a random walk.
        queries: How many different networks may be asked for.
        seed: Decides every random choice.

    Examples:
        >>> from ra_blocks.search import LocalSearch, nares_space
        >>> algorithm = LocalSearch(nares_space(), queries=100)
        >>> while (vector := algorithm.ask()) is not None:
        ...     algorithm.tell(vector, sum(vector))  # In place of validation accuracy, which peaks at 81.
        >>> len(algorithm.values), sum(algorithm.best)
        (100, 81)
    """

    def __init__(
        self, space: Space, *, initial: int = 10, queries: int = 500, seed: int = 0, accept: str = "better"
    ) -> None:
        super().__init__(space, queries=queries, seed=seed)
        self.initial = check_int("initial", initial)
        self.accept = check_choice("accept", accept, ("better", "different"))

    def propose(self) -> Iterator[Vector]:
        """Yield `initial` random networks, then neighbours of the current best, and start again."""
        moves = operator.gt if self.accept == "better" else operator.ne
        while True:
            yield from self.random_networks(self.initial)
            current = max(list(self.values)[-self.initial :], key=self.values.__getitem__)
            untried = self._shuffled_neighbours(current)
            while untried:
                yield (other := untried.pop())
                if moves(self.values[other], self.values[current]):
                    current, untried = other, self._shuffled_neighbours(other)

    def _shuffled_neighbours(self, vector: Vector) -> list[Vector]:
        neighbours = self.space.neighbours(vector)
        if self.accept == "different":
            neighbours = [neighbour for neighbour in neighbours if neighbour not in self.values]
        self.rng.shuffle(neighbours)
        return neighbours


class RegularizedEvolution(Algorithm):
    """Regularized evolution (Real et al. 2019): mutate a tournament's winner, and drop the oldest network.

    The defaults are NARes's.

    Args:
        space: The networks to choose from.
        population: How many of the latest networks can become parents. The first ones are random.
        tournament: How many of those are drawn at each step, with replacement. The best of them is mutated
            in one entry.
        queries: How many different networks may be asked for.
        seed: Decides every random choice.

    Examples:
        >>> from ra_blocks.search import RegularizedEvolution, nares_space
        >>> algorithm = RegularizedEvolution(nares_space(), queries=250)
        >>> while (vector := algorithm.ask()) is not None:
        ...     algorithm.tell(vector, sum(vector))  # In place of validation accuracy, which peaks at 81.
        >>> len(algorithm.values), sum(algorithm.best)
        (250, 81)
    """

    def __init__(
        self, space: Space, *, population: int = 30, tournament: int = 10, queries: int = 500, seed: int = 0
    ) -> None:
        super().__init__(space, queries=queries, seed=seed)
        self.population = check_int("population", population)
        self.tournament = check_int("tournament", tournament, 1, population)

    def propose(self) -> Iterator[Vector]:
        """Yield a random population, and then one mutant at a time."""
        yield from self.random_networks(self.population)
        alive = deque(self.values, maxlen=self.population)
        while True:
            parent = max(self.rng.choices(alive, k=self.tournament), key=self.values.__getitem__)
            yield (child := self.space.mutate(parent, self.rng))
            alive.append(child)


class _Regression:
    """A Gaussian process with a squared exponential kernel of variance 1, fitted to `targets`."""

    def __init__(self, features: np.ndarray, targets: np.ndarray, reach: float, noise: float) -> None:
        self.features, self.reach, self.noise = features, reach, noise
        self.factor = np.linalg.cholesky(self._kernel(features) + noise * np.eye(len(targets)))
        self.weights = self._whitened(targets)
        self.log_likelihood = -self.weights @ self.weights / 2 - np.log(self.factor.diagonal()).sum()

    def _kernel(self, others: np.ndarray) -> np.ndarray:
        from scipy.spatial.distance import cdist

        return np.exp(-cdist(self.features, others, "sqeuclidean") / self.reach)

    def _whitened(self, values: np.ndarray) -> np.ndarray:
        from scipy.linalg import solve_triangular

        return solve_triangular(self.factor, values, lower=True)

    def upper_bound(self, features: np.ndarray, deviations: float) -> np.ndarray:
        shares = self._whitened(self._kernel(features))
        return self.weights @ shares + deviations * np.sqrt(1 + self.noise - (shares**2).sum(0))


class GaussianProcess(Algorithm):
    """Bayesian optimisation around the best networks of several regions of the space.

    A Gaussian process predicts the ranks of the networks' values, with most weight on the best. Its
    likelihood decides how noisy they are, and whether numbers are ordered, as depths are, or are mere labels.
    The next query is the neighbour of a good network that has the highest upper confidence bound. That bound
    is wide at first, and narrows as the queries run out.

    Args:
        space: The networks to choose from.
        initial: How many random networks are measured first. By default it is a third of `queries`, at least
            2 and at most 20.
        queries: How many different networks may be asked for.
        seed: Decides every random choice.

    Examples:
        >>> from ra_blocks.search import GaussianProcess, nares_space
        >>> algorithm = GaussianProcess(nares_space(), queries=16, initial=12)
        >>> while (vector := algorithm.ask()) is not None:
        ...     algorithm.tell(vector, sum(vector))  # In place of validation accuracy, which peaks at 81.
        >>> values = list(algorithm.values.values())
        >>> len(values), max(values[12:]) > max(values[:12])  # It improves on its random start.
        (16, True)
    """

    def __init__(
        self, space: Space, *, initial: int | None = None, queries: int = 500, seed: int = 0
    ) -> None:
        super().__init__(space, queries=queries, seed=seed)
        self.initial = (
            min(max(self.queries // 3, 2), 20) if initial is None else check_int("initial", initial)
        )
        self._horizon = self.queries  # A search that is extended later must ask the same first questions.

    def _parents(self) -> list[Vector]:
        """The two best networks, and the best of four regions. One region alone may hold a lesser peak."""
        ranked, leaders = self.ranked(), list[Vector]()
        for vector in ranked:
            if len(leaders) < 4 and all(2 * _distance(vector, other) >= len(vector) for other in leaders):
                leaders.append(vector)
        return list(dict.fromkeys([*ranked[:2], *leaders]))

    def _candidates(self) -> list[Vector]:
        near = (other for parent in self._parents() for other in self.space.neighbours(parent))
        found = [vector for vector in dict.fromkeys(near) if vector not in self.values]
        if len(found) < 20:  # As in a table that holds few networks of its space.
            drawn = (self.space.sample(self.rng) for _ in range(200))
            found += [vector for vector in dict.fromkeys(drawn) if vector not in self.values]
        return list(dict.fromkeys(found))

    def _features(self, vectors: list[Vector], ordered: bool) -> np.ndarray:
        """Either way, another value in one entry adds about 1 to the squared distance."""
        labels = self.space.encode(vectors) / math.sqrt(2)
        return np.hstack([0.5 * labels, self.space.encode(vectors, ordered=True)]) if ordered else labels

    def propose(self) -> Iterator[Vector]:
        """Yield `initial` random networks, and then the most promising ones after each fit."""
        from scipy.stats import rankdata

        yield from self.random_networks(self.initial)
        while True:
            if not (candidates := self._candidates()):
                yield from self.random_networks(1)
                continue
            known = list(self.values)
            targets = -np.log1p(-rankdata(self.targets()) / (len(known) + 1))
            targets = (targets - targets.mean()) / (targets.std() or 1)
            features = {ordered: self._features(known, ordered) for ordered in (False, True)}
            fits = (
                (_Regression(features[ordered], targets, reach * len(self.space.choices), noise), ordered)
                for ordered in features
                for reach, noise in _KERNELS
            )
            fit, ordered = max(fits, key=lambda pair: pair[0].log_likelihood)
            deviations = 1 + 8 * max(1 - len(known) / self._horizon, 0)
            bounds = fit.upper_bound(self._features(candidates, ordered), deviations)
            yield from (candidates[i] for i in np.argsort(-bounds, kind="stable")[: 1 + len(known) // 100])


def _distance(first: Vector, second: Vector) -> int:
    return sum(map(operator.ne, first, second))


MEMBERS, LAYERS, WIDTH, BATCH_SIZE = 5, 20, 32, 32
LEARNING_RATE, BETAS, PENALTY = 1e-3, (0.9, 0.99), 0.2


class Ensemble:
    """Five ReLU networks of 20 layers, under absolute error and an L1 penalty on the output weights.

    A search takes 200,000 steps on matrices so small that autograd's bookkeeping would more than double its
    time. So the gradient is written out, over one flat tensor of weights; a test holds it to autograd's.
    Training magnifies any change of rounding, and a seed then gives other queries than a stored search has.
    """

    def __init__(self, features: int, generator: torch.Generator) -> None:
        self.shapes = [
            (MEMBERS, features, WIDTH),
            (LAYERS - 1, MEMBERS, WIDTH, WIDTH),
            (MEMBERS, WIDTH, 1),
            (LAYERS, MEMBERS, 1, WIDTH),
            (MEMBERS, 1, 1),
        ]
        self.weights = torch.zeros(sum(map(math.prod, self.shapes)))
        self.weights.grad = torch.zeros_like(self.weights)
        self._gradients = self.parts(self.weights.grad)
        self.first, hidden, self.last, biases, self.last_bias = self.parts(self.weights)
        for matrices in (self.first, hidden, self.last):
            bound = math.sqrt(6 / sum(matrices.shape[-2:]))  # Xavier's, as in the authors' code.
            matrices.uniform_(-bound, bound, generator=generator)
        self._layers = list(zip(biases, [self.first, *hidden], strict=True))
        self._transposed = hidden.mT.unbind()
        self._buffers: dict[int, tuple[Tensor, Tensor, tuple[Tensor, ...], tuple[Tensor, ...]]] = {}

    def parts(self, flat: Tensor) -> list[Tensor]:
        """The first, hidden and last weights, then the hidden and last biases."""
        pieces = flat.split([math.prod(shape) for shape in self.shapes])
        return [piece.view(shape) for piece, shape in zip(pieces, self.shapes, strict=True)]

    def _forward(self, x: Tensor) -> Tensor:
        if (count := x.shape[1]) not in self._buffers:
            outputs, errors = torch.empty(2, LAYERS, MEMBERS, count, WIDTH)
            self._buffers[count] = outputs, errors, outputs.unbind(), errors.unbind()
        for (bias, matrix), output in zip(self._layers, self._buffers[count][2], strict=True):
            x = torch.baddbmm(bias, x, matrix, out=output).relu_()
        return torch.baddbmm(self.last_bias, x, self.last)[..., 0]

    def predict(self, features: Tensor) -> Tensor:
        """Each member's predictions, of shape (members, networks), for `features` of (networks, features)."""
        return self._forward(features.expand(MEMBERS, -1, -1))

    def backward(self, x: Tensor, targets: Tensor) -> None:
        """Fill `weights.grad`. Each member has its own batch, so `x` is (members, batch, features)."""
        loss_gradient = (self._forward(x) - targets).sign_().div_(x.shape[1])[..., None]
        outputs, errors, each_output, each_error = self._buffers[x.shape[1]]
        error, through_relu = loss_gradient * self.last.mT, torch.ops.aten.threshold_backward.grad_input
        for layer in reversed(range(LAYERS)):
            through_relu(error, each_output[layer], 0, grad_input=each_error[layer])
            if layer:
                torch.bmm(each_error[layer], self._transposed[layer - 1], out=error)
        first, hidden, last, biases, last_bias = self._gradients
        torch.bmm(x.mT, each_error[0], out=first)
        torch.bmm(outputs[:-1].flatten(0, 1).mT, errors[1:].flatten(0, 1), out=hidden.flatten(0, 1))
        torch.baddbmm(self.last.sign(), each_output[-1].mT, loss_gradient, beta=PENALTY, out=last)
        torch.sum(errors, 2, keepdim=True, out=biases)
        torch.sum(loss_gradient, 1, keepdim=True, out=last_bias)

    def fit(self, features: Tensor, targets: Tensor, epochs: int, generator: torch.Generator) -> None:
        optimizer = torch.optim.Adam([self.weights], LEARNING_RATE, BETAS, fused=True)
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # More threads are no faster here, and would change the rounding.
        try:
            for _ in range(epochs):
                order = torch.rand(MEMBERS, len(features), generator=generator).argsort(1)
                batches = (values[order].split(BATCH_SIZE, 1) for values in (features, targets))
                for x, y in zip(*batches, strict=True):
                    self.backward(x, y)
                    optimizer.step()
        finally:
            torch.set_num_threads(threads)


class Bananas(Algorithm):
    """BANANAS (White et al. 2021): Bayesian optimisation with an ensemble of five neural predictors.

    Each round trains the predictors on all networks measured so far, and predicts the value of mutants of the
    best ones. It samples a value for each mutant from the predictions' mean and spread (Thompson sampling),
    and asks for those with the highest samples. The defaults are NARes's.

    Args:
        space: The networks to choose from.
        initial: How many random networks are measured first.
        candidates: How many new mutants of the ten best networks are predicted in each round.
        per_round: How many of those are asked for.
        epochs: How long the predictors train. They start from scratch in every round.
        queries: How many different networks may be asked for.
        seed: Decides every random choice.

    Examples:
        >>> from ra_blocks.search import Bananas, nares_space
        >>> algorithm = Bananas(nares_space(), epochs=20, queries=40)
        >>> while (vector := algorithm.ask()) is not None:
        ...     algorithm.tell(vector, sum(vector))  # In place of validation accuracy, which peaks at 81.
        >>> values = list(algorithm.values.values())
        >>> len(values), max(values[10:]) > max(values[:10])  # It improves on its random start.
        (40, True)
    """

    def __init__(
        self,
        space: Space,
        *,
        initial: int = 10,
        candidates: int = 100,
        per_round: int = 10,
        epochs: int = 500,
        queries: int = 500,
        seed: int = 0,
    ) -> None:
        super().__init__(space, queries=queries, seed=seed)
        self.initial, self.epochs = check_int("initial", initial), check_int("epochs", epochs)
        self.candidates = check_int("candidates", candidates)
        self.per_round = check_int("per_round", per_round, 1, candidates)

    def _mutants(self) -> list[Vector]:
        ranked, found = self.ranked(), dict[Vector, None]()
        for attempt in range(50 * self.candidates):
            # Once the best have few new neighbours left, reach further down the ranking.
            parent = self.rng.choice(ranked[: _PARENTS * (1 + attempt // (5 * self.candidates))])
            if (child := self.space.mutate(parent, self.rng)) not in self.values:
                found[child] = None
            if len(found) == self.candidates:
                break
        return list(found)

    def _encoded(self, vectors: list[Vector]) -> Tensor:
        return torch.from_numpy(self.space.encode(vectors)).float()

    def propose(self) -> Iterator[Vector]:
        """Yield `initial` random networks, and then `per_round` mutants after each training."""
        yield from self.random_networks(self.initial)
        while True:
            if not (mutants := self._mutants()):
                yield from self.random_networks(1)
                continue
            generator = torch.Generator().manual_seed(self.rng.getrandbits(63))
            known = self._encoded(list(self.values))
            ensemble = Ensemble(known.shape[1], generator)
            ensemble.fit(known, torch.tensor(self.targets()), self.epochs, generator)
            predictions = ensemble.predict(self._encoded(mutants))
            samples = torch.normal(predictions.mean(0), predictions.std(0), generator=generator)
            yield from (mutants[i] for i in samples.argsort(descending=True, stable=True)[: self.per_round])


ALGORITHMS: dict[str, type[Algorithm]] = {
    "random": RandomSearch,
    "local": LocalSearch,
    "evolution": RegularizedEvolution,
    "bananas": Bananas,
    "gp": GaussianProcess,
}


def create_algorithm(name: str, space: Space, *, queries: int, seed: int, **options: Any) -> Algorithm:
    kind = ALGORITHMS[check_choice("algorithm", name, ALGORITHMS)]
    check_options(name, kind, options, supplied=("space", "queries", "seed"))
    return kind(space, queries=queries, seed=seed, **options)
