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

# The version of torch that the project is tested with. `make demo TORCH=torch` takes the newest.
TORCH ?= torch==2.13.0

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
