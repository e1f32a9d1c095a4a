# `make demo` and `make test` set up their own virtual environment. Choose another torch with TORCH=2.16.0.
TORCH ?= 2.13.0
EXTRA ?= dev
SEED ?= 0
PYTHON ?= python3
VENV ?= .venv-$(TORCH)
# The command that installs into $(VENV). With uv: INSTALL='uv pip install --python $(VENV)'
INSTALL ?= $(VENV)/bin/python -m pip install --quiet --no-compile
BIN := $(VENV)/bin
# A CUDA build of torch brings its own Triton. A CPU build needs the one that goes with it.
TRITON_2.13.0 := 'triton==3.7.1; sys_platform == "linux"'
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadgroup

.PHONY: demo test test-all lint test-hooks test-gpu test-gpu-1 test-gpu-2 test-gpu-3 corpus benchmark mutation

demo: $(VENV)/.ready
	$(BIN)/torchblame demo

test: lint
	$(PYTEST) -rfEs -m 'not slow'
	$(PYTEST) -rfEs -m 'not slow' tests/on_triton

test-all: lint
	$(PYTEST) -rfEs
	$(PYTEST) -rfEs tests/on_triton

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/mkdocs build --site-dir $(VENV)/site

test-hooks: $(VENV)/.ready
	$(PYTEST) -m hooks
	$(PYTEST) -m hooks tests/on_triton

# These install nothing: they take the torch of $(PYTHON), which also needs this package with its extra `test`.
# Each part is meant to take under ten minutes with 16 cores.
ON_GPU := $(PYTHON) corpus/check.py --on cuda --at-once 8
test-gpu: test-gpu-1 test-gpu-2 test-gpu-3

test-gpu-1:
	$(PYTHON) -c 'import torch; torch.cuda.init()'
	$(PYTHON) -m pytest --numprocesses 8 --dist loadgroup -rfEs -m gpu tests; status=$$?; \
	$(PYTHON) -m pytest --numprocesses 8 -rfEs -m 'not slow' tests/on_triton || status=1; \
	$(ON_GPU) --whole corpus/triton/*.py && exit $$status

test-gpu-2:
	$(ON_GPU) corpus/planted/*.py; status=$$?; $(ON_GPU) --mode reduce-overhead corpus/planted/*.py && exit $$status

test-gpu-3:
	$(ON_GPU) --mode max-autotune corpus/planted/*.py corpus/triton/*.py

corpus: $(VENV)/.ready-for-jobs
	$(BIN)/python corpus/check.py corpus/planted/*.py corpus/real/*.py corpus/verdicts/*.py corpus/misses/*.py corpus/inside/*.py corpus/triton/*.py corpus/jobs/*.py corpus/models/*.py corpus/export/*.py; status=$$?; \
	$(BIN)/python corpus/check.py --on interpreter corpus/planted/*.py && exit $$status

benchmark: $(VENV)/.ready-for-jobs
	$(BIN)/python benchmarks/bisector.py
	$(BIN)/python benchmarks/jobs.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/slow.py
	$(BIN)/python benchmarks/exports.py

mutation: $(VENV)/.ready
	$(BIN)/python -m benchmarks.mutation --jobs 2 --fresh --seed $(SEED)

# Python compiles the few modules that are used as it goes, so it must be allowed to keep them.
unexport PYTHONDONTWRITEBYTECODE

$(VENV)/.ready-for-jobs: $(VENV)/.ready
	$(INSTALL) torch==$(TORCH) transformers accelerate lightning
	touch $@

$(VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) torch==$(TORCH) $(TRITON_$(TORCH)) --editable '.[$(EXTRA)]'
	touch $@
