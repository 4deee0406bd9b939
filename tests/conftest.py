import functools
import gc
import http.server
import logging
import os
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace

from ra_blocks.search import write_synthetic_table

os.environ |= {"OMP_NUM_THREADS": "1", "WANDB_ERROR_REPORTING": "false"}

import pytest
import torch
import torch.nn.functional as F
from support import QUICK, ROOT, smooth_mlp

from lightning_modules.cli import main
from lightning_modules.data import read_digits

torch.set_num_threads(1)  # A pytest plugin may have imported it before the variable was set.


def pytest_addoption(parser):
    parser.addoption("--cold", action="store_true", help="start every Python process anew, not as a fork")


def pytest_collection_finish():
    """Each job of a sweep collects garbage, and would walk all that the tests have imported."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _processes(request):
    """The Python processes that tests start can import `support`, and are forks of warm_start/server.py."""
    folder = ROOT / "tests/warm_start"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", f"{folder}{os.pathsep}{ROOT / 'tests'}", prepend=os.pathsep)
        if request.config.getoption("--cold") or sys.platform != "linux" or torch.cuda.is_available():
            yield
            return
        with tempfile.TemporaryDirectory() as home, _fork_server(folder / "server.py", f"{home}/socket"):
            patch.setenv("RA_BLOCKS_WARM_START", f"{home}/socket")
            yield


def _fork_server(script, address):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listening:
        listening.bind(address)
        listening.listen()
        command = [sys.executable, "-u", script, str(listening.fileno())]
        return subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listening.fileno()])


@pytest.fixture
def cold(monkeypatch):
    """For a test of what processes import or inherit: they start anew, and not as forks."""
    monkeypatch.delenv("RA_BLOCKS_WARM_START", raising=False)


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RA_BLOCKS_CACHE", str(tmp_path / "cache"))
    logger = logging.getLogger("ra_blocks")
    logger.handlers, logger.propagate = [], True


@pytest.fixture(scope="session")
def reference_data():
    """docs/contributing.md lists what this folder holds."""
    if "RA_BLOCKS_REFERENCE_DATA" not in os.environ:
        pytest.skip("needs outside data: set RA_BLOCKS_REFERENCE_DATA")
    return Path(os.environ["RA_BLOCKS_REFERENCE_DATA"])


@pytest.fixture(scope="session")
def digits():
    return read_digits()


@pytest.fixture(scope="session")
def digit_batch(digits):
    return digits.test[torch.arange(len(digits.test))], digits.test.labels


@pytest.fixture(scope="session")
def _robust_weights(digits):
    """Trained by a plain FGSM loop, so that it owes nothing to the code under test.

    In float32, CPUs round differently enough to end with other networks.
    """
    model, labels = smooth_mlp().double(), digits.train.labels
    images = digits.train[torch.arange(len(labels))].double()
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(150):
        (gradient,) = torch.autograd.grad(
            F.cross_entropy(model(x := images.clone().requires_grad_()), labels), x
        )
        optimizer.zero_grad()
        F.cross_entropy(model((images + 0.1 * gradient.sign()).clamp(0, 1)), labels).backward()
        optimizer.step()
    return model.float().state_dict()


@pytest.fixture
def trained(_robust_weights):
    model = smooth_mlp()
    model.load_state_dict(_robust_weights)
    return model.eval()


@pytest.fixture
def unsaved_figures(monkeypatch):
    """Figures are painted, and their files are empty. Laying them out is most of a report's time."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)


@pytest.fixture
def ra(capsys):
    """The `ra` command in this process. It must succeed unless `fails` gives a part of its one-line error."""

    def run(*arguments, fails=None):
        capsys.readouterr()
        status = main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        assert "Traceback" not in err, err
        assert status == (0 if fails is None else 1), err
        assert fails is None or fails in err.splitlines()[-1], err
        return SimpleNamespace(out=out, err=err)

    return run


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory):
    """Copy it before changing it."""
    folder = tmp_path_factory.mktemp("finished") / "run"
    settings = [
        "eps=0.05",
        "method.steps=1",
        "trainer.max_epochs=4",
        "data.batch_size=16",
        "data.train_size=1000",
        "eval.suite=fast",
    ]
    assert main(["train", *QUICK, *settings, "eval.samples=null", f"output_dir={folder}"]) == 0
    return folder


@pytest.fixture(scope="session")
def synthetic_file(tmp_path_factory):
    """All of the NARes space, with invented results."""
    path = tmp_path_factory.mktemp("synthetic") / "cifar10.jsonl"
    write_synthetic_table(path, epochs=2)
    return path


@pytest.fixture(scope="session")
def small_table_file(synthetic_file):
    """One line in 25 of the synthetic table."""
    path = synthetic_file.with_name("small.jsonl")
    path.write_text("".join(synthetic_file.read_text().splitlines(keepends=True)[::25]))
    return path


@pytest.fixture
def server(tmp_path):
    """Serves the files in `server.folder` on the loopback address."""
    folder = tmp_path / "served"
    folder.mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as listening:
        threading.Thread(target=listening.serve_forever, args=(0.01,), daemon=True).start()
        yield SimpleNamespace(folder=folder, url=f"http://127.0.0.1:{listening.server_port}")
        listening.shutdown()
