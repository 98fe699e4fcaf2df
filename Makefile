# Every target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet
ASV := cd asv_bench && PYTHONDONTWRITEBYTECODE= ../$(BIN)/asv
# One process for each core. Idle BLAS threads would spin against the other processes.
PARALLEL := --numprocesses=auto --maxprocesses=8 --dist=worksteal
ONE_THREAD := OPENBLAS_NUM_THREADS=1
BASE ?= HEAD~1
ONLY ?= .
GUIDES := biomarker linear_probe text_service time_series raw_table in_a_library

.PHONY: demo test test-oldest lint cuda-checks gpu bench bench-compare bench-check compare real \
	docs pictures

demo: .venv/demo
	$(BIN)/python examples/demo.py

test: .venv/test
	$(ONE_THREAD) $(BIN)/python -m pytest $(PARALLEL)

# Old releases call what their own dependencies have since deprecated, so those warnings pass.
test-oldest: .venv/oldest/ready
	CI= $(ONE_THREAD) .venv/oldest/bin/python -m pytest $(PARALLEL) -W ignore::DeprecationWarning \
		-k "not cupy" --ignore=tests/preval_cupy --ignore=tests/test_examples.py

lint: .venv/lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

cuda-checks: .venv/cuda-checks

# Uses the Python at hand and installs nothing, so it works offline on a borrowed machine.
gpu:
	$(PYTHON) -m pytest --gpu
	PYTHONPATH=.:backends $(PYTHON) asv_bench/gpu.py

bench: .venv/asv
	$(ASV) run --python=same --set-commit-hash=$$(git rev-parse HEAD) --bench='$(ONLY)'

bench-compare: .venv/asv
	$(ASV) continuous --factor=1.2 --split --bench='$(ONLY)' $(BASE) HEAD

bench-check: .venv/asv
	$(ASV) run --python=same --quick --dry-run --show-stderr
	$(BIN)/python asv_bench/compare.py tiny
	$(BIN)/python asv_bench/real.py "Breast biopsies" Credit "Yeast genes" "Book excerpts"
	$(BIN)/python asv_bench/targets.py memory

compare: .venv/bench
	$(BIN)/python asv_bench/compare.py

real: .venv/bench
	$(BIN)/python asv_bench/real.py --chart docs/time-vs-loss.png

docs: .venv/docs
	PATH="$(abspath $(BIN)):$$PATH" mkdocs build

# Each script writes its picture to the directory that it runs in.
pictures: .venv/test
	cd docs && ../$(BIN)/python ../examples/idea.py
	cd docs/guides && for name in $(GUIDES); do ../../$(BIN)/python ../../examples/$$name.py || exit; done
	rm docs/guides/*.npz

.venv/asv: .venv/bench
	$(ASV) machine --yes
	touch $@

.venv/base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALL) "pip>=25.1"
	$(INSTALL) --editable .
	touch $@

# The oldest releases have wheels only for Python 3.11 and 3.12.
.venv/oldest/ready: pyproject.toml .ci/oldest.py
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python .ci/oldest.py > $(@D)/constraints.txt
	$(@D)/bin/python -m pip install --quiet "pip>=25.1"
	$(@D)/bin/python -m pip install --quiet --only-binary=:all: --constraint=$(@D)/constraints.txt \
		--group=oldest --editable ".[dask,plot,progress]"
	touch $@

# aeon holds Numba below its current release but runs with it, so it is installed bare.
.venv/demo .venv/test .venv/bench: .venv/%: .venv/base
	$(INSTALL) --group $*
	$(INSTALL) --no-deps aeon==1.6.0
	touch $@

.venv/docs .venv/lint .venv/cuda-checks .venv/torch: .venv/%: .venv/base
	$(INSTALL) --group $*
	touch $@
