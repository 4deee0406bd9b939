"""The earlier name of `configs`."""

from ra_blocks.core.migrations_jobs import with_added_keys
from ra_blocks.records.configs import FOUND_AT, Role, flatten, is_under, keys_with

__all__ = ["FOUND_AT", "Role", "flatten", "is_under", "keys_with", "with_added_keys"]
