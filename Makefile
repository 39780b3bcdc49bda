PYTHON ?= python3
VENV ?= .venv

# Only what is imported gets compiled, once. The tests start many processes that import torch.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint

demo: $(VENV)/.demo
	$(VENV)/bin/python examples/quickstart.py

test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(VENV)/bin/pytest -n 2 --dist loadgroup

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: $(VENV)/pyvenv.cfg pyproject.toml
	$(VENV)/bin/pip install --quiet --no-compile --editable . tqdm rich
	touch $@

$(VENV)/.dev: $(VENV)/pyvenv.cfg pyproject.toml
	$(VENV)/bin/pip install --quiet --no-compile --editable '.[dev]'
	touch $@
