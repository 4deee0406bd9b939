import errno
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from report_support import NAMES, rows
from support import QUICK

from ra_blocks import InputError, Result
from ra_blocks.report import write_report

LONG = "activation=squeeze_and_excitation, trainer.accumulate_grad_batches=0.125"
LINES_OF_EACH_PIECE = """cell => [...cell.childNodes].filter(node => node.data).map(node => {
    const range = new Range();
    range.setStart(node, node.data.search(/\\S/)), range.setEnd(node, node.length);
    return [node.data, range.getClientRects().length];
})"""


def test_the_answer_and_its_tables(ra, stage, no_figures):
    for seed, luck in enumerate((-0.025, 0, 0.025)):
        for name, accuracy in (("good", 0.8), ("baseline", 0.5), ("same", 0.5)):
            stage(name, seed, accuracy + luck)
    out = ra("report", "sweep").out
    assert out.startswith(
        "“good” did best, and beats “baseline” by more than the noise.\nWhat varied: variant,"
    )
    good = rows("results")[0]
    assert [float(good[key]) for key in ("seeds", "fast % mean", "fast % sd")] == pytest.approx([3, 80, 2.5])
    assert [(row["setting"], row["verdict"]) for row in rows("differences")] == [
        ("good", "better"),
        ("same", "within the noise"),
    ]
    ra("report", "sweep", "sweep/00", "baseline=good", "output_dir=other")
    assert [float(row["difference"]) for row in rows("differences", "other")] == pytest.approx([-30, -30])
    assert rows("results", "other")[0]["seeds"] == "3"
    ra("report", "sweep", "baseline=god", fails="Did you mean 'good'")


def test_one_seed_a_copied_run_and_a_confounded_key(ra, stage, no_figures):
    shutil.copytree(stage("a", accuracy=0.9), "sweep/copy")
    stage("b", collapse={"drop": 0.5})
    out = ra("report", "sweep").out
    assert "“a” did best, but training noise is unknown" in out and "along with it: collapse.drop" in out


def test_a_seed_counts_once_unless_a_speed_setting_is_what_varied(ra, stage, no_figures):
    stage("a"), stage("a", accuracy=0.6)
    assert "has the same seed" in ra("report", "sweep").out and rows("results")[0]["seeds"] == "1"
    stage("a", speed={"channels_last": "auto", "compile": True})
    assert "What varied: speed.compile, over 2 settings" in ra("report", "sweep").out


def test_seeds_share_their_sample_and_edited_code_is_another_network(ra, no_figures):
    for width in (4, 5):
        layers = f"nn.Flatten(), nn.Linear(64, {width}), nn.Linear({width}, 10)"
        Path("net.py").write_text(f"from torch import nn\ndef build(): return nn.Sequential({layers})")
        ra(
            "train",
            "-m",
            *QUICK[2:],
            "model=python",
            "model.file=net.py",
            "seed=0,1",
            f"output_dir=sweep/{width}",
        )
    assert "over 2 settings with 2 seeds each" in ra("report", "sweep").out


def test_protocols_never_share_a_table_and_stale_ones_go(ra, stage, no_figures):
    stage("a"), stage("b")
    other = stage("c", accuracy=0.9, eps=0.01)
    ra("report", "sweep")
    assert [[row["setting"] for row in rows(name)] for name in ("results", "results-fast-linf-0.01")] == [
        ["a", "b"],
        ["c"],
    ]
    shutil.rmtree(other)
    ra("report", "sweep")
    assert not Path("sweep/report/tables/results-fast-linf-0.01.csv").exists()


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:500],
        lambda text: "[]",
        lambda text: text.replace('"format_version": 1', '"format_version": 2'),
        lambda text: text.replace('"training"', '"x"'),
        lambda text: text.replace('"images_sha256"', '"x"'),
        lambda text: text.replace('"params": 5000', '"params": "many"'),
    ],
)
def test_nothing_is_dropped_in_silence(ra, stage, no_figures, damage):
    stage("whole")
    damaged, unfinished, failed = (stage(name) / "result.json" for name in "abc")
    damaged.write_text(damage(damaged.read_text()))
    for result in (unfinished, failed):
        result.rename(result.with_name(".lock"))
    failed.with_name("failure.json").write_text('{"format_version": 1, "message": "out of memory"}')
    Path("sweep/sweep.json").write_text('{"format_version": 1, "jobs": ["00", "never"]}')
    assert "out of memory" in ra("report", "sweep").out
    assert [row["setting"] for row in rows("results")] == ["whole"]
    assert {row["job or record"]: row["state"] for row in rows("left-out")} == {
        "sweep/never": "not started",
        str(damaged): "damaged",
        "sweep/02": "unfinished",
        "sweep/03": "failed",
    }


def test_bad_paths(ra, stage):
    Path("empty/tables").mkdir(parents=True)
    ra("report", fails="Name what to report")
    ra("report", "nowhere", fails="nowhere does not exist")
    ra("report", "empty", fails="no run, evaluation or search in empty")
    ra("report", stage("a"), "output_dir=empty", fails="of its own")
    Path("file").touch()
    for output_dir in ("file", "file/below"):
        with pytest.raises(InputError, match=r"file is a file.*Choose another output_dir"):
            write_report("sweep", output_dir)
    with pytest.raises(InputError, match="paths is empty"):
        write_report([])
    with pytest.raises(InputError, match=r"paths must be Results or paths, unlike 0\.5"):
        write_report([Result.load("sweep/00/result.json"), 0.5])
    with pytest.raises(InputError, match="name too long"):
        write_report("x" * 300)


def test_a_folder_that_cannot_be_listed_is_left_out(stage, no_figures, monkeypatch):
    stage("a")
    locked, iterdir = stage("b"), Path.iterdir

    def refuse(path):  # Permissions would not stop root.
        if path == locked:
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return iterdir(path)

    monkeypatch.setattr(Path, "iterdir", refuse)
    assert write_report("sweep").problems == [(locked, "damaged", f"{locked}: Permission denied.")]
    assert [row["setting"] for row in rows("results")] == ["a"]


def test_later_evaluations_bring_budgets_and_attacked_images(ra, finished_run, unsaved_figures):
    run = shutil.copytree(finished_run, "run")
    settings = ["suite=pgd", "eps=0.2", "samples=30"]
    ra("eval", f"checkpoint={run}", *settings, "budgets=[0.1]", "save_adversarial=true")
    ra("eval", f"checkpoint={run}/checkpoints/last.ckpt", "suite=pgd", "samples=20", "output_dir=apart")
    report = write_report([run, "apart"], "out")
    assert not report.problems and len(report.sections) == 3
    assert "training" in {picture.name for picture in report.sections[0].pictures}
    assert [picture.name for picture in report.sections[1].pictures] == ["budgets", "classes", "attacked"]
    assert report.sections[1].provenance[0][1].startswith("ra eval checkpoint=run")


@pytest.fixture(scope="module")
def awkward_report(stage, tmp_path_factory):
    sweep = tmp_path_factory.mktemp("awkward") / "sweep"
    for index, name in enumerate(NAMES):
        for seed in (0, 1):
            stage(name, seed, [0.5, 0.9, 0.05, 0.3, 0.7][index] + seed / 40, under=sweep)
    report = write_report(sweep)
    assert not report.problems
    return report


@pytest.fixture
def awkward(awkward_report):
    """A report of settings with awkward names, which is drawn once. Do not change its files."""
    Path("sweep").symlink_to(awkward_report.page.parent.parent)
    return awkward_report


def test_names_stay_text_in_the_files(awkward):
    assert [row["setting"] for row in rows("results")] == [NAMES[0], "'=1+1", *NAMES[2:]]
    assert float(rows("differences")[1]["difference"]) < 0
    markdown, latex = (Path(f"sweep/report/tables/results.{end}").read_text() for end in ("md", "tex"))
    assert "<" not in markdown and r"| a\_b &#38; 5% |" in markdown
    assert r"\begin{table*}" in latex  # In one column, it would shrink until it cannot be read.
    assert r"a\_b \& 5\% &" in latex and r"\$x\$ &" in latex
    drawn = {picture.name for picture in awkward.sections[0].pictures}
    assert drawn == {
        "differences",
        "wd-ratio",
        "error-distributions",
        "params",
        "training",
        "training-loss",
        "classes",
    }


@pytest.mark.extended
@pytest.mark.skipif(
    not all(map(shutil.which, ("pdflatex", "pdftotext"))), reason="needs pdflatex and pdftotext"
)
def test_names_stay_text_in_print(awkward):
    document = r"\documentclass{article}\usepackage{booktabs}\begin{document}%s\end{document}"
    Path("paper.tex").write_text(
        document % "".join(p.read_text() for p in Path("sweep/report").glob("tables/*.tex"))
    )
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], check=True, capture_output=True)
    for pdf in ("paper.pdf", "sweep/report/figures/classes.pdf", "sweep/report/figures/params.pdf"):
        text = subprocess.check_output(["pdftotext", pdf, "-"], text=True)
        assert all(part in text for part in ("<script>", "=1+1", "& 5%", "$x$"))


@pytest.mark.extended
def test_the_page_in_a_browser(awkward, no_figures):
    from playwright.sync_api import sync_playwright

    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not (program := os.environ.get("RA_BLOCKS_BROWSER", program)):
        pytest.skip("needs Chromium: install it, or name it in RA_BLOCKS_BROWSER")
    address, events = awkward.page.resolve().as_uri(), []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program).new_page()
        for event in ("console", "pageerror", "dialog", "request"):
            page.on(event, lambda happened: events.append(getattr(happened, "url", happened)))
        page.goto(address)
        assert page.inner_text("h1").startswith("“=1+1” did best") and page.locator("script").count() == 1
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")

        def sort_by(title):
            page.locator("table.results th", has_text=title).click()
            return page.locator("table.results td:first-child").all_inner_texts()

        best_first = [NAMES[i] for i in (1, 4, 0, 3, 2)]
        assert sort_by("fast %") == best_first and sort_by("fast %") == best_first[::-1]
        assert sort_by("parameters") == best_first
        named = page.locator("samp").all_inner_texts()
        assert {"tables/results", "figures/classes"} <= set(named)
        assert all(Path(f"sweep/report/{stem}.csv").is_file() for stem in named)
        page.click("details.provenance summary")
        for width in (360, 1400):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.locator("img").first.bounding_box()["width"] > 300
        page.set_viewport_size({"width": 360, "height": 800})
        page.goto(long_names := write_report({LONG: "sweep/00"}, "long").page.resolve().as_uri())
        pieces = page.locator("table.results td").first.evaluate(LINES_OF_EACH_PIECE)
        assert "".join(text for text, _ in pieces) == LONG and {lines for _, lines in pieces} == {1}
        assert page.locator("table.results td").first.bounding_box()["width"] < 220
    assert [event for event in events if not str(event).startswith("data:")] == [address, long_names]
