"""What the process does with the memory that it frees."""

from downslope import _core


def keep_freed_memory() -> bool:
    """Tell the C library to keep the memory that the process frees, and return whether it could.

    PyTorch and NumPy otherwise get each large array from the system and hand it back, so every
    training step has to fault the same pages in again. Call this once, before training. It speeds
    up any optimizer's loop, and raises the peak memory a little.

    It acts on the whole process and cannot be undone, so the process no longer shrinks. It needs
    glibc's own allocator. On Windows, on macOS, with musl and under an allocator such as jemalloc,
    it returns False and changes nothing.

    Examples:
        >>> ds.keep_freed_memory() in (True, False)
        True
    """
    return _core.keep_freed_memory()
