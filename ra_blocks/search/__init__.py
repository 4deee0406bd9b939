"""Architecture search: spaces, tables of results, and algorithms that ask and are told."""

from ra_blocks.search.algorithms import (
    Algorithm,
    Bananas,
    GaussianProcess,
    LocalSearch,
    RandomSearch,
    RegularizedEvolution,
)
from ra_blocks.search.analysis import analyse
from ra_blocks.search.benchmark import search_table
from ra_blocks.search.sources import open_table
from ra_blocks.search.spaces import Space, edge_space, load_space, nares_space, ra_space
from ra_blocks.search.synthetic import write_synthetic_table
from ra_blocks.search.table import Table

__all__ = [
    "Algorithm",
    "Bananas",
    "GaussianProcess",
    "LocalSearch",
    "RandomSearch",
    "RegularizedEvolution",
    "Space",
    "Table",
    "analyse",
    "edge_space",
    "load_space",
    "nares_space",
    "open_table",
    "ra_space",
    "search_table",
    "write_synthetic_table",
]
