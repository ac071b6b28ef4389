# Each target sets up .venv by itself. `make test VENV=...` uses another folder.
PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: demo test lint bench

demo: $(VENV)/.examples
	python calibration/digits.py build/demo
	quantkit quantize build/demo/saved_model -o build/demo/digits.tflite \
		--data build/demo/calib.npz --report build/demo/report.html

test: lint
	pytest --numprocesses 2 --dist loadfile --durations 10

lint: $(VENV)/.dev
	ruff check
	ruff format --check
	mypy
	lint-imports --no-logo

bench: $(VENV)/.dev
	python calibration/bench/run.py

# The stamp's name is the extra that it stands for.
$(VENV)/.examples $(VENV)/.dev: $(VENV)/.%: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --editable ".[$*]"
	touch $@
