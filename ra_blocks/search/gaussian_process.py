"""Bayesian optimisation that knows that depths and widths are ordered."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from ra_blocks.arguments import check_int
from ra_blocks.search.algorithm import Algorithm
from ra_blocks.search.space import Space, Vector

_SHORTLIST = 2000


class GaussianProcess(Algorithm):
    """Query the networks with the highest expected improvement under a Gaussian process.

    Numbers enter by their rank, so what is learned at depths 4 and 7 also tells of 5. The kernel is a
    Matérn with a length for each entry, plus noise. The improvement counts that noise, since a search
    keeps the best value that it saw.

    Args:
        initial: Random networks to start from: a third of the queries, and at most 20, unless given.
    """

    def __init__(self, space: Space, *, initial: int | None = None, **options: Any) -> None:
        super().__init__(space, **options)
        self.initial = (
            min(max(self.queries // 3, 2), 20) if initial is None else check_int("initial", initial)
        )

    def _pool(self) -> list[Vector]:
        near = [other for vector in self.ranked()[:10] for other in self.space.neighbours(vector)]
        return list(dict.fromkeys(near + [self.space.sample(self.rng) for _ in range(500)]))

    def propose(self) -> Iterator[Vector]:
        from scipy.stats import norm
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.gaussian_process import GaussianProcessRegressor
        from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel

        yield from self.random_networks(self.initial)
        lengths = np.ones(self.space.encode([], ordered=True).shape[1])
        prior = ConstantKernel(1, (0.05, 50)) * Matern(lengths, (0.25, 10), nu=2.5) + WhiteKernel(
            0.1, (1e-3, 2)
        )
        kernel, tuned_at, pool = prior, 0, list[Vector]()
        while True:
            known, targets = self.space.encode(list(self.values), ordered=True), np.array(self.targets())
            # Tuning the kernel and judging the whole space are dear, so they wait for a fifth more data.
            retune = len(targets) >= 1.2 * tuned_at
            if retune or not self.space.listed or not pool:
                pool = self.space.listed or self._pool()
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
            order = np.argsort(-spread * (z * norm.cdf(z) + norm.pdf(z)), kind="stable")
            pool = [pool[index] for index in order[:_SHORTLIST]]
            yield from pool[: 1 + len(targets) // 50]
