"""Adversarial distillation, from a robust teacher or from the average of the weights."""

from collections.abc import Sequence

import torch
from lightning import Callback
from torch import Tensor, nn

from lightning_modules.data import ImageData
from lightning_modules.methods.awp import Network
from lightning_modules.methods.method import Method
from lightning_modules.methods.moving_average import Averages
from lightning_modules.methods.optimizers import OptimizerChoice
from lightning_modules.methods.schedules import ScheduleChoice
from lightning_modules.runtime.lightning_internals import callbacks_of
from ra_blocks.attacks import PGD, Attack, cross_entropy_loss
from ra_blocks.attacks.classifier import forward_logits
from ra_blocks.attacks.pgd import NoisyFGSM
from ra_blocks.core.arguments import check_int, check_number, some_of
from ra_blocks.core.errors import InputError, first_line
from ra_blocks.core.files import PathLike
from ra_blocks.models.loading import read_saved_model
from ra_blocks.models.tracing import outputs_of, probe_images


class Distill(Method):
    """Adversarial training on a teacher's answers for the clean images, beside the labels.

    The teacher is a robust network, or else the average of the run's own weights. It is never trained and
    stays out of checkpoints, and `TrainingCost` counts its passes. Batches have images (N, C, H, W) and
    labels (N,). `Method` has the details, and the logs.

    Args:
        teacher: A network that takes pixels and has the same classes, or anything that `load_model` reads.
            `None` takes the weight average, and adds `WeightAveraging` if the trainer has none.
        teacher_weight: The teacher's share of each target. The label has the rest.
        temperature: What the teacher's logits are divided by.
        steps: Those of the training attack. One step is N-FGSM's with half its noise, and more are PGD.
            `None` is 1 under Linf, and otherwise 3.
        batchnorm: The network's mode under attack. See `SAT`.
        model, eps, norm, optimizer, schedule, validation_attack, label_smoothing: See `Method`.
        eps_warmup_epochs, awp_gamma, awp_start_epoch, seed, lr, mean, std: See `Method`.

    Examples:
        >>> import lightning, timm, torch
        >>> from lightning_modules import Distill
        >>> method = Distill(timm.create_model("ra_wrn_micro"), teacher="ra_wrn_mini.cifar10")
        >>> loader = torch.utils.data.DataLoader([(torch.rand(3, 32, 32), 1)] * 4, batch_size=4)
        >>> trainer = lightning.Trainer(max_epochs=1, enable_progress_bar=False, enable_model_summary=False)
        >>> trainer.fit(method, loader, loader)
        >>> method.teacher.training
        False
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        teacher: nn.Module | PathLike | None = None,
        teacher_weight: float = 0.5,
        temperature: float = 1.0,
        steps: int | None = None,
        batchnorm: str = "train",
        eps: float | str | None = None,
        norm: str = "Linf",
        optimizer: OptimizerChoice | None = None,
        schedule: ScheduleChoice | None = None,
        validation_attack: Attack | None = None,
        label_smoothing: float = 0.0,
        eps_warmup_epochs: float | str | None = None,
        awp_gamma: float = 0.0,
        awp_start_epoch: int = 0,
        seed: int | None = None,
        lr: float | None = None,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
    ) -> None:
        super().__init__(
            model,
            eps=eps,
            norm=norm,
            optimizer=optimizer,
            schedule=schedule,
            validation_attack=validation_attack,
            label_smoothing=label_smoothing,
            eps_warmup_epochs=eps_warmup_epochs,
            awp_gamma=awp_gamma,
            awp_start_epoch=awp_start_epoch,
            seed=seed,
            lr=lr,
            mean=mean,
            std=std,
        )
        self.teacher_weight = check_number("teacher_weight", teacher_weight, 0, 1)
        self.temperature = check_number("temperature", temperature, 1e-6)
        self.steps = check_int("steps", (1 if norm == "Linf" else 3) if steps is None else steps)
        self.batchnorm, self.is_single_step = batchnorm, self.steps == 1
        Distill.adversary(self, self.eps)  # Refuse bad settings now, not at the first batch.
        self.teacher: nn.Module | None = None
        self._teacher_classes: list[str] | None = None
        if teacher is not None:
            self._take_teacher(teacher)

    def _take_teacher(self, teacher: nn.Module | PathLike) -> None:
        if not isinstance(teacher, nn.Module):
            saved = read_saved_model(str(teacher))
            teacher, self._teacher_classes = saved.build(), saved.header.get("classes")
        if not set(teacher.parameters()).isdisjoint(self.model.parameters()):
            raise InputError("The teacher shares weights with the network. Pass a copy, or leave it out.")
        self._teachers.give(teacher)
        self.teacher = teacher.eval().requires_grad_(False)

    def check_training_data(self, data: ImageData) -> None:
        """Also refuse a teacher that is for other images or classes than those of `data`."""
        super().check_training_data(data)
        if self.teacher is None:
            return
        if (known := self._teacher_classes) and list(map(str, known)) != list(map(str, data.classes)):
            raise InputError(
                f"The teacher's classes are {some_of(known)}, and the data's are {some_of(data.classes)}. "
                "Give the data those names, in that order (data.classes), or choose another teacher."
            )
        shape = data.test_split.image_shape
        try:
            outputs = outputs_of(self.teacher, probe_images(self.teacher, shape))[0].shape[-1]
        except (AssertionError, RuntimeError, InputError) as error:
            raise InputError(f"The teacher cannot take images of {shape} ({first_line(error)}).") from error
        _check_outputs(outputs, len(data.classes))

    def configure_callbacks(self) -> list[Callback]:
        from lightning_modules.callbacks import WeightAveraging  # That package imports this one.

        needs_average = self.teacher is None and not callbacks_of(self, Averages)
        return [*super().configure_callbacks(), *([WeightAveraging()] if needs_average else [])]

    def adversary(self, eps: float) -> Attack:
        """The training attack at the budget `eps`."""
        if self.steps == 1 and self.norm == "Linf":
            return NoisyFGSM(eps, step_size=eps, noise_ratio=1.0, batchnorm=self.batchnorm)
        return PGD(eps, norm=self.norm, steps=self.steps, batchnorm=self.batchnorm)

    def loss(
        self, model: Network, images: Tensor, adversarial: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The mean cross-entropy of `model` on `adversarial`, and those logits.

        Its targets mix `labels` with the teacher's answers for `images`.
        """
        with torch.no_grad():
            teacher = self._on_pixels(self.scored_model) if self.teacher is None else self.teacher.eval()
            answers = (forward_logits(teacher, images).float() / self.temperature).softmax(1)
        logits, auxiliary = self._heads(model, adversarial, labels)
        _check_outputs(answers.shape[1], logits.shape[1])
        own = cross_entropy_loss(logits, labels, label_smoothing=self.label_smoothing)
        return own.lerp(cross_entropy_loss(logits, answers), self.teacher_weight) + auxiliary, logits


def _check_outputs(outputs: int, classes: int) -> None:
    if outputs != classes:
        raise InputError(f"The teacher has {outputs} outputs for {classes} classes. Choose another teacher.")
