"""Names the code of this package that a process runs."""

import functools
import sys
from pathlib import Path

import xxhash


@functools.cache
def release() -> str:
    """Returns the version with a digest of the source, since two checkouts may bear one number."""
    folder, digest = Path(__file__).parents[2], xxhash.xxh3_64()
    for path in sorted(folder.rglob("*.py"), key=Path.as_posix):
        digest.update(path.read_bytes().replace(b"\r\n", b"\n"))
    return f"{sys.modules[folder.name].__version__} (source {digest.hexdigest()[:8]})"
