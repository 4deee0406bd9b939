"""The table that the benchmarks write into the manual."""

from benchmarks.speed import table
from ra_blocks.core.text import write_json


def test_the_manuals_table_is_the_measured_one():
    assert table.rewritten_page() == table.PAGE.read_text()


def test_the_table_has_only_the_devices_and_rows_with_results(tmp_path, monkeypatch):
    timed = {
        "ratios": {"plain": {"median": 2, "low": 1, "high": 3}},
        "sides": {"ours": {"warm_up_seconds": 9}},
    }

    def rows(**devices):
        for device, keys in devices.items():
            found = dict.fromkeys(keys, timed)
            write_json(tmp_path / f"{device}.json", {"hardware": "", "versions": {}, "comparisons": found})
        return [line for line in table.markdown().splitlines() if line.startswith("| ")]

    monkeypatch.setattr(table, "RESULTS", tmp_path)
    assert rows(cpu=["loader"], cuda=[]) == [
        "| Work | Target | CPU |",
        "| Augmented CIFAR batches | 10× | 2.00× (1.00–3.00) |",
    ]
    assert rows(cuda=["compile/trades"]) == [
        "| Work | Target | CPU | GPU |",
        "| TRADES training, `ra_wrn_small`, with `speed.compile` | 1.3×; GPU 3×, 1.5× tuned "
        "|  | 2.00× (1.00–3.00), after 9 s |",
        "| Augmented CIFAR batches | 10× | 2.00× (1.00–3.00) |  |",
    ]
