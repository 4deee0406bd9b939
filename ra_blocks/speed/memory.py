"""The C allocator's settings, which decide much of a CPU's speed on small networks."""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.


def keep_freed_memory() -> bool:
    """Make glibc keep the memory of freed tensors for reuse, which speeds up small networks on a CPU.

    By default glibc hands that memory back to the system after each pass, and then takes a page fault for
    every 4 KB of the next pass. The new setting lasts for the rest of the process, whose memory use then
    stays near its peak. The `ra` command calls this itself; importing the library does not.

    Returns:
        Whether the setting was made. It is not made without glibc, as on macOS and Windows, or if the
        environment has your own `MALLOC_*` or `GLIBC_TUNABLES` settings.

    Examples:
        Call it once at the start of a script. The result depends on the system.

        >>> from ra_blocks import keep_freed_memory
        >>> is_active = keep_freed_memory()
        >>> keep_freed_memory() == is_active  # A second call changes nothing.
        True
    """
    if platform.libc_ver()[0] != "glibc" or any(
        name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ
    ):
        return False
    mallopt = ctypes.CDLL(None).mallopt
    return bool(mallopt(_MMAP_THRESHOLD, 32 * 2**20) and mallopt(_TRIM_THRESHOLD, 2**31 - 1))
