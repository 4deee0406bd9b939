import re
import shutil
import sys
import tomllib
import zipfile

import pytest
from packaging.requirements import Requirement
from packaging.version import Version
from processes import run_process
from support import LEARNS, QUICK, ROOT

WATCH_IMPORT = """import logging, os, random, sys, warnings
import numpy, PIL.Image, timm, torch, torchvision, yaml

def state():
    modules = {name: dict(vars(module)) for name, module in list(sys.modules.items()) if module}
    streams = random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    return modules, (dict(os.environ), warnings.filters[:], logging.root.handlers[:], sys.path[:], streams)

modules, settings = state()
import ra_blocks
now, settings_now = state()
print([f"{m}.{n}" for m in modules for n, v in modules[m].items() if now[m].get(n) is not v])
print(settings == settings_now)
print({"lightning", "hydra", "omegaconf"} & set(sys.modules), timm.is_model("ra_resnet50"))"""


def test_importing_ra_blocks_only_registers_with_timm(tmp_path, cold):
    assert run_process(sys.executable, "-c", WATCH_IMPORT, cwd=tmp_path).stdout == "[]\nTrue\nset() True\n"


def test_timm_imports_the_same_whoever_comes_first(tmp_path, cold):
    script = "import {}, timm.utils.summary as s; print(type(vars(s).get('wandb')))"
    first, alone = (
        run_process(sys.executable, "-c", script.format(m), cwd=tmp_path) for m in ("ra_blocks", "os")
    )
    assert first.stdout == alone.stdout


@pytest.mark.parametrize("command", [[], ["train"], ["eval"], ["design"], ["export"], ["search"], ["report"]])
def test_help_needs_no_torch(tmp_path, command, cold):
    done = run_process(
        sys.executable, "-X", "importtime", "-m", "lightning_modules", *command, "--help", cwd=tmp_path
    )
    assert "ra train" in done.stdout or "examples:" in done.stdout
    assert "torch" not in done.stderr


@pytest.mark.extended
def test_the_wheel_holds_two_packages_and_trains_elsewhere(tmp_path, cold):
    source = shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "runs", "*.egg-info", "build")
    )
    run_process(sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, cwd=source)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall("site")
        names = set(wheel.namelist())
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {
        "ra_blocks",
        "lightning_modules",
    }
    configs = {
        f"lightning_modules/{path.relative_to(ROOT).as_posix()}" for path in ROOT.glob("conf/**/*.yaml")
    }
    assert (
        configs
        | {"ra_blocks/py.typed", "lightning_modules/py.typed", "ra_blocks/records/model_card.md.jinja"}
        | {f"ra_blocks/report/page.{end}" for end in ("html.jinja", "css", "js")}
        | {path.relative_to(ROOT).as_posix() for path in ROOT.glob("ra_blocks/pretrained/*/*")}
        <= names
    )

    script = f"""import sys, lightning_modules.cli as cli, lightning_modules.conf as conf
assert "site" in cli.__file__ and "site" in conf.__file__
sys.exit(cli.main(["train", *{LEARNS}]))"""
    done = run_process(sys.executable, "-c", script, cwd=tmp_path, env={"PYTHONPATH": str(tmp_path / "site")})
    assert done.stderr == "" and len(list(tmp_path.glob("runs/*/result.json"))) == 1


def test_the_demo(tmp_path):
    done = run_process(sys.executable, ROOT / "docs/demo.py", *QUICK, "eval.suite=fast", cwd=tmp_path)
    assert (
        re.search(r"under fast +[\d.]+% +[\d.]+%", done.stdout)
        and (tmp_path / "runs/demo/digits.png").is_file()
    )


def test_the_constraints_are_the_lower_bounds():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    wanted = [
        requirement
        for name in ("onnx", "optuna", "parquet", "slurm", "tensorboard")
        for requirement in extras[name]
    ]
    declared = map(Requirement, [*project["dependencies"], *wanted])
    lines = (ROOT / "constraints-floors.txt").read_text().splitlines()
    pinned = map(Requirement, (line for line in lines if not line.startswith("#")))

    def floors(requirements):
        return {r.name: min(Version(bound.version) for bound in r.specifier) for r in requirements}

    assert floors(declared) == floors(pinned)
