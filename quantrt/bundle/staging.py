"""Hidden folders for unfinished output, which the next run removes if their process was killed."""

import os
import re
import shutil
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

_NAME = re.compile(r"\..*\.[0-9a-f]{8}\.partial", re.DOTALL)
# Another run locks the parent only while it lists it. A user's own lock must not block a build for ever.
_ATTEMPTS, _PAUSE_S = 20, 0.01


@contextmanager
def staging_folder(target: Path) -> Iterator[Path]:
    """Yield a new folder beside `target`, locked while the block runs and deleted after it."""
    staging = target.with_name(f".{target.name[:100]}.{uuid.uuid4().hex[:8]}.partial")
    target.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        # A shared lock on the parent keeps other runs from removing the folder before it has its own lock.
        with ExitStack() as creating:
            for _ in range(_ATTEMPTS):
                if _lock(target.parent, creating, shared=True):
                    break
                time.sleep(_PAUSE_S)
            staging.mkdir()
            held.callback(shutil.rmtree, staging, ignore_errors=True)
            _lock(staging, held)
        _remove_abandoned(target.parent)
        yield staging


def _remove_abandoned(parent: Path) -> None:
    """The kernel drops a lock when its process dies, so a folder that can be locked has no owner."""
    with ExitStack() as locks:
        with ExitStack() as listing:
            found = parent.glob(".*.partial") if _lock(parent, listing) else ()
            abandoned = [each for each in found if _NAME.fullmatch(each.name) and _lock(each, locks)]
        for folder in abandoned:
            shutil.rmtree(folder, ignore_errors=True)


def _lock(folder: Path, stack: ExitStack, *, shared: bool = False) -> bool:
    """Lock a folder until `stack` closes. Returns False if it is taken, or the file system has no locks."""
    if sys.platform == "win32":
        return False
    import fcntl

    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        stack.callback(os.close, descriptor)
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
