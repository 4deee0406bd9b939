"""The C allocator's settings, which decide much of a CPU's speed on small networks."""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.


def keep_freed_memory() -> bool:
    """Have glibc reuse freed tensors, for the rest of this process. Returns whether it will.

    By default it hands them back to the system after each pass, and takes a page fault for every
    4 KB of the next one. The user's own `MALLOC_*` or `GLIBC_TUNABLES` settings are left alone.
    """
    if platform.libc_ver()[0] != "glibc" or any(
        name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ
    ):
        return False
    mallopt = ctypes.CDLL(None).mallopt
    return bool(mallopt(_MMAP_THRESHOLD, 32 * 2**20) and mallopt(_TRIM_THRESHOLD, 2**31 - 1))
