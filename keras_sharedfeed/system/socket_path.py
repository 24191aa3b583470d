"""Where a local queue's socket lies, and who owns its name."""

import fcntl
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
        self.path = socket_path(name)
        self._lock_path = self.path.with_suffix(".lock")
        while True:
            self.file = self._lock_path.open("w")
            try:
                fcntl.flock(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.path.samestat(os.fstat(self.file.fileno()), self._lock_path.stat()):
                    break
            except BlockingIOError:
                self.file.close()
                raise BadValue(
                    f"A running program already hosts a queue named {name!r}. Join it with "
                    "SharedQueue.connect, or choose another name."
                ) from None
            except FileNotFoundError:
                pass
            self.file.close()  # its last host removed the file while we were locking it
        self.path.unlink(missing_ok=True)

    def release(self) -> None:
        self.path.unlink(missing_ok=True)
        self._lock_path.unlink(missing_ok=True)
        self.file.close()
