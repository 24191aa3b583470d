"""What the operating system knows about files that are open, mapped or just written."""

import mmap
import os


def is_same_file(fd: int, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(fd), os.stat(path))
    except OSError:
        return False


def identity(path: str) -> int:
    """It changes when another file takes the path's place."""
    return os.stat(path).st_ino


def is_replaced(address: int, size: int, path: str) -> bool:
    """Whether a mapping is known to be of another file than the one now at `path`."""
    end = address + -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    try:
        mapped = os.readlink(f"/proc/self/map_files/{address:x}-{end:x}")
        return mapped.endswith(" (deleted)") or not os.path.samefile(mapped, path)
    except OSError:
        return False
