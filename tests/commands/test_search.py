import csv
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from processes import RA, wait_for
from support import QUICK, ROOT, TINY_MODEL

from ra_blocks import NetworkSpec, Result, cost, load_model
from ra_blocks.evaluation.result import protocol_of
from ra_blocks.search import Space, nares_space, open_table

TRAINING = [
    setting for setting in QUICK if setting not in TINY_MODEL and not setting.startswith("eval.suite")
]


def log(folder="s"):
    return json.loads(Path(folder, "search.json").read_text())


def test_the_benchmark_writes_table_6_and_goes_on_from_its_runs(unsaved_figures, ra, small_table_file):
    command = ["search", f"table={small_table_file}", "queries=40", "output_dir=s"]
    ra(*command, "algorithm=random", "seeds=3")
    earlier = log()["runs"]
    out = ra(*command, "algorithm=random,evolution", "seeds=5").out
    runs, table = log()["runs"], open_table(small_table_file)
    assert runs[:3] == earlier and len(runs) == 10 and "synthetic" in out

    rows = {row["metric"]: row for row in csv.DictReader(Path("s/benchmark.csv").read_text().splitlines())}
    assert list(rows)[:4] == ["val_clean", "val_pgd20 †", "val_cw40", "test_clean"]
    found = [table.query(run["best"]["vector"], "test_aa_compact") for run in runs[:5]]
    assert float(rows["test_aa_compact"]["random mean"]) == pytest.approx(100 * sum(found) / 5)
    assert float(rows["val_pgd20 †"]["optimum"]) == pytest.approx(100 * table.columns["val_pgd20"].max())
    best = max(runs, key=lambda run: run["metrics"]["val_pgd20"])["best"]["vector"]
    assert NetworkSpec.load("s/best.json") == nares_space().spec(best)

    ra(*command, "objective=val_clean", fails="holds a search with another objective")
    assert "synthetic" in ra("report", "s").out
    figures = {path.stem for path in Path("s/report/figures").iterdir()}
    assert figures >= {"search", "accuracy-by-cost", "boxes-params", "spearman-stability", "best-epochs"}


def test_the_authors_local_search_within_a_subspace(ra, small_table_file):
    options = ["algorithm=local", "+options.accept=different", "+within.D=[5,7,9,11]", "queries=20"]
    ra("search", f"table={small_table_file}", *options, "output_dir=s")
    assert 4 not in log()["runs"][0]["best"]["vector"][::2]
    ra("search", f"table={small_table_file}", *options[:2], "queries=20", "output_dir=s", fails="another")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["objective=test_clean"], "is a test metric"),
        (["algoritm=gp"], "Did you mean 'algorithm'"),
        (["algorithm=banana"], "Did you mean 'bananas'"),
        (["+options.size=3"], "gp has no option 'size'"),
        (["algorithm=random,gp"], "runs one algorithm"),
        (["seeds=3"], "is for a search with table="),
        (["table=x.jsonl", "method=trades"], "is for a search without table="),
        (["table=x.jsonl"], "does not exist"),
        (["eval.split=test"], "scores on val"),
        (["optimizer.lr=fast"], "optimizer.lr must be a number"),
        (["model.activation=relu"], "would be ignored, since space=ra varies that"),
        (["norm=L2"], "eps"),
        (["table=x.jsonl", "seeds=1000000000"], "seeds must be"),
        (["space=none.yaml"], "neither ra, edge, nares nor"),
    ],
)
def test_bad_settings_write_nothing(ra, settings, message):
    ra("search", *settings, fails=message)
    assert not Path("runs").exists()


def test_the_trials_survive_a_kill_and_the_best_trains(unsaved_figures, ra):
    command = ["search", *TRAINING, "method=fast_at", "params=12K", "queries=6", "eval.samples=4"]
    process = subprocess.Popen([RA, *command, "output_dir=s"], stdout=subprocess.DEVNULL)
    wait_for(lambda: Path("s/trials/003/config.yaml").exists() or process.poll() is not None)
    assert process.poll() is None
    os.kill(process.pid, signal.SIGKILL)
    process.wait()
    before = {path: path.stat().st_mtime_ns for path in Path("s").glob("trials/*/result.json")}
    assert 2 <= len(before) < 6

    ra(*command, "output_dir=s")
    trials = log()["trials"]
    assert {path: path.stat().st_mtime_ns for path in before} == before
    assert len({str(trial["vector"]) for trial in trials}) == len(list(Path("s/trials").iterdir())) == 6
    for trial in trials:
        result = Result.load(f"s/{trial['folder']}/result.json")
        assert (result.context["split"], result.suite, result.robust_accuracy) == (
            "val",
            "fast",
            trial["value"],
        )

    best = NetworkSpec.load("s/best.json")
    assert cost(best).params == max(trials, key=lambda trial: trial["value"])["params"] <= 12_000
    ra(
        "train",
        *TRAINING,
        "eval.suite=pgd",
        "method=fast_at",
        "model=spec",
        "model.path=s/best.json",
        "output_dir=best",
    )
    assert load_model("best").spec == best

    table = open_table("s")
    assert sorted(table.columns["val_fast"]) == sorted(trial["value"] for trial in trials)
    assert len(table.curve(1, "val_robust")) == 1 and not any(m.startswith("test") for m in table.columns)
    assert "did best, with val_fast" in ra("report", "s").out
    ra(*command, "seed=1", "output_dir=s", fails="holds a search with another")


def test_a_failed_trial_is_logged_and_weak_ones_stop_early(ra):
    Path("broken_part.py").write_text(
        "import ra_blocks, torch\nra_blocks.register_activation('nan', lambda: torch.nn.Threshold(1e9, "
        "torch.nan))"
    )
    Path("space.yaml").write_text(
        "base: ra_wrn_tiny\nchoices:\n  stages: [1]\n  width1: [1, 2, 12, 16]\n  activation: [nan, relu, "
        "silu]"
    )
    training = [
        "method=natural",
        "eps=0.01",
        "validation.steps=1",
        "data.train_size=400",
        "data.batch_size=32",
    ]
    command = [
        "search",
        *training,
        "trainer.max_epochs=3",
        "eval.suite=pgd",
        "eval.samples=20",
        "imports=[broken_part]",
    ]
    out = ra(*command, "space=space.yaml", "algorithm=random", "prune=true", "output_dir=s")
    by_status = {
        s: [t for t in log()["trials"] if t["status"] == s] for s in ("finished", "stopped", "failed")
    }
    assert [trial["vector"][2] for trial in by_status["failed"]] == [
        "nan"
    ] * 4 and "loss became nan" in out.err
    assert by_status["stopped"] and all(trial["epochs"] < 3 for trial in by_status["stopped"])
    assert {trial["epochs"] for trial in by_status["finished"]} == {3}
    front = {int(row["trial"]) for row in csv.DictReader(Path("s/front.csv").read_text().splitlines())}
    assert front and front <= {trial["number"] for trial in by_status["finished"]}


def test_a_trial_that_cannot_be_written_is_not_spent(ra):
    command = ["search", "method=natural", *QUICK[2:], "params=20K", "algorithm=random", "output_dir=s"]
    ra(*command, "queries=1")
    Path("s/trials/002").touch()
    ra(*command, "queries=2", fails="002")
    Path("s/trials/002").unlink()
    ra(*command, "queries=2")
    assert [trial["status"] for trial in log()["trials"]] == ["finished"] * 2


def test_trials_that_a_weaker_attack_scored_are_never_ranked_with_new_ones(ra):
    shutil.copytree(ROOT / "tests/compatibility/0.1", ".", dirs_exist_ok=True)
    typed = json.loads(Path("expected.json").read_text())["search"]
    shutil.copytree("run/checkpoints", "search/trials/001/checkpoints", dirs_exist_ok=True)
    lent, file = json.loads(Path("run/result.json").read_text()), Path("search/trials/001/result.json")
    stored = json.loads(file.read_text())  # The trial borrows the run's weights, and so their checksum.
    stored["protocol"]["weights_sha256"] = lent["protocol"]["weights_sha256"]
    file.write_text(json.dumps(stored))
    before = log("search")["trials"]
    ra("search", *typed, "queries=2")
    assert log("search")["trials"] == before
    ra("search", *typed, "queries=3")
    first, second, third = log("search")["trials"]
    again = Result.load("search/trials/001/evaluations/fast-val.json")
    assert (again.outdated, again.robust_accuracy) == (None, first["value"])
    assert protocol_of(again) == protocol_of(Result.load("search/trials/003/result.json"))
    assert open_table("search").query(1, "val_fast") == first["value"]
    assert second["status"] == "outdated"  # It has no checkpoint.
    best = max(first, third, key=lambda trial: trial["value"])
    assert cost(NetworkSpec.load("search/best.json")).params == best["params"]


def test_a_suspect_trial_is_never_the_best(ra):
    shutil.copytree(ROOT / "tests/compatibility/0.2", ".", dirs_exist_ok=True)
    typed = json.loads(Path("expected.json").read_text())["search"]
    best = max(log("search")["trials"], key=lambda trial: trial["value"])
    result = Result.load(file := f"search/{best['folder']}/result.json")
    result.warnings.append("No gradient.")
    result.warning_codes["No gradient."] = "vanishing_gradients"
    result.save(file)
    table = open_table("search")
    (row,) = np.flatnonzero(table.columns["suspect"] == 1)
    assert len(table) == 2 and table.columns["params"][row] == best["params"]
    assert np.isnan(table.columns["val_fast"][row]) and table.columns["val_clean"][row] > 0
    ra("search", "table=search", "algorithm=random", "seeds=4", "output_dir=again")
    assert {run["best"]["id"] for run in log("again")["runs"]} == {table.ids[1 - row]}
    assert cost(NetworkSpec.load("again/best.json")).params != best["params"]
    ra("search", *typed, "queries=2")
    assert log("search")["trials"][best["number"] - 1]["status"] == "suspect"
    assert cost(NetworkSpec.load("search/best.json")).params != best["params"]


def test_designs_that_are_one_network_are_trained_once(ra, monkeypatch):
    def space(base, **_):
        return Space({"width": [8, 9, 10, 11]}, lambda v: base.replace(depths=[1], widths=[v[0] // 2 * 2]))

    monkeypatch.setattr("lightning_modules.jobs.search_live.edge_space", space)
    for _ in range(2):
        ra(
            "search",
            "method=natural",
            *QUICK[2:],
            "space=edge",
            "algorithm=random",
            "queries=3",
            "output_dir=s",
        )
        assert sorted(trial["vector"][0] // 2 for trial in log()["trials"]) == [4, 5]


@pytest.mark.parametrize(("typed", "steps"), [([], 250), (["trainer.max_epochs=2"], -1)])
def test_the_sprints_trials_are_short_unless_a_length_is_typed(ra, typed, steps):
    small = ["data=digits", "data.batch_size=4", "trainer.limit_val_batches=1", "eval.samples=4", "eps=0.01"]
    space = "base: ra_wrn_tiny\nchoices: {depths: [[1, 1]], widths: [[4, 4]], activation: [relu, silu]}"
    Path("space.yaml").write_text(space)
    small += ["trainer.limit_train_batches=2"] * bool(typed)
    ran = ra("search", "experiment=sprint", "space=space.yaml", "queries=1", *small, *typed, "output_dir=s")
    assert log()["settings"]["training"]["trainer.max_steps"] == steps
    assert "max_steps" not in ran.out.partition("Train and test the best")[2]
