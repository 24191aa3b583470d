"""How a new set of shards replaces an old one, so that a fault at any step leaves a whole set.

1. The new shards go to the hidden folder `STAGING`.
2. The empty file `COMMIT` is put beside them. From now on they are the folder's set.
3. The old shards are removed.
4. The new shards move up into the folder.
5. `COMMIT` is removed.
"""

import fnmatch
import os

from keras_sharedfeed.io.storage.store import Store

STAGING, COMMIT = ".shards", "committed"


def child(folder: str, name: str) -> str:
    return f"{folder.rstrip('/')}/{name}"


def files_in(store: Store, folder: str) -> list[str]:
    return store.listing(folder).files if store.kind(folder) == "folder" else []


def is_shard(path: str) -> bool:
    return fnmatch.fnmatch(os.path.basename(path), "shard-*-of-*.*")


def committed(store: Store, folder: str) -> list[str]:
    """Returns the shards of a write that stopped after step 2, wherever each lies, or else none."""
    staged = {os.path.basename(path): path for path in files_in(store, child(folder, STAGING))}
    if not (staged.pop(COMMIT, None) and staged):
        return []
    # An old shard can have such a name only before step 4, and its staged namesake then wins.
    ending = min(staged).partition("-of-")[2]
    listed = {os.path.basename(path): path for path in filter(is_shard, files_in(store, folder))}
    shards = {name: path for name, path in listed.items() if name.endswith(f"-of-{ending}")}
    return [path for _, path in sorted((shards | staged).items())]
