"""One evaluation job, from its config to a record."""

import dataclasses
import functools
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import cast

import torch

from lightning_modules.jobs.config.naming import digest
from lightning_modules.jobs.config.targets import import_modules
from lightning_modules.jobs.evaluate import reuse
from lightning_modules.jobs.evaluate.config import EvalConfig
from lightning_modules.jobs.evaluate.subject import in_model_order, load_split, load_subject
from lightning_modules.jobs.summary import show_result, show_splits
from lightning_modules.runtime import processes
from lightning_modules.runtime.console import ProgressLine, console, say, warn
from lightning_modules.runtime.locks import exclusive
from lightning_modules.runtime.processes import connect
from ra_blocks import Result, evaluate, plot_curves
from ra_blocks.attacks.guard import untouched
from ra_blocks.attacks.norms import format_eps
from ra_blocks.core.errors import InputError, memory_errors
from ra_blocks.core.folders import PROGRESS, RunFolder, adversarial_folder
from ra_blocks.evaluation.inputs import choose_samples
from ra_blocks.evaluation.provenance import weights_hash
from ra_blocks.evaluation.schema import Context, ModelRecord
from ra_blocks.evaluation.suites import progress_suffix
from ra_blocks.evaluation.wrappers import count_classes
from ra_blocks.models.descriptions import describe
from ra_blocks.models.loading import load_model, weights_file
from ra_blocks.records.keys import ADDED_KEYS, Role, keys_with


def run_evaluation(config: EvalConfig, command: str) -> Path:
    """Evaluate, or go on from the finished chunks, or show the record that is there already. Returns that."""
    evaluation = Evaluation(config, command)
    placement = evaluation.placement
    evaluation.announce()
    if evaluation.is_done():
        say("This was measured already.")
        for warning in Result.load(evaluation.record).warnings:
            if warning not in evaluation.warnings:
                warn(warning)
    else:
        with nullcontext() if placement.rank else evaluation.holding_progress():
            if evaluation.is_outdated and not placement.rank:
                say("The stored result cannot be confirmed for this model, so it is measured anew.")
                if evaluation.record.exists():
                    say(f"The earlier result is now in {reuse.set_aside(evaluation.record)}")
            if placement.must_spawn:
                processes.spawn(functools.partial(_run_in_process, config, command), placement.world_size)
            else:
                evaluation.run()
    if not placement.rank:
        result = Result.load(evaluation.record)
        show_result(result, config.split)
        say(f"{result.passes:,} passes in {result.seconds:.1f} s")
        for path in (evaluation.record, evaluation.figure, evaluation.adversarial_dir):
            if path.exists():
                say(f"Wrote {path}")
    return evaluation.record


def _run_in_process(config: EvalConfig, command: str) -> None:
    import_modules(config.imports)
    Evaluation(config, command).run()


class Evaluation:
    """The parts of a job. Building them writes nothing."""

    def __init__(self, config: EvalConfig, command: str) -> None:
        self.config, self.command, self.placement = config, command, config.place()
        self.warnings: list[str] = []
        self.subject = load_subject(config)
        split, self.splits = load_split(config, self.subject, self.warnings.append)
        with untouched(self.subject.model.cpu()):
            outputs = count_classes(self.subject.model, split[torch.tensor([0])], torch.zeros(1))
        self.split = in_model_order(
            split, self.splits.classes, self.subject.classes, outputs, self.warnings.append
        )
        self.outputs = outputs
        self.parameters = sum(parameter.numel() for parameter in self.subject.model.parameters())

        is_transfer = config.arguments["suite"] == "transfer"
        self.source = load_model(str(config.arguments["source"])) if is_transfer else None
        self.logits = reuse.witness_logits(self.subject.model, self.split)

        request = self._request()
        self.identity = self._identity(request, self._images_checksum())
        self.record, self.progress = self._paths()
        if config.output_dir and self.record.exists() and not self._is_on_record():
            self.identity = self._identity(request, self.split.in_memory().fingerprint())  # As in 0.1.
        self.is_outdated = self.record.exists() and not self._holds(self.record)
        if config.output_dir is None:  # An outdated record stays, and the new one goes beside it.
            self.record = next(p for p in reuse.numbered(self.record) if not p.exists() or self._holds(p))
        self.figure = self.record.with_suffix(".png")
        self.adversarial_dir = adversarial_folder(self.record)

    def _images_checksum(self) -> str:
        split, arguments = self.split, self.config.arguments
        if isinstance(split.images, torch.Tensor) or not split.fits_in_memory:
            return split.fingerprint()
        keys = ("samples", "sampling", "sampling_seed")
        return split.checksum(choose_samples(split.labels, *(arguments[key] for key in keys)))

    def _identity(self, request: str, images: str) -> str:
        sources = [] if self.source is None else [weights_hash(self.source)]
        return digest(request, weights_hash(self.subject.model), self.subject.source, images, *sources)

    def _is_on_record(self) -> bool:
        return Result.load(self.record).context.get("identity") == self.identity

    def _holds(self, record: Path) -> bool:
        return reuse.still_holds(Result.load(record), self.logits)

    def _request(self, **instead: object) -> str:
        """A checksum of what was asked for, whatever the weights and images turn out to be."""
        config, reader, ignored = self.config, self.config.data.reader, keys_with(Role.TRAINING_ONLY)
        data = {
            k: v for k, v in {"_target_": reader.name, **reader.options}.items() if f"data.{k}" not in ignored
        }
        file = None if config.checkpoint is None else weights_file(config.checkpoint).resolve()
        weights = file.name if file and config.run else file
        # A key that is newer than a record must not change that record's name.
        model = {k: v for k, v in config.model.items() if v != ADDED_KEYS.get(f"model.{k}", ...)}
        chosen = [] if config.weights is None else [config.weights]
        return digest(
            {**config.arguments, **instead},
            data,
            config.split,
            config.save_adversarial,
            model,
            weights,
            *chosen,
        )

    def _paths(self) -> tuple[Path, Path]:
        """The record and the progress folder, which other weights would meet too, and be refused."""
        config, arguments = self.config, self.config.arguments
        if config.output_dir is not None:
            chosen = RunFolder(config.output_dir)
            if chosen.config.exists():
                raise InputError(
                    f"{chosen.path} is a run folder, and its {RunFolder.result} must not be replaced. "
                    "Leave output_dir out."
                )
            return chosen.result, chosen.progress
        folder, eps = (config.run or RunFolder(Path("runs"))).evaluations, arguments["eps"]
        threat = [] if eps is None else [arguments["norm"], format_eps(eps).replace("/", "over")]
        name = "-".join([arguments["suite"], *threat, self.identity])
        request = self._request(batch_size=128)  # The chunks serve any batch size, under the default's name.
        return folder / f"{name}.json", folder / f"{PROGRESS}-{request}{progress_suffix(arguments['suite'])}"

    def announce(self) -> None:
        present = len(self.split.labels.unique())
        classes = present if present == self.outputs else f"{present:,} of the model's {self.outputs:,}"
        show_splits({self.config.split: self.split}, classes, self.splits.notes)
        say(f"Model: {self.subject.name}, {self.parameters:,} parameters, with {self.subject.weights}")
        for warning in (*self.placement.warnings, *self.warnings):
            warn(warning)

    def is_done(self) -> bool:
        if self.record.exists() and not self._is_on_record():
            raise InputError(f"{self.record} holds another measurement. Choose another output_dir.")
        return self.record.exists() and self._holds(self.record)

    @contextmanager
    def holding_progress(self) -> Iterator[None]:
        """Hold the progress folder, and remove it afterwards unless it has chunks that are still needed."""
        with ExitStack() as after, exclusive(self.progress):
            try:
                yield
            finally:
                if self.record.exists() or not any(self.progress.glob("chunk-*")):
                    after.callback(shutil.rmtree, self.progress, ignore_errors=True)

    def run(self) -> None:
        """What each process does. The first writes the record."""
        config, placement = self.config, self.placement
        connect(placement, "gloo")  # They meet only to merge their records.
        if placement.device.type == "cuda":  # For a network that names no device of its own.
            torch.cuda.set_device(placement.device)
        source = {} if self.source is None else {"source": self.source.to(placement.device)}
        remedy = f"Set batch_size={max(config.arguments['batch_size'] // 2, 1)}. What is finished is kept."
        with ProgressLine(console) as line, memory_errors(remedy):
            result = evaluate(
                self.subject.model.to(placement.device),
                self.split,
                self.split.labels,
                compile=config.compile,
                progress_dir=self.progress,
                adversarial_dir=self.adversarial_dir if config.save_adversarial else None,
                distributed=placement.world_size > 1,
                on_progress=functools.partial(line.update, config.arguments["suite"]),
                **{**config.arguments, **source},
            )
        if placement.rank:
            return
        if result.curve:
            plot_curves({result.suite: result}, self.figure)
        if config.checkpoint is None and result.clean_accuracy <= min(2 / result.protocol["classes"], 0.6):
            self.warnings.append(
                "Clean accuracy is near chance. "
                f"Does {self.subject.name} load its weights, or need checkpoint=FILE?"
            )
            warn(self.warnings[-1])
        dataclasses.replace(result, context=self._context(), warnings=self.warnings + result.warnings).save(
            self.record
        )

    def _context(self) -> Context:
        network = describe(self.subject.model) | self.subject.source | {"params": self.parameters}
        return {
            "command": self.command,
            "identity": self.identity,
            "split": self.config.split,
            "data": self.config.data.record(self.split, self.split.class_names),
            "model": cast(ModelRecord, network),
            "subject": self.subject.name,
            "logits": self.logits.tolist(),
        }
