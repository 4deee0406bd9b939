"""Ascents on the margin of many (image, target) pairs, and their restarts, in batches that are kept full."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ra_blocks.attacks.noise import per_image
from ra_blocks.attacks.norms import Threat
from ra_blocks.attacks.objectives import input_gradient, is_correct, logits_of, pick, targeted_margin, without
from ra_blocks.core.devices import is_accelerator, sent_to
from ra_blocks.core.seeds import seeded_generator

BeforeStep = Callable[[Tensor, Tensor], None]
"""A function of the pairs that make up the next batch, and of the share of its steps that each has taken."""


class Findings(NamedTuple):
    """What some searches found, with a row for each.

    Attributes:
        broken: Whether `adversarial` is misclassified.
        progress: Of shape (rows, classes): the share of the clean margin that was closed against each class.
        point: The point of most progress.
        passes: The passes that were spent.
    """

    broken: Tensor
    adversarial: Tensor
    progress: Tensor
    point: Tensor
    passes: Tensor


@dataclass
class Pairs:
    """Rows of searches. `progress` is the most of the clean margin closed so far; 1 breaks the image.

    `first` is the progress of the first step alone, and `point` is where the next ascent starts.
    """

    image: Tensor
    target: Tensor
    first: Tensor
    progress: Tensor
    point: Tensor | None = None

    def __len__(self) -> int:
        return len(self.image)

    def __getitem__(self, rows: Tensor | slice) -> "Pairs":
        if isinstance(rows, Tensor) and rows.dtype == torch.bool:
            rows = rows.nonzero()[:, 0]  # Once, where each column would make the host wait.
        point = None if self.point is None else self.point[rows]
        return Pairs(self.image[rows], self.target[rows], self.first[rows], self.progress[rows], point)

    @staticmethod
    def join(parts: list["Pairs"]) -> "Pairs":
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return Pairs(*(None if column[0] is None else torch.cat(column) for column in columns))  # type: ignore[arg-type]


def projected_step(
    threat: Threat, clean: Tensor, point: Tensor, gradient: Tensor, size: Tensor | float
) -> Tensor:
    """`point` after a step of `size` budgets along `gradient`."""
    gradient = threat.geometry.usable_gradient(gradient, point)
    moved = threat.direction(gradient, clean).mul(size * threat.budgets(point)).add_(point)
    return threat.project(moved.clamp_(0, 1), clean)


class MarginSearch:
    """Attacks one set of images. A misclassified point, of whatever class, ends all searches of its image.

    Attributes:
        robust: Whether each image is still classified correctly.
        adversarial: The misclassified point of each image that is not, and else the clean image.
        best, best_point: Each image's most progress against any class, and the point that made it.
        progress: The most progress of each image against each class, whichever class the search was for.
        passes: Those spent on each image.
        fills_batches: Whether to run work ahead that may turn out not to be needed.
    """

    def __init__(
        self,
        model: nn.Module,
        images: Tensor,
        labels: Tensor,
        logits: Tensor,
        threat: Threat,
        batch_size: int,
    ) -> None:
        self.model, self.images, self.labels, self.logits = model, images, labels, logits
        self.threat, self.batch_size = threat, batch_size
        self.adversarial = images.clone()
        self.robust = is_correct(logits, labels)
        self.best_point, self.best = images.clone(), torch.zeros(len(images), device=images.device)
        self.progress = torch.zeros_like(logits)
        self.passes = torch.zeros_like(labels, dtype=torch.int32)  # MPS cannot accumulate in int64.
        self.fills_batches = is_accelerator(images.device)

    def subset(self, image: Tensor) -> "MarginSearch":
        """A new search of these images."""
        columns = (self.images[image], self.labels[image], self.logits[image])
        return MarginSearch(self.model, *columns, self.threat[image], self.batch_size)

    def findings(self) -> Findings:
        return Findings(~self.robust, self.adversarial, self.progress, self.best_point, self.passes)

    def _gap(self, pairs: Pairs) -> Tensor:
        gap = -targeted_margin(self.logits[pairs.image], self.labels[pairs.image], pairs.target)
        return gap.clamp(torch.finfo(gap.dtype).tiny, torch.finfo(gap.dtype).max)

    def assess(self, image: Tensor, point: Tensor, logits: Tensor, passes: int = 1) -> Findings:
        """What `point` has achieved, against any target."""
        labels = self.labels[image]
        clean = self.logits[image]
        gaps = (pick(clean, labels)[:, None] - clean).clamp_min(torch.finfo(logits.dtype).tiny)
        by_class = without((1 + (logits - pick(logits, labels)[:, None]) / gaps).nan_to_num(0.0), labels)
        return Findings(~is_correct(logits, labels), point, by_class, point, torch.full_like(image, passes))

    def record(self, image: Tensor, found: Findings) -> None:
        """Note the images that are broken, and keep each point that comes closer than any before."""
        self.passes.index_add_(0, image, found.passes.int())
        is_broken = self.keep(self.adversarial, image, found.adversarial, found.broken & self.robust[image])
        self.robust[image] &= ~is_broken
        self.progress.scatter_reduce_(0, image[:, None].expand_as(found.progress), found.progress, "amax")
        progress = found.progress.amax(1)
        is_gain = progress > self.best[image]
        self.best.scatter_reduce_(0, image, progress, "amax")
        self.keep(self.best_point, image, found.point, is_gain & (progress == self.best[image]))

    def keep(self, kept: Tensor, image: Tensor, point: Tensor, is_wanted: Tensor) -> Tensor:
        """Write the last wanted row of each image into `kept`. Returns, by row, whether its image had one."""
        # Two searches can reach one image in the same step; writing both could mix their pixels.
        rows = torch.where(is_wanted, torch.arange(len(image), device=image.device), -1).float()
        chosen = torch.full_like(self.best, -1).scatter_reduce_(0, image, rows, "amax")[image].long()
        if self.fills_batches:  # Asking which rows to write would make the host wait.
            kept[image] = torch.where(per_image(chosen >= 0, point), point[chosen], kept[image])
        elif len(written := (is_wanted & (rows == chosen)).nonzero()[:, 0]):
            kept.index_copy_(0, image[written], point.index_select(0, written))
        return chosen >= 0

    def _judge(self, pairs: Pairs, point: Tensor, logits: Tensor, passes: int) -> Tensor:
        """Judge `point`, and return its progress against each pair's target."""
        self.record(pairs.image, self.assess(pairs.image, point, logits, passes))
        return 1 + targeted_margin(logits, self.labels[pairs.image], pairs.target) / self._gap(pairs)

    def step(self, image: Tensor, point: Tensor, gradient: Tensor, size: Tensor | float) -> Tensor:
        return projected_step(self.threat[image], self.images[image], point, gradient, size)

    def probe(self, image: Tensor, target: Tensor) -> tuple[Pairs, Tensor]:
        """One full step from the clean image. Also returns the progress that a linear model would make."""
        nothing = torch.zeros(len(image), device=image.device)
        pairs, clean = Pairs(image, target, nothing, nothing), self.images[image]
        gradient = input_gradient(self.model, clean, targeted_margin, self.labels[image], target).gradient
        point = self.step(image, clean, gradient, self.threat.geometry.full_step)
        forecast = (gradient * (point - clean)).flatten(1).sum(1) / self._gap(pairs)
        progress = self._judge(pairs, point, logits_of(self.model, point), passes=3)
        return Pairs(pairs.image, pairs.target, progress, progress, point), forecast

    def ascend(self, pairs: Pairs, steps: list[int], before_step: BeforeStep | None = None) -> Tensor:
        """Take each pair's `steps` from its point, shrinking linearly from 2·eps.

        Returns the progress of this ascent alone. Each image's most advanced pair goes first, since
        breaking the image spares its others.
        """
        reached = torch.full_like(pairs.progress, -torch.inf)
        lead = reached.new_full((len(self.images),), -torch.inf)
        leads = pairs.progress >= lead.scatter_reduce(0, pairs.image, pairs.progress, "amax")[pairs.image]
        is_lead, owner = torch.stack([leads.long(), pairs.image]).cpu()
        order = is_lead.argsort(descending=True, stable=True)
        for wave in [order] if self.fills_batches else order.tensor_split([int(is_lead.sum())]):
            self._ascend(pairs, wave, owner, torch.tensor(steps), reached, before_step)
        return reached

    def _ascend(
        self,
        pairs: Pairs,
        waiting: Tensor,
        owner: Tensor,
        steps: Tensor,
        reached: Tensor,
        before_step: BeforeStep | None,
    ) -> None:
        """A search leaves when its image breaks or its steps run out, and the next takes its place.

        The queue is kept on the host, which asks the device one thing in each step: which images are robust.

        Args:
            waiting: The rows of `pairs` to search, in order.
            owner: Each pair's image, on the host.
            reached: Is filled in with each pair's progress.
        """
        starts, queue = pairs.point, replace(pairs, point=None)
        assert starts is not None
        rows, age, point = waiting[:0], waiting[:0], starts[:0]
        robust = self.robust.cpu()

        def judge(chosen: Tensor, point: Tensor, logits: Tensor, passes: int) -> None:
            reached[chosen] = torch.fmax(reached[chosen], self._judge(queue[chosen], point, logits, passes))

        while True:
            waiting = waiting[robust[owner[waiting]]]
            new, waiting = waiting[: self.batch_size - len(rows)], waiting[self.batch_size - len(rows) :]
            rows, age = torch.cat([rows, new]), torch.cat([age, torch.zeros_like(new)])
            if len(rows) == 0:
                return
            point = torch.cat([point, starts[sent_to(point, new)]])
            chosen, done = sent_to(point, rows), sent_to(point, age / steps[rows])
            image = queue.image[chosen]
            if before_step:
                before_step(chosen, done)
            logits, _, gradient = input_gradient(
                self.model, point, targeted_margin, self.labels[image], queue.target[chosen]
            )
            judge(chosen, point, logits, passes=2)
            point = self.step(image, point, gradient, per_image(2 - 2 * done, point))
            robust, age = self.robust.cpu(), age + 1
            # A last point is judged in a call of its own, or else in the next step's beside the others.
            is_last = robust[owner[rows]] & (age == steps[rows])
            if is_last.any() and not self.fills_batches:
                last = sent_to(point, is_last.nonzero()[:, 0])
                judge(chosen[last], point[last], logits_of(self.model, point[last]), passes=1)
                robust = self.robust.cpu()
            last_age = steps[rows] + 1 if self.fills_batches else steps[rows]
            going = (robust[owner[rows]] & (age < last_age)).nonzero()[:, 0]
            rows, age, point = rows[going], age[going], point[sent_to(point, going)]


class Restart(NamedTuple):
    """One round. `attempt` seeds its random start, and `width` is how far it smooths ReLUs at first."""

    attempt: int
    steps: int
    width: float = 0.0


class _Job(NamedTuple):
    image: int
    target: int
    restart: Restart


class Restarts:
    """Runs the rounds of `plan`, and on a GPU fills a small batch with later rounds.

    What a later round finds is recorded only once that round is asked for, so running ahead changes no
    verdict.

    Args:
        smooth: Is called before each step with the smoothing width of each row.
    """

    def __init__(
        self,
        search: MarginSearch,
        seeds: list[int],
        plan: Sequence[Restart],
        smooth: Callable[[Tensor], None] | None = None,
    ) -> None:
        self.search, self.seeds, self.plan, self.smooth = search, seeds, plan, smooth
        self._rows: dict[_Job, int] = {}
        """The row in `_ahead` of each job that ran ahead."""
        self._ahead: list[Tensor] = []
        """For each of those rows, the progress that it reached and then its `Findings`."""

    def run(self, pairs: Pairs, number: int) -> Tensor:
        """The round of this `number`, for these pairs. Returns the progress of each in this round alone."""
        keys = torch.stack([pairs.image, pairs.target], 1).tolist()
        jobs = [_Job(image, target, self.plan[number]) for image, target in keys]
        missing = [job for job in jobs if job not in self._rows]
        together = self._rounds_with_room(number, len(missing))
        if len(together) == 1 and len(missing) == len(jobs):
            return self._ascend(self.search, pairs, jobs)
        if missing:
            longest_first = sorted(together, key=lambda restart: -restart.steps)
            self._run_ahead([job._replace(restart=restart) for restart in longest_first for job in missing])
        rows = sent_to(pairs.image, [self._rows[job] for job in jobs])
        reached, *findings = (column[rows] for column in self._ahead)
        self.search.record(pairs.image, Findings(*findings))
        return reached

    def _rounds_with_room(self, number: int, pairs: int) -> Sequence[Restart]:
        """The rounds from `number` on that can run together, in no more calls than the longest takes alone.

        The longest may have twice the steps of the first.
        """
        chosen = self.plan[number : number + 1]
        for end in range(number + 2, len(self.plan) + 1) if self.search.fills_batches else ():
            steps = [restart.steps for restart in self.plan[number:end]]
            if max(steps) <= 2 * steps[0] and pairs * sum(steps) <= self.search.batch_size * max(steps):
                chosen = self.plan[number:end]
        return chosen

    def _run_ahead(self, jobs: list[_Job]) -> None:
        """Run the jobs in a separate search, where each is an image of its own, and keep the results."""
        image, target = sent_to(self.search.labels, [job[:2] for job in jobs]).T
        separate, nothing = self.search.subset(image), torch.zeros(len(jobs), device=image.device)
        pairs = Pairs(torch.arange(len(jobs), device=image.device), target, nothing, nothing)
        columns = [self._ascend(separate, pairs, jobs), *separate.findings()]
        known = len(self._ahead[0]) if self._ahead else 0
        self._ahead = list(map(torch.cat, zip(self._ahead, columns, strict=True))) if known else columns
        self._rows |= {job: known + row for row, job in enumerate(jobs)}

    def _ascend(self, search: MarginSearch, pairs: Pairs, jobs: list[_Job]) -> Tensor:
        generators = [
            seeded_generator(self.seeds[job.image], job.target, job.restart.attempt) for job in jobs
        ]
        point = search.threat[pairs.image].start_on_edge(search.images[pairs.image], generators)
        widths = sent_to(pairs.image, [job.restart.width for job in jobs])

        def fade(rows: Tensor, done: Tensor) -> None:
            if self.smooth:
                self.smooth(widths[rows] * (1 - done))

        return search.ascend(replace(pairs, point=point), [job.restart.steps for job in jobs], fade)
