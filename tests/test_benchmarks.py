"""The race between the libraries, and the table that the benchmarks write into the manual."""

import math

import pytest

from benchmarks.speed import accuracy, table
from ra_blocks.core.text import write_json


def test_the_manuals_table_is_the_measured_one():
    assert table.rewritten_page() == table.PAGE.read_text()


def test_the_table_has_only_the_devices_and_rows_with_results(tmp_path):
    timed = {
        "ratios": {"plain": {"median": 2, "low": 1, "high": 3}},
        "sides": {"ours": {"warm_up_seconds": 9}},
    }

    def rows(**devices):
        for device, keys in devices.items():
            found = dict.fromkeys(keys, timed)
            write_json(tmp_path / f"{device}.json", {"hardware": "", "versions": {}, "comparisons": found})
        return [line for line in table.markdown(tmp_path).splitlines() if line.startswith("| ")]

    assert rows(cpu=["loader"], cuda=[]) == [
        "| Work | Target | CPU |",
        "| Augmented CIFAR batches | 10× | 2.00× (1.00–3.00) |",
    ]
    assert rows(cuda=["compile"]) == [
        "| Work | Target | CPU | GPU |",
        "| PGD-10 with `speed.compile`, against without |  |  | 2.00× (1.00–3.00), after 9 s |",
        "| Augmented CIFAR batches | 10× | 2.00× (1.00–3.00) |  |",
    ]


@pytest.mark.parametrize("needed", [100, 1000, 5000])
def test_the_updates_to_the_target_are_exact_on_a_logarithmic_curve(needed):
    found, runs = accuracy.updates_to_target(lambda n: accuracy.TARGET + 0.03 * math.log(n / needed), 768)
    assert found == pytest.approx(needed) and min(runs) < needed < max(runs)


def test_a_side_that_never_reaches_the_target_gets_no_time():
    found, runs = accuracy.updates_to_target(lambda _: 0.1, 768)
    assert found is None and max(runs) == accuracy.LONGEST
