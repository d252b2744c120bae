"""The server under strain, on loopback. Exits 1 if it misbehaves. Needs the dev extra.

soak          mixed requests while models reload
overload      ten times the requests that it can serve (needs scikit-image, or --image)
schemathesis  generated requests for every route (needs schemathesis)
fuzz          the v2 request parser (needs atheris)
"""

import argparse
import sys
from pathlib import Path

from serving_harness.contract import schemathesis
from serving_harness.fixtures import make_photo
from serving_harness.fuzz import fuzz
from serving_harness.overload import overload
from serving_harness.soak import soak

from quantrt.console import note
from quantrt.errors import QuantrtError


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trial", choices=("soak", "overload", "schemathesis", "fuzz"))
    parser.add_argument(
        "--work", type=lambda text: Path(text).resolve(), required=True, help="a scratch folder"
    )
    parser.add_argument("--requests", type=int, default=100_000, help="for soak")
    parser.add_argument("--seconds", type=int, default=120, help="for fuzz")
    parser.add_argument("--image", type=Path, help="a JPEG, for overload")
    options = parser.parse_args()
    work = options.work
    trials = {
        "soak": lambda: soak(work, options.requests),
        "overload": lambda: overload(work, (options.image or make_photo(work / "photo.jpg")).read_bytes()),
        "schemathesis": lambda: schemathesis(work),
        "fuzz": lambda: fuzz(work, options.seconds),
    }
    try:
        work.mkdir(parents=True, exist_ok=True)
        sys.exit(0 if trials[options.trial]() else 1)
    except (QuantrtError, OSError) as error:
        note(f"error: {error}")
        sys.exit(getattr(error, "exit_status", 2))


if __name__ == "__main__":
    main()
