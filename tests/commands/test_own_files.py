from pathlib import Path

import pytest
from support import (
    QUICK,
    class_folders,
    write_files,
)

from ra_blocks import load_model

EXPERIMENT = "# @package _global_\n\neps: 0.25\n"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (EXPERIMENT.replace("\n", "\r\n").encode(), None),
        (EXPERIMENT.encode("utf-8-sig"), "byte-order mark"),
        (EXPERIMENT.encode("utf-16"), "byte-order mark"),
        (f"{EXPERIMENT}# é".encode("latin-1"), "not UTF-8"),
        (b"eps: 0.25", "needs `# @package _global_`"),
        (EXPERIMENT.replace("eps", "epss").encode(), "Did you mean 'eps'"),
    ],
)
def test_config_files_as_people_save_them(ra, data, message):
    write_files(Path("my conf, é=1"), {"experiment/mine.yaml": data})
    out = ra(
        "train",
        "--config-dir",
        "my conf, é=1",
        "experiment=mine",
        *([] if message else ["--cfg"]),
        fails=message,
    ).out
    assert message or "\neps: 0.25\n" in out


@pytest.mark.slow
def test_awkward_paths_through_every_command(ra):
    top = Path("é, a=b $x")
    class_folders(top / "data")
    settings = [s for s in QUICK if not s.startswith(("data.", "model."))] + [
        "data=folder",
        f"data.root={top}/data",
    ]
    (top / "space.yaml").write_text("choices: {stages: [1], width1: [2, 4]}")
    ra("search", *settings, f"space={top}/space.yaml", "queries=1", f"output_dir={top}/search")
    ra(
        "train",
        "-m",
        *settings,
        "model=spec",
        f"model.path={top}/search/best.json",
        "seed=0,1",
        f"output_dir={top}/sweep",
    )
    ra("export", f"checkpoint={top}/sweep/seed=1", f"output_dir={top}/export")
    assert "Left out" not in ra("report", top / "sweep/seed=0", top / "sweep", f"output_dir={top}/report").out
    assert load_model(top / "export").spec.depths == (1,) and (top / "report/index.html").exists()
