PYTHON ?= python3
VENV ?= .venv

.PHONY: demo test lint clean

demo: $(VENV)-demo/installed
	$(VENV)-demo/bin/python benchmarks/demo.py

test: $(VENV)/installed
	$(VENV)/bin/pytest -q -n auto

lint: $(VENV)/installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

clean:
	rm -rf dist
	find src tests benchmarks -name __pycache__ -prune -exec rm -rf {} +

$(VENV)-demo/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q -e .
	touch $@

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q -e ".[test,lint]"
	touch $@
