# Every target sets up what it needs in .venv. Pass more keys with ARGS: make train ARGS=epochs=2
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
VIEW := $(VENV)/view

.PHONY: help setup train test lint bench soak gpu-check

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  %-10s %s\n", $$1, $$2}' Makefile

setup: $(VENV)/installed ## Create .venv, and install halfstep and its tools in it

$(VENV)/installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

train: setup ## Train YOLOv3 in fp16 on the built-in, generated data
	$(BIN)/python train.py model=yolov3 precision=fp16 $(ARGS)

test: setup ## Run the tests
	$(BIN)/python -m pytest $(ARGS)

# mypy and import-linter need the package in its installed shape, so it is linked together.
lint: setup ## Run ruff, mypy and import-linter
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf $(VIEW) && mkdir -p $(VIEW)/halfstep
	ln -s "$(CURDIR)"/halfstep/* $(foreach part,conf data engine models,"$(CURDIR)/$(part)") $(VIEW)/halfstep/
	ln -s "$(CURDIR)/benchmarks" "$(CURDIR)/train.py" $(VIEW)/
	cd $(VIEW) && ../bin/mypy --config-file ../../pyproject.toml --cache-dir ../mypy-cache -p halfstep -p benchmarks -m train
	cd $(VIEW) && ../bin/lint-imports --no-cache --no-logo ../../pyproject.toml

bench: setup ## Measure the speed targets on this machine
	$(BIN)/python -m benchmarks.speed $(ARGS)

soak: setup ## Kill a run 50 times, and check that it ends at the unbroken run's weights
	$(BIN)/python -m benchmarks.soak $(ARGS)

# Without a .venv this uses $(PYTHON) as it is, so that it needs no network.
gpu-check: ## Run the guarantees and a short benchmark on a GPU, and write one report
	$(if $(wildcard $(VENV)/installed),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_check $(ARGS)
