import sys
from pathlib import Path

from quantrt.cli import main

# `python -m` searches the current folder first, where the user's files would hide libraries.
if Path(sys.path[0]) == Path.cwd() != Path(__file__).parents[1]:
    del sys.path[0]
main()
