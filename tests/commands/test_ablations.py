import json
import re
from pathlib import Path

import pytest
import torch
from configs import jobs_of
from support import PAPERS, ROOT, TINY, cifar_files, missing_files, write_files

from lightning_modules.jobs.build import build
from lightning_modules.jobs.compose import expand_ablation, load_config
from lightning_modules.jobs.config import TrainConfig
from lightning_modules.jobs.networks import variants
from lightning_modules.jobs.overrides import Command, first_job, only, without
from ra_blocks import InputError, cost, get_spec, load_model
from ra_blocks.design.variants import across_wd_ratios

NETWORKS = {
    "activations": 13,
    "depth_width": 49,
    "methods": 6,
    "nares_last_stage": 25,
    "nares_split": 64,
    "networks": 22,
    "roadmap": 21,
    "se_ratio": 7,
    "stems": 9,
}
BRIEF = ["scale=laptop", "seed=0", "trainer.max_steps=1", "data.batch_size=8", "data.val_size=10"]
BRIEF += ["validation.steps=1", "eval.samples=3", "eval.suite=pgd"]


@pytest.mark.parametrize("name", NETWORKS)
def test_the_papers_scale_has_the_papers_rows(name):
    assert len(jobs_of(f"ablation={name}")) == NETWORKS[name]


@pytest.mark.parametrize("name", ["resnet50", "wrn10_1"])
def test_sampled_networks_share_a_budget_and_span_the_range(name):
    sizes = [cost(spec) for spec in list(across_wd_ratios(get_spec(name), 10).values())[1:]]
    assert all(abs(size.params / cost(name).params - 1) <= 0.03 for size in sizes)
    ratios = [size.wd_ratio for size in sizes]
    assert ratios == sorted(set(ratios)) and ratios[0] < 4 and ratios[-1] > 20
    assert sum(7.5 <= ratio <= 13.5 for ratio in ratios) >= 2


@pytest.mark.parametrize("name", [name for name in NETWORKS if not name.startswith("nares")])
def test_every_job_of_a_named_sweep_builds(name):
    composed, data = {}, None
    for overrides in jobs_of(f"ablation={name}", *BRIEF).values():
        if (shared := tuple(without(overrides, "variant"))) not in composed:
            composed[shared] = load_config("train", shared)
        variant = dict(override.split("=") for override in only(overrides, "variant"))
        job = build(TrainConfig.of(composed[shared] | variant, Command("train")), run_data=data)
        data = job.run_data
        job.model(job.data.train_split[torch.arange(2)]).sum().backward()
        assert all(parameter.grad.isfinite().all() for parameter in job.model.parameters())


@pytest.mark.parametrize("name", ["nares_last_stage", "nares_split"])
def test_a_named_sweep_runs_and_reports(unsaved_figures, ra, name):
    fewer = "model.vector=[1,2,1,2,1,2],[1,2,1,2,3,2],[1,2,1,2,1,4]"
    brief = [word for word in BRIEF if name != "nares_split" or "val_size" not in word]
    ra("train", "-m", f"ablation={name}", *brief, fewer, "trainer.limit_val_batches=1", "output_dir=s")
    jobs = json.loads(Path("s/sweep.json").read_text())["jobs"]
    assert sorted(jobs) == sorted(path.parent.name for path in Path("s").glob("*/result.json"))
    out = ra("report", "s").out
    assert f"over {len(jobs)} settings" in out and "Left out" not in out
    (row,) = [row for row in PAPERS if f"ablation={name}" in row]
    assert missing_files(row, "s/report") == []


def test_networks_that_round_alike_are_flagged_before_and_after(unsaved_figures, ra):
    command = [
        "train",
        "-m",
        "ablation=se_ratio",
        *BRIEF,
        "model.widths=[8,16,32]",
        "variant=r4,r32,r64",
        "output_dir=s",
    ]
    out = ra(*command, "--dry-run").out
    assert "3 job(s), about 0:00:" in out and "same network: variant=r32; variant=r64" in out
    assert not Path("s").exists()
    ra(*command)
    assert f"{cost(load_model('s/variant=r4').spec).params:,}" in out
    assert "same network: r32; r64." in ra("report", "s").out
    assert not Path("s/report/figures/boxes-params.pdf").exists()


def test_a_dry_run_at_the_papers_scale_needs_no_data(ra):
    assert (
        "25,557,032" in ra("train", "ablation=roadmap", "variant=baseline", "data.size=64", "--dry-run").out
    )


def test_a_sweep_over_the_papers_recipes_takes_a_data_folder(unsaved_figures, ra):
    root = write_files(Path("cifar"), cifar_files(10, "binary"))
    ra(
        "train",
        "-m",
        "ablation=methods",
        f"data.root={root}",
        "model=ra_resnet_tiny",
        *BRIEF[2:],
        "output_dir=s",
    )
    assert "What varied: method, over 3 settings" in ra("report", "s").out


def test_an_ablation_of_your_own(ra):
    Path("mine/ablation").mkdir(parents=True)
    Path("mine/ablation/pad.yaml").write_text(
        "name: pad\nvariants: {a: {}, b: {padding: symmetric}}\npaper: ['seed=0,1']"
    )
    assert list(jobs_of("ablation=pad", "seed=3", config_dir="mine")) == ["variant=a", "variant=b"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["ablation=stem"], "Did you mean 'stems'"),
        (["ablation=stems"], "a sweep of 9 jobs. Add -m"),
        (["ablation=stems", "scale=small"], "Choose from: paper, laptop"),
        (["scale=laptop"], "Add ablation=NAME"),
        (["variant=r4"], "needs an ablation"),
        (["ablation=se_ratio", "scale=laptop", "seed=0", "variant=r5"], "Unknown variant 'r5'"),
        (["-m", "ablation=stems", "model=timm"], "has no spec to vary"),
    ],
)
def test_bad_settings(ra, settings, message):
    ra("train", *settings, fails=message)


def test_an_option_that_a_block_lacks_names_the_block():
    with pytest.raises(InputError, match=r"block 'basic'.*block_args\.kernel"):
        TINY.replace(block_args={"kernel": 3})


def test_the_manuals_ablation_sets_the_default_block_beside_the_variants(monkeypatch):
    """Its command is in a `shell` block, so that test_manual.py does not train its jobs."""
    page = (ROOT / "docs/extending.md").read_text()
    for name, content in re.findall(r"Save this as `([^`]+)`:\n\n```\w+\n(.*?)```", page, re.DOTALL):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)
    monkeypatch.syspath_prepend(".")
    typed = re.search(r"```shell\nra train -m --config-dir conf (.*)\n", page)[1].split()
    overrides = expand_ablation(typed, "conf", multirun=True)
    assert overrides[-1] == "variant=baseline,kernel3,kernel5"
    values = load_config("train", first_job(overrides), "conf")
    specs = variants(values["ablation"], TINY).values()
    assert [(spec.block, spec.block_args.get("kernel")) for spec in specs] == [
        ("basic", None),
        ("depthwise", 3),
        ("depthwise", 5),
    ]
