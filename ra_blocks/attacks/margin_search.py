"""Short ascents on the margin of many (image, target) pairs, in batches that are kept full."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ra_blocks.attacks.noise import per_image
from ra_blocks.attacks.objectives import input_gradient, is_correct, logits_of, pick, targeted_margin, without
from ra_blocks.attacks.threat import Threat
from ra_blocks.seeds import seeded_generator

BeforeStep = Callable[[Tensor], None]
"""Is told what share of its steps each row of the next batch has taken."""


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
        point = None if self.point is None else self.point[rows]
        return Pairs(self.image[rows], self.target[rows], self.first[rows], self.progress[rows], point)

    @staticmethod
    def join(parts: list["Pairs"]) -> "Pairs":
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return Pairs(*(None if column[0] is None else torch.cat(column) for column in columns))  # type: ignore[arg-type]


class MarginSearch:
    """Attacks one set of images. A misclassified point, of whatever class, ends all searches of its image."""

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
        self.standing = is_correct(logits, labels)
        self.best_point, self.best = images.clone(), torch.zeros(len(images), device=images.device)
        """Each image's point of most progress against any class, and that progress."""
        self.progress = torch.zeros_like(logits)
        """The most progress of each image against each class, whichever class the search was for."""
        self.passes = torch.zeros_like(labels)

    def _gap(self, pairs: Pairs) -> Tensor:
        gap = -targeted_margin(self.logits[pairs.image], self.labels[pairs.image], pairs.target)
        return gap.clamp(torch.finfo(gap.dtype).tiny, torch.finfo(gap.dtype).max)

    def _count_pass(self, image: Tensor) -> None:
        self.passes.index_add_(0, image, torch.ones_like(image))

    def judge_any_target(self, image: Tensor, point: Tensor, logits: Tensor) -> None:
        """Record the images that `point` breaks, and keep it where it comes closer than any before."""
        labels = self.labels[image]
        broken = ~is_correct(logits, labels) & self.standing[image]
        # Two searches can reach one image in the same step; writing both could mix their pixels.
        for index, row in dict(
            zip(image[broken].tolist(), broken.nonzero()[:, 0].tolist(), strict=True)
        ).items():
            self.adversarial[index], self.standing[index] = point[row], False
        self._count_pass(image)
        gaps = (pick(self.logits[image], labels)[:, None] - self.logits[image]).clamp_min(
            torch.finfo(logits.dtype).tiny
        )
        by_class = without((1 + (logits - pick(logits, labels)[:, None]) / gaps).nan_to_num(0.0), labels)
        self.progress.scatter_reduce_(0, image[:, None].expand_as(by_class), by_class, "amax")
        progress = by_class.amax(1)
        is_gain = progress > self.best[image]
        self.best.scatter_reduce_(0, image, progress, "amax")
        rows = torch.where(is_gain & (progress == self.best[image]), torch.arange(len(image)).to(image), -1)
        chosen = torch.full_like(self.labels, -1).scatter_reduce_(0, image, rows, "amax")
        self.best_point[chosen >= 0] = point[chosen[chosen >= 0]]

    def _judge(self, pairs: Pairs, point: Tensor, logits: Tensor) -> Tensor:
        """Judge `point`, and return its progress against each pair's target."""
        self.judge_any_target(pairs.image, point, logits)
        return 1 + targeted_margin(logits, self.labels[pairs.image], pairs.target) / self._gap(pairs)

    def _step(self, point: Tensor, clean: Tensor, gradient: Tensor, size: Tensor | float) -> Tensor:
        gradient = self.threat.geometry.usable_gradient(gradient, point)
        moved = point + size * self.threat.eps * self.threat.direction(gradient, clean)
        return self.threat.project(moved.clamp_(0, 1), clean)

    def probe(self, image: Tensor, target: Tensor) -> tuple[Pairs, Tensor]:
        """One full step from the clean image. Also returns the progress that a linear model would make."""
        nothing = torch.zeros(len(image), device=image.device)
        pairs, clean = Pairs(image, target, nothing, nothing), self.images[image]
        gradient = input_gradient(self.model, clean, targeted_margin, self.labels[pairs.image], pairs.target)[
            2
        ]
        self.passes[image] += 2
        point = self._step(clean, clean, gradient, self.threat.geometry.full_step)
        forecast = (gradient * (point - clean)).flatten(1).sum(1) / self._gap(pairs)
        progress = self._judge(pairs, point, logits_of(self.model, point))
        return Pairs(pairs.image, pairs.target, progress, progress, point), forecast

    def random_starts(self, pairs: Pairs, seeds: list[int], attempt: int) -> Pairs:
        clean = self.images[pairs.image]
        keys = zip(pairs.image.tolist(), pairs.target.tolist(), strict=True)
        generators = [seeded_generator(seeds[image], target, attempt) for image, target in keys]
        return dataclasses.replace(pairs, point=self.threat.start_on_edge(clean, generators))

    def ascend(self, pairs: Pairs, steps: int, before_step: BeforeStep | None = None) -> Tensor:
        """Take `steps` steps from each pair's point, shrinking linearly from 2·eps.

        Returns the progress of this ascent alone. Each image's most advanced pair goes first, since
        breaking the image spares its others.
        """
        reached = torch.full_like(pairs.progress, -torch.inf)
        lead = reached.new_full((len(self.images),), -torch.inf)
        leads = pairs.progress >= lead.scatter_reduce(0, pairs.image, pairs.progress, "amax")[pairs.image]
        for wave in (leads, ~leads):
            self._ascend(pairs, wave.nonzero()[:, 0], steps, reached, before_step)
        return reached

    def _ascend(
        self, pairs: Pairs, waiting: Tensor, steps: int, reached: Tensor, before_step: BeforeStep | None
    ) -> None:
        """A search leaves when its image breaks or its steps run out, and the next takes its place."""
        starts, queue = pairs.point, dataclasses.replace(pairs, point=None)
        assert starts is not None
        rows, age, point = waiting[:0], waiting[:0], starts[:0]

        def judge(rows: Tensor, point: Tensor, logits: Tensor) -> None:
            reached[rows] = torch.fmax(reached[rows], self._judge(queue[rows], point, logits))

        while True:
            waiting = waiting[self.standing[queue.image[waiting]]]
            new, waiting = waiting[: self.batch_size - len(rows)], waiting[self.batch_size - len(rows) :]
            rows, age = torch.cat([rows, new]), torch.cat([age, torch.zeros_like(new)])
            point = torch.cat([point, starts[new]])
            if len(rows) == 0:
                return
            image = queue.image[rows]
            if before_step:
                before_step(age / steps)
            self._count_pass(image)
            logits, _, gradient = input_gradient(
                self.model, point, targeted_margin, self.labels[image], queue.target[rows]
            )
            judge(rows, point, logits)
            point = self._step(point, self.images[image], gradient, per_image(2 - 2 * age / steps, point))
            if (last := self.standing[image] & (age + 1 == steps)).any():
                judge(rows[last], point[last], logits_of(self.model, point[last]))
            going = self.standing[image] & (age + 1 < steps)
            rows, age, point = rows[going], age[going] + 1, point[going]
