"""What this operating system can do. Everything else works everywhere."""

import sys

from keras_sharedfeed.errors import BadValue

PREFERS_PROCESSES = sys.platform == "linux"
HAS_POSIX = sys.platform != "win32"


def require_posix(what: str, remedy: str) -> None:
    if not HAS_POSIX:
        raise BadValue(f"{what} needs Linux, and this is Windows. {remedy}, or use WSL.")
