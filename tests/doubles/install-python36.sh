#!/bin/sh
# Usage: install-python36.sh VENV
# Makes VENV/python3.6, with NumPy, for the tests of the JetPack 4 kit. Without a Python 3.6, they skip.
set -eu
for python in python3.6 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.6.*/bin/python; do
    if "$python" -c '' 2>/dev/null; then
        "$python" -m venv "$1/python3.6"
        exec "$1/python3.6/bin/python" -m pip install --quiet --only-binary :all: 'numpy==1.13.3'  # Ubuntu 18.04's.
    fi
done
echo "No Python 3.6 was found, so the JetPack 4 kit is tested only on this Python."
