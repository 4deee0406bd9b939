"""Finding the table that a path stands for."""

from pathlib import Path

from ra_blocks.errors import InputError, MissingFileError
from ra_blocks.io import downloads
from ra_blocks.io.files import PathLike, cache_folder, existing_file
from ra_blocks.records.reading import find_records
from ra_blocks.search.nares_table import MEMBER, URL, read_nares_table
from ra_blocks.search.run_table import table_of_runs
from ra_blocks.search.table import Table

ARCHIVE = "nares.txz"


def open_table(path: PathLike = "nares", *, download: bool = False, url: str | None = None) -> Table:
    """Open NARes's table, or make one from finished runs.

    Args:
        path: `cifar10.jsonl`, the archive that holds it, a folder with either, or a folder of runs.
            `"nares"` is the copy in the cache.
        download: Fetch the archive, from `url` or from its authors, where `path` has none.
    """
    is_cached = str(path) == "nares" and not Path(path).exists()
    path = cache_folder() / "nares" if is_cached else Path(path).expanduser()
    if path.is_file() or path.suffix == ".jsonl":
        return read_nares_table(existing_file(path, "The table"))
    if found := next((path / name for name in (MEMBER, ARCHIVE) if (path / name).is_file()), None):
        return read_nares_table(found)
    if download:
        archive = downloads.download(url or URL, path if path.suffix == ".txz" else path / ARCHIVE, None)
        try:
            return read_nares_table(archive)
        except InputError as error:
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
