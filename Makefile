PYTHON ?= python3
VENV ?= .venv
COMMA := ,

# The extra for this machine's GPU and driver. Empty without a GPU.
GPU_EXTRA ?= $(shell $(PYTHON) -I quantrt/runtime/tensorrt/probe.py --extra 2>/dev/null)
# On a Jetson the environment must see JetPack's TensorRT, which is a system package.
VENV_FLAGS = $(if $(filter jetson,$(GPU_EXTRA)),--system-site-packages)

.PHONY: demo install test lint

demo: $(VENV)/.installed
	$(VENV)/bin/quantrt demo $(DEMO_FLAGS)

install: $(VENV)/.installed

test: $(VENV)/.installed
	$(VENV)/bin/pytest -n auto --maxprocesses 4 --dist loadfile $(TEST_FLAGS)

lint: $(VENV)/.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

$(VENV)/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10) and "quantrt needs Python 3.10 or later: run make PYTHON=python3.10")'
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || { echo "First run: sudo apt install python3-venv"; exit 1; }
	$(PYTHON) -m venv $(VENV_FLAGS) $(VENV)
	@# Ubuntu 22.04's pip lets the system's old packages into its isolated builds, which then fail.
	$(VENV)/bin/python -m pip install --quiet --upgrade pip
	$(VENV)/bin/python -m pip install --quiet --editable '.[dev,rtx$(GPU_EXTRA:%=$(COMMA)%)]'
	touch $@
