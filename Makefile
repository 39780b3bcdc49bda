PYTHON ?= python3
VENV ?= .venv

.PHONY: demo test lint

demo: $(VENV)/.demo
	$(VENV)/bin/python examples/quickstart.py

test: $(VENV)/.dev
	$(VENV)/bin/pytest -n 2 --dist loadgroup

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

# The version of torch that the project is tested with, where it has a wheel. Elsewhere pip chooses.
TORCH ?= torch==2.13.0; sys_platform == "linux" and python_version < "3.15"

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet '$(TORCH)'
	touch $@

$(VENV)/.demo: $(VENV)/.torch pyproject.toml
	$(VENV)/bin/pip install --quiet --editable . tqdm rich
	touch $@

$(VENV)/.dev: $(VENV)/.torch pyproject.toml
	$(VENV)/bin/pip install --quiet --editable '.[dev]'
	touch $@
