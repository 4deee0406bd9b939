"""Every table here is synthetic."""

import dataclasses
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from support import WEB_PAGE

from ra_blocks import InputError
from ra_blocks.evaluation.corruptions import ALL_TYPES
from ra_blocks.search import RandomSearch, analyse, nares_table, open_table, search_table
from ra_blocks.search.analysis import pareto_front


def record(number):
    """Network `number` of five, in which every accuracy rises with D1."""
    levels = {str(level): {"acc": 80.0 + number - 10 * level, "loss": level / 2} for level in range(1, 6)}
    return {
        "synthetic": True,
        "arch_id": 100 + number,
        "arch": {"W3": 8, "D1": [4, 5, 7, 9, 11][number], "W1": 8, "D2": 4, "W2": 8, "D3": 4},
        "Params": 23.35,
        "train": [
            {
                "best_epoch": 1,
                "training_time": 0.5,
                "pgd": [10, 30.0 + number, 25],
                "val_loss": [3, 2 - number / 10, 1],
                "pgd_lip": [1, 150 - number, 3],
            }
        ],
        "test_best": [{"Linf_aa_acc": 50.0 + number**2, "corruptions": dict.fromkeys(ALL_TYPES, levels)}],
    }


@pytest.fixture
def records():
    return [record(number) for number in range(5)]


def write(records, encoding="utf-8", separator="\n"):
    Path("cifar10.jsonl").write_bytes(separator.join(map(json.dumps, records)).encode(encoding))
    return "cifar10.jsonl"


@pytest.mark.parametrize("form", [("utf-8", "\n"), ("utf-8-sig", "\r\n\r\n"), ("utf-16", "\r\n")])
def test_queries_by_id_and_by_vector(records, form):
    table = open_table(write(records, *form))
    assert "synthetic" in table.name and len(table) == 5
    assert table.query(102, "val_pgd20") == table.query([7, 8, 4, 8, 4, 8], "val_pgd20") == 0.32
    assert table.query(102, "test_aa_compact") == 0.54 and table.query(102, "val_pgd20_lipschitz") == 148
    assert table.query(100, "params") == 23_354_842 and table.query(100, "seconds") == 43_200
    assert table.curve(101, "val_pgd20").tolist() == [0.1, 0.31, 0.25]
    assert table.corruption(101, "fog", 2) == 0.61 and table.corruption(101, "fog", 3, "loss") == 1.5
    assert table.query(100, "test_corruption") == pytest.approx(0.5)
    with pytest.raises(InputError, match="no network 7"):
        table.query(7, "val_pgd20")
    with pytest.raises(InputError, match="Did you mean 'val_pgd20'"):
        table.query(100, "val_pgd")


def test_a_missing_value_is_never_zero(records):
    del records[1]["test_best"][0]["Linf_aa_acc"], records[2]["test_best"][0]["corruptions"]["fog"]
    records[3]["train"][0]["pgd"][1] = None
    table = open_table(write(records))
    for ask, message in [
        (lambda: table.query(101, "test_aa_compact"), r"test_aa_compact for network 101, \[5, 8"),
        (lambda: table.query(102, "test_corruption"), "test_corruption for network 102"),
        (lambda: table.corruption(102, "fog", 1), "under fog at severity 1"),
        (lambda: table.scores("val_pgd20"), "val_pgd20 in 1 row.*network 103"),
    ]:
        with pytest.raises(InputError, match=message):
            ask()
    analyses = analyse(table)
    assert analyses["missing"] == {"test_aa_compact": 1, "test_corruption": 1, "val_pgd20": 1}
    assert analyses["points"]["test_aa_compact"] == [0.5, None, 0.54, 0.59, 0.66]
    assert analyses["corruptions"]["fog"][0] == pytest.approx(0.72)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda r: r.update(arch=record(0)["arch"]), r"repeats the network \[4, 8, 4, 8, 4, 8\] of line 1"),
        (lambda r: r.update(arch_id=101), "repeats the arch_id 101 of line 2"),
        (lambda r: r["arch"].pop("W2"), "lacks 'W2'"),
        (lambda r: r["arch"].update(D2=6), "not in the NARes space"),
        (lambda r: r["train"][0].update(best_epoch=3), "3 epochs, and best_epoch is 3"),
        (lambda r: r["train"][0].update(pgd=["1", 2, 3]), "pgd must hold numbers"),
        (lambda r: r["test_best"][0].update(Linf_aa_acc=True), "Linf_aa_acc must be a number"),
        (lambda r: r.update(arch=[1]), "not in the layout"),
        (lambda r: r.pop("arch_id"), "lacks 'arch_id'"),
        (lambda r: r["test_best"][0].update(corruptions={"fog": {"1": 5}}), "not in the layout"),
        (lambda r: r.update(train=[{"best_epoch": 10**30}]), "best_epoch must be a whole number"),
    ],
)
def test_a_bad_line_is_named(records, damage, message):
    damage(records[2])
    with pytest.raises(InputError, match=f"line 3.*{message}"):
        open_table(write(records))


def test_a_cut_line_is_named_even_after_a_cached_read(records):
    path = Path(write(records))
    open_table(path)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(InputError, match="line 5, is cut short"):
        open_table(path)


def test_the_cache_is_used_and_a_damaged_one_is_rebuilt(records, monkeypatch):
    first = open_table(write(records))
    (cache,) = Path("cache/tables").iterdir()
    whole = cache.read_bytes()
    cache.write_bytes(whole[:200] + bytes(200) + whole[400:])
    open_table("cifar10.jsonl")
    assert cache.read_bytes() == whole
    monkeypatch.delattr(nares_table, "_read_nares_file")
    assert analyse(open_table("cifar10.jsonl")) == analyse(first)


def test_the_archive_is_downloaded_once(records, server):
    with tarfile.open(server.folder / "nares.txz", "w:xz") as archive:
        archive.add(write(records), "../../nares/cifar10.jsonl")
    (server.folder / "page.html").write_bytes(WEB_PAGE)
    (server.folder / "cut.txz").write_bytes((server.folder / "nares.txz").read_bytes()[:-200])
    with pytest.raises(FileNotFoundError, match="download=true"):
        open_table()
    for name, message in (("page.html", "a web page"), ("cut.txz", "cut short")):
        with pytest.raises(InputError, match=message):
            open_table(download=True, url=f"{server.url}/{name}")
    assert len(open_table(download=True, url=f"{server.url}/nares.txz")) == 5
    assert len(open_table(download=True, url=f"{server.url}/gone")) == 5


def test_objectives(records):
    table = open_table(write(records))
    assert search_table(table, RandomSearch(table.space), "val_loss")[0] == 11  # The lowest.
    with pytest.raises(InputError, match="is a test metric"):
        search_table(table, RandomSearch(table.space), "test_aa_compact")


def test_the_analyses(records):
    analyses = analyse(open_table(write(records)))
    stability = analyses["spearman"]["stability"]
    assert stability == {"metrics": ["val_pgd20", "val_pgd20_lipschitz"], "matrix": [[1, -1], [-1, 1]]}
    assert np.array(analyses["spearman"]["accuracies"]["matrix"]).min() == 1  # Ranks, though one is a square.
    boxes = analyses["boxes"]["test_aa_compact"]
    assert list(boxes) == ["D1"] and [box["median"] for box in boxes["D1"]] == [0.5, 0.51, 0.54, 0.59, 0.66]
    assert analyses["best_epochs"] == [[1, 5]]
    assert analyses["corruptions"]["snow"] == pytest.approx([0.72, 0.62, 0.52, 0.42, 0.32])


def test_the_front_is_what_nothing_beats():
    costs, values = np.random.default_rng(0).integers(0, 12, (2, 60)).tolist()
    points = set(zip(costs, values, strict=True))
    unbeaten = [p for p in points if not any(q != p and q[0] <= p[0] and q[1] >= p[1] for q in points)]
    assert [(costs[i], values[i]) for i in pareto_front(costs, values)] == sorted(unbeaten)


def test_a_bug_in_the_reader_is_not_blamed_on_the_line(records, monkeypatch):
    monkeypatch.setattr(nares_table, "_corruptions", lambda found: found["typo"])
    with pytest.raises(KeyError, match="typo"):
        open_table(write(records))


def test_arguments_of_the_wrong_kind(records):
    table = open_table(write(records))
    for call, message in [
        (lambda: RandomSearch(table), "such as table.space"),
        (lambda: search_table(table, RandomSearch), r"such as RandomSearch\(table.space\)"),
        (lambda: table.query({"D1": 4}, "params"), "Give an id, or a vector"),
        (lambda: analyse(dataclasses.replace(table, columns={})), "without params"),
        (lambda: open_table("x" * 300), "name too long"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


def test_a_subspace_keeps_its_rows_and_their_values(small_table_file):
    table = open_table(small_table_file)
    part = table.subspace(D=[5, 7, 9, 11], W3=[8, 10])
    assert part.vectors == [v for v in table.vectors if 4 not in v[::2] and v[5] <= 10] != []
    assert all(part.query(v, "test_cw40") == table.query(v, "test_cw40") for v in part.vectors)
    assert search_table(part, RandomSearch(part.space), "val_pgd20") in part.vectors
    for choices, message in [({"D": [6]}, "needs a list of values"), ({"E": [4]}, "Unknown entry")]:
        with pytest.raises(InputError, match=message):
            table.subspace(**choices)


@pytest.mark.parametrize("logged", [[0.2, 0.45, 0.5], [20, 45, 50]])
def test_training_accuracy_in_either_unit(records, logged):
    for each in records:
        each["train"][0]["train_acc"] = logged
    assert open_table(write(records)).query(100, "train_accuracy") == pytest.approx(0.45)


def test_corruptions_are_correlated_with_the_test_accuracies(records):
    for number, each in enumerate(records):
        each["test_best"][0]["test_clean_acc"] = 90.0 - number
    found = analyse(open_table(write(records)))["corruption_spearman"]
    assert list(found) == ["test_clean"] and found["test_clean"]["fog"] == pytest.approx([-1] * 5)
