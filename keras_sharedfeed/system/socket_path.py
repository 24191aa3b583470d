"""Where a local queue's socket lies, and who owns its name."""

import hashlib
import os
import stat
from pathlib import Path

from keras_sharedfeed.errors import BadValue, FeedError


def socket_path(name: str) -> Path:
    """Not under TMPDIR, which two programs need not share. The name never becomes a path."""
    folder = Path(f"/tmp/keras_sharedfeed-{os.geteuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    info = folder.lstat()
    if not stat.S_ISDIR(info.st_mode) or info.st_uid != os.geteuid() or info.st_mode & 0o077:
        raise FeedError(
            f"{folder} must be a folder that only you can enter, but is not. Remove it."
        )
    return folder / hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:32]


class Claim:
    """A lock on a name. The kernel lets go of it when its host dies, however that happens."""

    def __init__(self, name: str) -> None:
        import filelock  # here, since only a host needs it

        self.path = socket_path(name)
        self._lock = filelock.FileLock(self.path.with_suffix(".lock"), thread_local=False)
        try:
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise BadValue(
                f"A running program already hosts a queue named {name!r}. Join it with "
                "SharedQueue.connect, or choose another name."
            ) from None
        self.path.unlink(missing_ok=True)

    def release(self) -> None:
        self.path.unlink(missing_ok=True)
        Path(self._lock.lock_file).unlink(missing_ok=True)
        self._lock.release()
