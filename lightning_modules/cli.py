"""The `ra` command. Nothing heavy is imported until a subcommand runs, so that `--help` is quick.

The docstring of a subcommand's function is its help.
"""

import argparse
import difflib
import gc
import inspect
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_modules.jobs.overrides import Command

_REPORT_KEYS = (
    "baseline",
    "names",
    "settings",
    "columns",
    "within",
    "latency",
    "gradients",
    "device",
    "imports",
    "output_dir",
)


def _design(options: argparse.Namespace) -> None:
    """Size a network, check it against the paper's principles, and write its spec.

    Start from one of:
      model=NAME or spec=FILE      a network as it is; NAME can be any of timm's or torchvision's
      file=FILE.py                 the module that the file's build() returns; function= names another
      robustify=NAME or FILE       a Ra network of the same size, by match=params or match=macs;
                                   roadmap=true shows each step towards it
      params=26M and/or macs=4.1G  a Ra network of this size; stages= and block= shape it

    Further keys:
      model.FIELD=VALUE            set a field of the spec
      multiple=8                   round the widths to a multiple of this
      baseline=NAME                the network to compare with
      imports=MODULE               a module that registers your own parts
      output=FILE                  where to write the spec; specs/NAME.json by default

    examples:
      ra design model=ra_resnet50
      ra design model=convnext_tiny model.input_size=128
      ra design robustify=wrn28_10 match=macs multiple=8 output=mine.json
      ra design params=5M stages=3 model.num_classes=100
      ra train model=spec model.path=mine.json
    """
    from lightning_modules.jobs.design import KEYS, run_design

    run_design(*parse_settings(options.overrides, KEYS))


def _search(options: argparse.Namespace) -> None:
    """Search for a robust architecture, by training networks or in a table of results.

    Algorithms: gp (the default), random, local, evolution, bananas. Without table=, the search
    trains each network that it tries, and the keys of `ra train` set up that training. space= says
    which networks it may try: ra, nares or a YAML file.
    If a search is stopped, the same command continues it.

    examples:
      ra search experiment=digits_laptop params=30K queries=12 prune=true
      ra search space=mine.yaml data=folder data.root=DIR method=trades queries=40
      ra search table=nares download=true objective=val_cw40
      ra search table=cifar10.jsonl algorithm=random,local,evolution seeds=400
    """
    from lightning_modules.commands import run_search
    from lightning_modules.jobs.search import SearchConfig

    if options.cfg:
        _print_config(SearchConfig.of(_command(options)).model_dump())
    else:
        run_search(_command(options))


def _train(options: argparse.Namespace) -> None:
    """Train a network, and score its best checkpoint on the test split.

    Choose the parts with data=, model=, method=, optimizer=, schedule= and logger=, or a whole
    recipe with experiment=. Lightning callbacks go under callbacks. --cfg lists every key.
    If a run is stopped, the same command continues it.

    -m ablation=NAME runs a named sweep: activations, depth_width, methods, nares_last_stage,
    nares_split, networks, retrofit, roadmap, robust_resnet, se_ratio or stems. With scale=laptop,
    it runs on digits.

    examples:
      ra train data=digits method=sat eps=0.15
      ra train data=folder data.root=DIR model=ra_wrn28_10 method=trades eps=8/255 trainer.devices=2
      ra train experiment=sprint data.root=DIR
      ra train data=folder data.root=DIR data.size=32 model=timm model.name=resnet18.a1_in1k
      ra train -m model.activation=relu,silu seed=0,1,2 output_dir=SWEEP
      ra train -m ablation=roadmap scale=laptop --dry-run
    """
    from lightning_modules.commands import run_training
    from lightning_modules.jobs.defaults import first_values

    if options.cfg:
        _print_config(first_values(_command(options)))
    elif options.dry_run:
        from lightning_modules.jobs.dry_run import dry_run

        dry_run(_command(options))
    else:
        run_training(_command(options))


def _evaluate(options: argparse.Namespace) -> None:
    """Measure the robustness of a run, a sweep's runs, a weights file, or any model.

    Suites: fast (the default), curve, pgd, aa-compact, autoattack, nares, corruptions,
    transfer, torchattacks. A run supplies its own data, eps and seed.
    If an evaluation is stopped, the same command continues it.

    examples:
      ra eval checkpoint=RUN suite=autoattack trainer.devices=2
      ra eval -m checkpoint=SWEEP suite=autoattack eps=4/255,8/255
      ra eval checkpoint=RUN suite=curve save_adversarial=png
      ra eval checkpoint=RUN target=cat mask=patch.png eps=1
      ra eval checkpoint=RUN suite=corruptions corruptions.root=CIFAR-10-C
      ra eval checkpoint=ra_wrn70_16_cifar10.pt data=cifar10 data.root=DIR eps=8/255 samples=1000
      ra eval model=timm model.name=resnet18.a1_in1k data=imagenet data.root=DIR eps=4/255
      ra eval model=python model.file=mine.py data=folder data.root=DIR eps=0.5 norm=L2
    """
    from lightning_modules.jobs.evaluate import plan_evaluations, run_evaluations
    from lightning_modules.jobs.evaluate_inputs import compose_eval

    if options.cfg:
        first, *_ = plan_evaluations(_command(options)).values()
        _print_config(compose_eval(first))
    else:
        run_evaluations(_command(options))


def _report(options: argparse.Namespace) -> None:
    """Say what runs, sweeps, evaluations and searches show, in tables, figures and a page.

    Keys:
      baseline    the setting to compare with; by default the first
      names       new names, as in 'names={TRADES: Ours, method.beta: β}'
      settings    the settings to show, in order, as in 'settings=[silu,relu]'
      columns     the columns of tables/paper, in order, as in 'columns=[Clean,PGD-20 L2 0.5]'
      within      the swept keys that group the rows of tables/paper, as in within=method; within=[] for none
      latency     a batch size, to time each run's network with
      gradients   true, to draw input gradients and loss surfaces; it needs `ra eval save_adversarial=true`
      device      where those networks run; by default cpu
      imports     modules that register the networks' own parts, separated by commas
      output_dir  by default PATH/report, or runs/report for several paths

    examples:
      ra report SWEEP
      ra report SWEEP baseline=relu output_dir=paper/activations
      ra report SWEEP 'names={relu: ReLU, silu: SiLU}' 'settings=[silu,relu]' latency=64
      ra report RUN OTHER_RUN SEARCH cifar10.jsonl
    """
    from lightning_modules.jobs.sections import import_modules
    from lightning_modules.runtime.console import say, show_table
    from ra_blocks.core.errors import InputError
    from ra_blocks.report import write_report
    from ra_blocks.report.comparison import problem_lines
    from ra_blocks.report.writing import overview

    settings, fields = parse_settings(list(filter(_is_setting, options.overrides)), _REPORT_KEYS)
    paths = [argument for argument in options.overrides if not _is_setting(argument)]
    if fields or not paths:
        raise InputError("Name what to report, as in `ra report SWEEP`.")
    import_modules(settings.get("imports", ()))
    report = write_report(
        paths,
        settings.get("output_dir"),
        baseline=settings.get("baseline"),
        names=_collection(settings, "names", dict, "{old: new, other: newer}"),
        settings=_collection(settings, "settings", list, "[first,second]"),
        columns=_collection(settings, "columns", list, "[Clean,MACs]"),
        within=_keys(settings, "within"),
        latency=_scalar(settings.get("latency")),
        gradients=_scalar(settings.get("gradients", "false")),
        device=settings.get("device", "cpu"),
    )
    for section in report.sections:
        if not section.headline:
            continue
        say("\n".join([f"{section.headline}.", *section.sentences, ""]))
        for table in section.main_tables:
            show_table(table.header, table.rows)
            say(f"{table.caption}\n")
        for warning in section.warnings:
            say(f"Warning: {warning}")
    if paper := overview(report):
        say("\nThe table for a paper, as in tables/paper:\n")
        show_table(paper.header, paper.rows)
        say(f"{paper.caption}\n")
    for line in problem_lines(report.problems):
        say(line)
    say(f"Wrote {report.page}, with tables/ and figures/ beside it.")


def _export(options: argparse.Namespace) -> None:
    """Write a network with its measured results, as a timm hub folder or an ONNX file.

    Keys:
      checkpoint    a run, a checkpoint, a weights file or a name of timm's
      format        timm (the default), or onnx, which runs without PyTorch
      output_dir    by default exports/NAME, or exports/NAME.onnx; for ONNX, a folder or FILE.onnx
      imports       modules that register your own parts, separated by commas
      model.FIELD   what a published file does not state
      model=python  with model.file=FILE.py, your own network for format=onnx, as in `ra eval`

    examples:
      ra export checkpoint=RUN output_dir=my-model
      python -c "import ra_blocks, timm; timm.create_model('local-dir:my-model', pretrained=True)"
      ra export format=onnx checkpoint=RUN output_dir=my-model.onnx
      ra export format=onnx checkpoint=RUN model=python model.file=mine.py
    """
    from lightning_modules.jobs.overrides import key_of, only
    from lightning_modules.jobs.sections import import_modules
    from lightning_modules.runtime.console import say
    from ra_blocks import export_model
    from ra_blocks.core.errors import InputError
    from ra_blocks.records.export import is_onnx

    words = options.overrides
    named = [w for w in words if key_of(w).partition(".")[0] == "model"] if only(words, "model") else []
    others = [word for word in words if word not in named]
    settings, fields = parse_settings(others, ("checkpoint", "format", "output_dir", "imports"))
    if "checkpoint" not in settings:
        raise InputError("Name what to export, as in checkpoint=RUN.")
    import_modules(settings.get("imports", ()))
    source = Path(settings["checkpoint"]).expanduser()
    name = source.stem if source.is_file() else source.resolve().name
    if is_onnx(settings.get("format"), settings.get("output_dir", "")):
        from lightning_modules.jobs.export import run_onnx_export

        file = Path(settings.get("output_dir", f"exports/{name}.onnx"))
        return run_onnx_export(settings["checkpoint"], file, fields, named, others)
    if named:
        raise InputError(f"Only format=onnx builds the network. Add that, or leave {named[0]} out.")
    folder = Path(settings.get("output_dir", f"exports/{name}")).expanduser()
    results = export_model(source, folder, **fields)
    say(
        f"Wrote {folder}: config.json, model.safetensors, "
        f"and README.md with {len(results)} measured result(s)."
    )


COMMANDS = {
    "design": _design,
    "search": _search,
    "train": _train,
    "eval": _evaluate,
    "report": _report,
    "export": _export,
}


def _command(options: argparse.Namespace) -> "Command":
    from lightning_modules.jobs.overrides import Command

    return Command(options.name, options.overrides, options.config_dir, options.multirun)


def _print_config(config: dict[str, Any]) -> None:
    import yaml

    print(yaml.safe_dump(config, sort_keys=False, allow_unicode=True), end="")


def parse_settings(overrides: Sequence[str], keys: Sequence[str]) -> tuple[dict[str, str], dict[str, Any]]:
    """For commands without a Hydra config: their own settings as typed, and the `model.FIELD` values."""
    import yaml

    from ra_blocks.core.arguments import check_choice
    from ra_blocks.core.errors import InputError
    from ra_blocks.core.text import parse_value
    from ra_blocks.models.spec import FIELDS

    settings, fields = dict[str, str](), dict[str, Any]()
    for override in overrides:
        key, equals, value = override.lstrip("+").partition("=")
        if not equals or not value:
            raise InputError(f"Cannot read {override!r}. Write key=value.")
        if not key.startswith("model."):
            if key in FIELDS and key not in keys:
                raise InputError(f"Unknown key {key!r}. Did you mean 'model.{key}'?")
            settings[check_choice("key", key, keys)] = value
            continue
        field, _, option = key.removeprefix("model.").partition(".")
        try:
            if option and field in ("block_args", "stem_args"):
                fields[field] = fields.get(field, {}) | {option: parse_value(value)}
            else:
                fields[check_choice("spec field", key.removeprefix("model."), FIELDS)] = parse_value(value)
        except yaml.YAMLError:
            raise InputError(f"Cannot read the value in {override!r}.") from None
    return settings, fields


def _collection(settings: dict[str, str], key: str, kind: type, example: str) -> Any:
    """A list or mapping as typed. Its entries stay text, so that `1e-3` or `null` can name a setting."""
    import yaml

    from ra_blocks.core.errors import InputError

    if key not in settings:
        return None
    try:
        value = yaml.load(settings[key], yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        value = None
    if not isinstance(value, kind) or (isinstance(value, dict) and "" in value.values()):
        raise InputError(
            f"Cannot read {key}={settings[key]}. Write '{key}={example}', "
            "with double quotes around a name that has a comma, colon or bracket."
        )
    return value


def _keys(settings: dict[str, str], key: str) -> Any:
    """One config key as typed, or a list of them."""
    is_list = settings.get(key, "").startswith("[")
    return _collection(settings, key, list, "[method,eps]") if is_list else settings.get(key)


def _is_setting(argument: str) -> bool:
    """Whether it is `key=value`. The folders of runs have "=" in their names too, and those exist.

    `Path.exists` would raise for a value such as a long `names=`, which is too long to be a file's name.
    """
    key, equals, _ = argument.partition("=")
    return bool(equals) and key.isidentifier() and not os.path.exists(argument)  # noqa: PTH110


def _scalar(text: str | None) -> Any:
    """A whole number or a switch. Anything else stays text, for `write_report` to refuse by name."""
    if text is None:
        return None
    return int(text) if text.isdecimal() else {"true": True, "false": False}.get(text.lower(), text)


def parser_for(name: str) -> argparse.ArgumentParser:
    description, heading, examples = (inspect.getdoc(COMMANDS[name]) or "").partition("examples:")
    parser = argparse.ArgumentParser(
        f"ra {name}",
        description=description,
        epilog=heading + examples,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.set_defaults(name=name, multirun=False, cfg=None)
    parser.add_argument(
        "overrides", nargs="*", metavar="PATH | key=value" if name == "report" else "key=value"
    )
    if name in ("train", "eval"):
        parser.add_argument("--multirun", "-m", action="store_true", help="sweep over comma-separated values")
    if name == "train":
        parser.add_argument("--dry-run", action="store_true", help="list the jobs, sizes and estimated times")
    if name in ("train", "eval", "search"):
        parser.add_argument("--config-dir", "-cd", metavar="DIR", help="a folder with your own config groups")
        parser.add_argument(
            "--cfg",
            "-c",
            nargs="?",
            const="job",
            metavar="job",
            help="print every key with its value, and exit",
        )
    return parser


def parse_arguments(arguments: list[str]) -> argparse.Namespace:
    """A subcommand's options. Without a subcommand, it shows the help or the version, and exits."""
    if arguments and arguments[0] in COMMANDS:
        options = parser_for(arguments[0]).parse_intermixed_args(arguments[1:])
        if "=" in (options.cfg or ""):  # It takes Hydra's `job` as an optional word, and took an override.
            options.overrides.append(options.cfg)
        return options

    summaries = {name: (function.__doc__ or "").partition("\n")[0] for name, function in COMMANDS.items()}
    listing = "\n".join(f"  {name:<8}{summary}" for name, summary in summaries.items())
    parser = argparse.ArgumentParser(
        "ra",
        usage="ra COMMAND [key=value ...]",
        description=f"Design, train and evaluate robust image classifiers.\n\ncommands:\n{listing}",
        epilog="`ra COMMAND --help` has examples. A bare `ra train` needs no download.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    if arguments and not arguments[0].startswith("-"):
        close = difflib.get_close_matches(arguments[0], COMMANDS, n=1)
        parser.error(
            f"unknown command {arguments[0]!r}. "
            + (f"Did you mean {close[0]!r}?" if close else "See --help.")
        )
    if parser.parse_args(arguments).version:
        from importlib.metadata import version

        print(f"ra-blocks {version('ra-blocks')}")
    else:
        parser.print_help()
    parser.exit()


@contextmanager
def _first_imports() -> Iterator[None]:
    """Hide torch and timm from the garbage collector, which would walk all their objects again and again."""
    if "torch" in sys.modules or not gc.isenabled():  # The process is a caller's own.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0, 1 after an error, or 128 plus the signal that stopped the command."""
    options = parse_arguments(list(sys.argv[1:] if arguments is None else arguments))
    try:
        with _first_imports():
            from lightning_modules.runtime.console import report_error, set_up_output
            from lightning_modules.runtime.signals import Interrupted, interrupt, on_stop_signals
            from ra_blocks.core.devices import keep_freed_memory
            from ra_blocks.core.errors import memory_errors
    except KeyboardInterrupt:
        return 128 + signal.SIGINT

    keep_freed_memory()
    set_up_output()
    try:
        with on_stop_signals(interrupt), memory_errors("Choose a smaller model, or less data."):
            COMMANDS[options.name](options)
    except Interrupted as stop:
        print("Stopped. The same command goes on from what was saved.", file=sys.stderr)
        return 128 + stop.signal_number
    except Exception as error:
        report_error(error)
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and "LOCAL_WORLD_SIZE" in os.environ:
            from lightning_modules.runtime.processes import leave_at_once

            leave_at_once()
        return 1
    return 0
