"""Bayesian optimisation that knows that depths and widths are ordered."""

import warnings
from collections.abc import Iterator

import numpy as np

from ra_blocks.core.arguments import check_int
from ra_blocks.search.algorithm import Algorithm
from ra_blocks.search.space import Space, Vector

_SHORTLIST = 2000


class GaussianProcess(Algorithm):
    """Bayesian optimisation: ask for the networks with the highest expected improvement.

    A Gaussian process predicts each network's value. Numeric entries are encoded by their rank, so results at
    depths 4 and 7 also inform the prediction at depth 5. The kernel is a Matérn with a length scale for each
    entry, plus noise. The expected improvement includes that noise, since a search keeps the best value that
    it observed.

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
        ...     algorithm.tell(vector, sum(vector))  # A stand-in for validation accuracy, which peaks at 81.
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

    def _candidates(self) -> list[Vector]:
        """For a space too large to list: the neighbours of the ten best networks, and 500 random ones."""
        near = [other for vector in self.ranked()[:10] for other in self.space.neighbours(vector)]
        return list(dict.fromkeys(near + [self.space.sample(self.rng) for _ in range(500)]))

    def propose(self) -> Iterator[Vector]:
        """Yield `initial` random networks, and then the most promising ones after each fit."""
        from scipy.stats import norm
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.gaussian_process import GaussianProcessRegressor
        from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel

        yield from self.random_networks(self.initial)
        lengths = np.ones(self.space.encode([], ordered=True).shape[1])
        signal = ConstantKernel(1, (0.05, 50)) * Matern(lengths, (0.25, 10), nu=2.5)
        prior = signal + WhiteKernel(0.1, (1e-3, 2))
        kernel, tuned_at, pool = prior, 0, list[Vector]()
        while True:
            known, targets = self.space.encode(list(self.values), ordered=True), np.array(self.targets())
            # Tuning the kernel and scoring the whole space are slow, so they wait for 20% more data.
            retune = len(targets) >= 1.2 * tuned_at
            if retune or not self.space.listed or not pool:
                pool = self.space.listed or self._candidates()
            if not (pool := [vector for vector in pool if vector not in self.values]):
                yield from self.random_networks(1)
                continue
            model = GaussianProcessRegressor(
                prior if retune else kernel, optimizer="fmin_l_bfgs_b" if retune else None
            )
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                kernel = model.fit(known, targets).kernel_
            tuned_at = len(targets) if retune else tuned_at
            mean, spread = model.predict(self.space.encode(pool, ordered=True), return_std=True)
            z = (mean - targets.max()) / spread
            expected_improvement = spread * (z * norm.cdf(z) + norm.pdf(z))
            order = np.argsort(-expected_improvement, kind="stable")
            pool = [pool[index] for index in order[:_SHORTLIST]]
            yield from pool[: 1 + len(targets) // 50]
