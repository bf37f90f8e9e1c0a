PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PINS := pyproject.toml requirements/constraints.txt
INSTALL := $(BIN)/python -m pip install --quiet --constraint requirements/constraints.txt

KERAS_TESTS := $(addprefix test-keras-,jax torch tensorflow)
OLD_KERAS_TESTS := $(addprefix test-old-keras-,jax torch tensorflow)
KERAS_CHECKS = KERAS_BACKEND=$* KERAS_HOME=$(abspath $(VENV))/keras-$* \
	$(BIN)/python -m pytest --quiet --no-header tests/keras/check_*.py $(ARGS)

.PHONY: demo test test-main test-keras $(KERAS_TESTS) $(OLD_KERAS_TESTS) lint bench soak slurm

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

test: test-main test-keras

test-main: $(VENV)/.dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

# A process has one Keras, with one backend, for life.
test-keras: $(VENV)/.dev
	$(MAKE) --jobs 2 --output-sync --no-print-directory $(KERAS_TESTS) $(OLD_KERAS_TESTS)

$(KERAS_TESTS): test-keras-%: $(VENV)/.dev
	$(KERAS_CHECKS)

$(OLD_KERAS_TESTS): test-old-keras-%: $(VENV)/.dev
	OLD_KERAS=1 PYTHONPATH=$(abspath $(VENV))/old-keras $(KERAS_CHECKS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

bench: $(VENV)/.peers
	$(BIN)/python -m benchmarks $(ARGS)

# SOAK=1 gives the tests their full repeats, and starts every process from scratch.
soak: $(VENV)/.dev
	SOAK=1 $(MAKE) test-main ARGS=
	COUNT_SEEDS=40 $(BIN)/python -m pytest -q tests/training/test_counts.py
	$(BIN)/python -m tests.interop.traces.fuzz
	$(BIN)/python -m tests.session.faults.soak $(ARGS)
	$(BIN)/python -m tests.training.preemption.soak

# It needs root, and Debian's slurmctld, slurmd and slurm-client.
slurm: $(VENV)/.dev
	bash tests/training/preemption/slurm_cluster.sh $(abspath $(BIN))/python -m tests.training.preemption.slurm

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: $(PINS) | $(BIN)/python
	$(INSTALL) --editable ".[lightning,tensorboard]"
	touch $@

$(VENV)/.dev: $(PINS) requirements/dev.txt requirements/oracles.txt requirements/old-keras.txt | $(BIN)/python
	$(INSTALL) --editable ".[all]" --requirement requirements/dev.txt
	$(INSTALL) --no-deps --requirement requirements/oracles.txt
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(VENV)/old-keras --requirement requirements/old-keras.txt
	touch $@

$(VENV)/.peers: $(VENV)/.dev requirements/peers.txt
	$(INSTALL) --requirement requirements/peers.txt
	touch $@
