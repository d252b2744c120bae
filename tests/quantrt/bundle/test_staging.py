"""Unfinished folders are removed by the next run, but only once their owner is dead."""

import subprocess
import sys

from quantrt.bundle.staging import staging_folder

OWNER = """
import pathlib, sys
from quantrt.bundle.staging import staging_folder
with staging_folder(pathlib.Path(sys.argv[1])) as folder:
    (folder / "half-written").touch()
    print(folder.name, flush=True)
    sys.stdin.read()
"""


def test_the_next_run_removes_what_a_killed_one_left(tmp_path):
    def names_after_a_run():
        with staging_folder(tmp_path / "other"):
            pass
        return {path.name for path in tmp_path.iterdir()}

    (tmp_path / ".mine.partial").mkdir()
    command = [sys.executable, "-c", OWNER, tmp_path / "b"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as owner:
        unfinished = owner.stdout.readline().strip()
        assert names_after_a_run() == {".mine.partial", unfinished}
        owner.kill()
    assert (tmp_path / unfinished / "half-written").exists()
    assert names_after_a_run() == {".mine.partial"}
