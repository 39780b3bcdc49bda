"""Writing a file in one step."""

import contextlib
import os
import pathlib
import shutil
import uuid
from collections.abc import Callable


def write_whole(path: pathlib.Path, write: Callable[[pathlib.Path], object]) -> None:
    """The file at ``path`` is always whole, the old or the new, whatever fails and whoever else is writing it.

    A file that is replaced keeps its permissions, and its owner and group as far as this user may give them.
    """
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        if path.exists():
            partial.touch(0o600)
            for owner, group in ((-1, path.stat().st_gid), (path.stat().st_uid, -1)):
                with contextlib.suppress(OSError, AttributeError):  # Windows has no chown.
                    os.chown(partial, owner, group)
            shutil.copystat(path, partial)
        write(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
