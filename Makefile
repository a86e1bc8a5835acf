PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
TRITON := triton==3.6.0; sys_platform == "linux"

export PYTHONPATH := $(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH))

.PHONY: test versions frameworks lint docs demo

# Each test process gets one thread. It keeps freed memory, because fresh pages are slow to get.
TESTING := OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 MALLOC_TRIM_THRESHOLD_=1000000000 \
	MALLOC_MMAP_THRESHOLD_=1000000000

test: $(READY)
	$(TESTING) $(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

versions: $(READY)
	$(TESTING) $(BIN)/python tests/versions.py $(ARGS)

frameworks:
	$(TESTING) $(PYTHON) tests/frameworks/run.py $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(READY)
	$(BIN)/mkdocs build --strict

demo: $(READY)
	$(BIN)/python examples/demo.py $(ARGS)

# A GPU build of torch brings its own Triton. A CPU build needs one for the kernel tests.
$(READY): requirements-dev.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -r requirements-dev.txt
	$(BIN)/python -c 'import triton' 2>/dev/null || $(BIN)/python -m pip install '$(TRITON)'
	touch $@
