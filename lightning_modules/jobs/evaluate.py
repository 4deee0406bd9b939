"""`ra eval`: from its overrides to its jobs, and from each job's config to a saved result."""

import dataclasses
import functools
import itertools
import os
import shlex
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from lightning_modules.jobs.evaluate_inputs import EvalConfig, Inputs, compose_eval, load_inputs
from lightning_modules.jobs.overrides import (
    Command,
    combinations,
    digest,
    folder_name,
    for_hydra,
    only,
    parse_overrides,
    quoted,
    refuse_sweeps,
    typed_path,
    without,
)
from lightning_modules.jobs.scoring import count_parameters, progress_folder, score, show_result, show_splits
from lightning_modules.jobs.sections import import_modules
from lightning_modules.jobs.sweep import JobFailed, attempt
from lightning_modules.runtime.console import say, warn
from lightning_modules.runtime.locks import exclusive
from lightning_modules.runtime.processes import connect, spawn, tied_to_peers
from ra_blocks import Result, plot_curves
from ra_blocks.attacks.noise import uniform
from ra_blocks.attacks.norms import format_eps
from ra_blocks.attacks.objectives import logits_of
from ra_blocks.core.errors import InputError
from ra_blocks.core.folders import PROGRESS, RunFolder, SearchFolder, SweepFolder, adversarial_folder
from ra_blocks.core.guard import device_of, differ, seed_globally, untouched
from ra_blocks.core.migrations import without_added_keys
from ra_blocks.core.seeds import seeded_generator
from ra_blocks.evaluation.inputs import choose_samples
from ra_blocks.evaluation.provenance import weights_hash
from ra_blocks.evaluation.schema import Context, ModelRecord
from ra_blocks.evaluation.wrappers import with_classes
from ra_blocks.models.descriptions import describe
from ra_blocks.models.loading import weights_file
from ra_blocks.models.spec import saved_spec
from ra_blocks.records.configs import Role, keys_with
from ra_blocks.records.reading import Run, find_records

_WITNESS_IMAGES, _WITNESS_CLASSES = 4, 12


@tied_to_peers()
def run_evaluations(command: Command) -> list[Path]:
    """Returns the files of the results. Of several jobs, one that fails leaves the others to run."""
    jobs, files, failed = plan_evaluations(command), [], []

    def ends_all(_: Exception) -> bool:
        return len(jobs) == 1 or dist.is_initialized()  # The other ranks are still inside this job.

    for name, job in jobs.items():
        if name:
            say(f"\n== {name}")
        try:
            files.append(attempt(name, functools.partial(evaluate_saved, job), ends_all))
        except JobFailed:
            failed.append(name)
    if failed:
        raise InputError(f"{len(files)} evaluation(s) ran, and these failed: {'; '.join(failed)}")
    if len(files) > 1:
        place = os.path.commonpath([file.absolute().parent for file in files])
        say(f"\nCompare them with: {shlex.join(['ra', 'report', os.path.relpath(place)])}")
    return files


def plan_evaluations(command: Command) -> dict[str, Command]:
    """A job for each combination and each run of a sweep, by its name. A lone job has no name."""
    if launcher := next((o for o in command.overrides if o.startswith(("cluster=", "hydra/"))), None):
        raise InputError(
            f"`ra eval` runs its jobs in turn, and takes no {launcher}. For more GPUs, set trainer.devices."
        )
    typed = for_hydra(command.overrides, multirun=command.multirun)
    if not command.multirun:
        refuse_sweeps(typed)
    swept = {override.key_or_group for override in parse_overrides(typed) if override.is_sweep_override()}
    jobs = {}
    for overrides in combinations(typed) if swept else [list(command.overrides)]:
        varied = folder_name(only(overrides, *swept), "", ())
        runs = _runs_in(typed_path(overrides, "checkpoint"))
        if not runs:
            jobs[varied] = overrides
        source = typed_path(overrides, "transfer.source")
        for run in runs:
            if source and len(runs) > 1 and weights_file(source).samefile(weights_file(run.folder)):
                continue  # An attack on its own weights would be no transfer.
            name = f"{run.folder.name},{varied}" if varied else run.folder.name
            jobs[name] = [f"checkpoint={quoted(str(run.folder))}", *without(overrides, "checkpoint")]
            _check_parts(run, Command("eval", jobs[name], command.config_dir))
    for name, overrides in jobs.items():
        if name and (folder := typed_path(overrides, "output_dir")):
            own = Path(folder).expanduser() / name
            jobs[name] = [*without(overrides, "output_dir"), f"output_dir={quoted(str(own))}"]
    return {name: Command("eval", overrides, command.config_dir) for name, overrides in jobs.items()}


def _runs_in(checkpoint: str | None) -> list[Run]:
    """The finished runs, if `checkpoint` is a sweep or a live search."""
    if checkpoint is None:
        return []
    folder = Path(checkpoint).expanduser()
    if not (SweepFolder(folder).jobs.is_file() or SearchFolder(folder).log.is_file()):
        return []
    records = find_records([folder])
    for problem in records.problems:
        if not RunFolder(problem.path).result.exists() and problem.path.name != RunFolder.evaluations:
            warn(f"Left out, {problem.state}: {problem.path}")
    if not records.runs:
        raise InputError(f"{folder} holds no finished run. Run its command again to finish them.")
    return records.runs


def _check_parts(run: Run, job: Command) -> None:
    """Refuse a run whose parts are not registered now, and not after the runs before it are evaluated."""
    if not isinstance(spec := run.result.context["model"].get("spec"), dict):
        return
    with suppress(InputError):  # Most runs need no imports, and so no config yet.
        saved_spec(spec)
        return
    values = compose_eval(job)
    import_modules(values["imports"])
    try:
        if values["model"]["kind"] == "saved":
            saved_spec(spec)
    except InputError as error:
        raise InputError(f"Nothing was evaluated, because {run.folder} cannot be built: {error}") from None


@dataclasses.dataclass(frozen=True)
class _Destination:
    """Where a job's result goes, and what is there already.

    Attributes:
        progress: The folder of its finished chunks.
        identity: A checksum of the request, the weights and the images.
        logits: A few of the model's. Edited code changes a model, and not its weights.
        is_outdated: Whether a result with this identity was found, from a model with other logits.
    """

    file: Path
    progress: Path
    identity: str
    logits: Tensor
    is_outdated: bool

    @property
    def is_done(self) -> bool:
        return self.file.exists() and _still_holds(self.file, self.logits)


def evaluate_saved(command: Command) -> Path:
    """Evaluate, or go on from the finished chunks, or show the result that is there. Returns its file."""
    config = EvalConfig.of(command)
    placement = config.trainer.place()
    inputs = load_inputs(config, placement.device)
    destination = _destination(config, inputs)
    file, present = destination.file, len(inputs.images.labels.unique())
    classes = present if present == inputs.outputs else f"{present:,} of the model's {inputs.outputs:,}"
    show_splits({config.split: inputs.images}, classes, inputs.notes)
    model = inputs.model
    say(f"Model: {model.name}, {count_parameters(model.network):,} parameters, with {model.weights}")
    for warning in (*placement.warnings, *inputs.warnings):
        warn(warning)

    if destination.is_done:
        say("This was measured already.")
        for warning in Result.load(file).warnings:
            if warning not in inputs.warnings:
                warn(warning)
    else:
        with nullcontext() if placement.rank else _holding_progress(destination):
            if destination.is_outdated and not placement.rank:
                say("The stored result cannot be confirmed for this model, so it is measured anew.")
                if file.exists():
                    say(f"The earlier result is now in {_set_aside(file)}")
            if placement.must_spawn:
                inputs.model.network.cpu()  # Each process loads its own.
                spawn(functools.partial(_in_process, config, destination), placement.world_size)
            else:
                _measure(config, inputs, destination)

    if not placement.rank:
        result = Result.load(file)
        show_result(result, config.split)
        if files := result.png_files:
            say("{written:,} PNG files fool the model. Successes lost in 8 bits: {lost:,}".format(**files))
        say(f"{result.passes:,} passes in {result.seconds:.1f} s")
        for path in filter(Path.exists, _files_of(file)):
            say(f"Wrote {path}")
    return file


def _in_process(config: EvalConfig, destination: _Destination) -> None:
    import_modules(config.imports)
    _measure(config, load_inputs(config, config.trainer.place().device), destination)


def _measure(config: EvalConfig, inputs: Inputs, destination: _Destination) -> None:
    """What each process does. The first one writes the result."""
    placement, model = config.trainer.place(), inputs.model
    connect(placement, "gloo")  # They meet only to merge their records.
    if placement.device.type == "cuda":  # For a network that names no device of its own.
        torch.cuda.set_device(placement.device)
    file, figure, adversarial_dir = _files_of(destination.file)
    source = {} if inputs.source is None else {"source": inputs.source.to(placement.device)}
    result = score(
        model.network,
        inputs.images,
        placement,
        "batch_size",
        compile=config.compile,
        progress_dir=destination.progress,
        adversarial_dir=adversarial_dir if config.save_adversarial else None,
        save_adversarial=config.save_adversarial,
        **config.arguments | source | inputs.aim,
    )
    if placement.rank:
        return
    if result.curve or result.distances is not None:
        plot_curves({result.suite: result}, figure)
    network = describe(model.network) | model.code | {"params": count_parameters(model.network)}
    context: Context = {
        "command": str(config.command),
        "identity": destination.identity,
        "split": config.split,
        "data": config.data.record(inputs.images, inputs.images.class_names),
        "model": cast(ModelRecord, network),
        "subject": model.name,
        "logits": destination.logits.tolist(),
    }
    if source:
        context["transfer_source"] = str(config.arguments["source"])
    dataclasses.replace(result, context=context, warnings=inputs.warnings + result.warnings).save(file)


def _destination(config: EvalConfig, inputs: Inputs) -> _Destination:
    """Finding it writes nothing."""
    arguments, logits = config.arguments, _witness_logits(inputs)
    sources = [] if inputs.source is None else [weights_hash(inputs.source)]
    sources += [digest(np.asarray(values).tolist()) for values in inputs.aim.values()]  # Files can change.
    model = weights_hash(inputs.model.network), inputs.model.code
    identity = digest(_request(config), *model, _images_checksum(config, inputs), *sources)
    if config.output_dir is not None:
        chosen = RunFolder(Path(config.output_dir).expanduser())
        if chosen.config.exists():
            raise InputError(
                f"{chosen.path} is a run folder, and its {RunFolder.result} must not be replaced. "
                "Leave output_dir out."
            )
        file, progress = chosen.result, chosen.progress
    else:
        folder, eps = (config.run or RunFolder(Path("runs"))).evaluations, arguments["eps"]
        threat = [] if eps is None else [arguments["norm"], format_eps(eps).replace("/", "over")]
        file = folder / f"{'-'.join([arguments['suite'], *threat, identity])}.json"
        # Any batch size may use the chunks. Other weights would meet them too, and be refused.
        request = _request(config, batch_size=128)
        progress = progress_folder(folder / f"{PROGRESS}-{request}", arguments["suite"])
    if file.exists() and Result.load(file).context.get("identity") != identity:
        raise InputError(f"{file} holds another measurement. Choose another output_dir.")
    is_outdated = file.exists() and not _still_holds(file, logits)
    if config.output_dir is None:  # An outdated result stays, and the new one goes beside it.
        file = next(path for path in _numbered(file) if not path.exists() or _still_holds(path, logits))
    return _Destination(file, progress, identity, logits, is_outdated)


def _request(config: EvalConfig, **instead: object) -> str:
    """A checksum of what was asked for, whatever the weights and images turn out to be."""
    ignored = keys_with(Role.TRAINING_ONLY)
    data = {key: value for key, value in config.data.options.items() if f"data.{key}" not in ignored}
    file = None if config.checkpoint is None else weights_file(config.checkpoint).resolve()
    return digest(
        config.arguments | instead,
        data,
        config.split,
        config.save_adversarial,
        without_added_keys("model", config.model),
        file.name if file and config.run else file,
        *([] if config.weights is None else [config.weights]),
    )


def _images_checksum(config: EvalConfig, inputs: Inputs) -> str:
    images = inputs.images
    if isinstance(images.images, Tensor) or not images.fits_in_memory:
        return images.fingerprint()
    sampling = (config.arguments[key] for key in ("samples", "sampling", "sampling_seed"))
    return images.checksum(choose_samples(images.labels, *sampling))


def _witness_logits(inputs: Inputs) -> Tensor:
    """Some logits of a few images, clean and with noise. Rounding, for one, leaves a clean image as it is."""
    network = inputs.model.network
    images = inputs.images[torch.linspace(0, len(inputs.images) - 1, _WITNESS_IMAGES).long()]
    noisy = (images + 0.1 * uniform(images, seeded_generator("witness"))).clamp(0, 1)
    with untouched(network):
        both = torch.cat([images, noisy]).to(device_of(network))
        classifier, _ = with_classes(network, both, torch.zeros(1))
        seed_globally(0)
        logits = logits_of(classifier, both).cpu()
    return torch.cat([logits[:, :_WITNESS_CLASSES], logits.amax(1, keepdim=True)], 1).nan_to_num(0, 0, 0)


def _still_holds(file: Path, logits: Tensor) -> bool:
    """Nothing shows that a result without logits does."""
    stored = Result.load(file).context.get("logits")
    return stored is not None and not differ(torch.tensor(stored), logits)


def _files_of(file: Path) -> tuple[Path, Path, Path]:
    """A result, its figure and its attacked images."""
    return file, file.with_suffix(".png"), adversarial_folder(file)


def _numbered(path: Path) -> Iterator[Path]:
    return itertools.chain([path], (path.with_stem(f"{path.stem}-{n}") for n in itertools.count(2)))


def _set_aside(file: Path) -> Path:
    """Move a result's files into a new folder that reports pass over. The result itself goes last."""
    folder = next(path for path in _numbered(file.with_name(".earlier")) if not path.exists())
    folder.mkdir()
    for path in filter(Path.exists, reversed(_files_of(file))):
        path.rename(folder / path.name)
    return folder


@contextmanager
def _holding_progress(destination: _Destination) -> Iterator[None]:
    """Lock the progress folder, and remove it afterwards unless it has chunks that are still needed."""
    with ExitStack() as after, exclusive(destination.progress):
        try:
            yield
        finally:
            if destination.file.exists() or not any(destination.progress.rglob("chunk-*")):
                after.callback(shutil.rmtree, destination.progress, ignore_errors=True)
