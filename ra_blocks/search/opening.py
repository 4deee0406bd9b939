"""Finding the table that a path stands for."""

from pathlib import Path

from ra_blocks.core.errors import InputError, MissingFileError, file_errors
from ra_blocks.core.files import PathLike, cache_folder, download_file, existing_file
from ra_blocks.records.reading import find_records
from ra_blocks.search.nares_table import MEMBER, URL, read_nares_table
from ra_blocks.search.run_table import table_of_runs
from ra_blocks.search.table import Table

ARCHIVE = "nares.txz"


@file_errors()
def _table_file(path: Path) -> Path | None:
    """The file of NARes's table that `path` is or holds."""
    if path.is_file() or path.suffix == ".jsonl":
        return existing_file(path, "The table")
    return next((path / name for name in (MEMBER, ARCHIVE) if (path / name).is_file()), None)


def open_table(path: PathLike = "nares", *, download: bool = False, url: str | None = None) -> Table:
    """Open NARes's table of results, or make a table from your own finished runs.

    A file is parsed once, and is then read from a cache in `$RA_BLOCKS_CACHE`. Runs must differ only in their
    network and seed, and each network's seeds are averaged.

    Args:
        path: `cifar10.jsonl`, the archive that holds it, a folder with either, or a folder of runs.
            `"nares"` stands for the downloaded copy in the cache.
        download: Whether to fetch the archive if `path` has no table.
        url: Where to fetch it from. By default it is the authors' release.

    Returns:
        A `Table`. docs/search.md lists the names of its metrics.

    Examples:
        >>> import json, pathlib
        >>> from ra_blocks.search import open_table
        >>> arch = {"D1": 4, "W1": 8, "D2": 4, "W2": 8, "D3": 4, "W3": 8}
        >>> line = {"arch_id": 1, "arch": arch, "train": [{"best_epoch": 1, "pgd": [30.0, 50.0, 45.0]}]}
        >>> _ = pathlib.Path("invented.jsonl").write_text(json.dumps(line))
        >>> table = open_table("invented.jsonl")
        >>> table.query(1, "val_pgd20"), table.query(1, "params"), table.curve(1, "val_pgd20").tolist()
        (0.5, 23354842.0, [0.3, 0.5, 0.45])
    """
    is_cached = str(path) == "nares" and not Path(path).exists()
    path = cache_folder() / "nares" if is_cached else Path(path).expanduser()
    if found := _table_file(path):
        return read_nares_table(found)
    if download:
        archive = download_file(url or URL, path if path.suffix == ".txz" else path / ARCHIVE, None)
        try:
            return read_nares_table(archive)
        except InputError as error:
            with file_errors():
                kept = archive.replace(archive.with_name(f"{archive.name}.unreadable"))
            raise InputError(f"{error} The download was moved to {kept}.") from None
    if not path.is_dir():
        raise MissingFileError(
            f"There is no table at {path}. Name {MEMBER}, {ARCHIVE} or a folder of runs, "
            "or add download=true."
        )
    records = find_records([path])
    if damaged := [problem for problem in records.problems if problem.state == "damaged"]:
        raise InputError(damaged[0].message)
    return table_of_runs(records.runs, str(path))
