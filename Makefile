# Each target sets up .venv by itself. `make test VENV=...` uses another folder.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench

demo: $(VENV)/.examples
	$(BIN)/python calibration/digits.py build/demo
	$(BIN)/quantkit quantize build/demo/saved_model -o build/demo/digits.tflite \
		--data build/demo/calib.npz --report build/demo/report.html

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile --durations 10

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: $(VENV)/.dev
	$(BIN)/python calibration/bench/run.py

# The stamp's name is the extra that it stands for.
$(VENV)/.examples $(VENV)/.dev: $(VENV)/.%: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
