PYTHON ?= $(shell for p in python3 python3.13 python3.12 python3.11; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$p && break; done)
BIN := .venv/bin
# With PIP="uv pip", `make install` and `make check-package` take a fraction of the time.
PIP ?= $(BIN)/pip
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
# Name a Python that has vLLM, and `make test-vllm` installs none.
ROLLMILL_VLLM_PYTHON ?= $(CURDIR)/.venv-vllm/bin/python

.PHONY: install run test test-quick test-cuda test-vllm test-llama lint check-gpu check-package bench bench-gpu constraints

install: .venv/installed

run: install
	$(BIN)/rollmill run smallest-number

test: install
	$(PYTEST) $(ARGS)

test-quick: install
	$(PYTEST) -m 'not slow and not vllm and not llama and not cuda' $(ARGS)

test-cuda: install
	$(BIN)/pytest -m cuda tests/training/test_cuda.py

test-vllm: install $(if $(findstring /.venv-vllm/,$(ROLLMILL_VLLM_PYTHON)),.venv-vllm/installed)
	ROLLMILL_VLLM_PYTHON="$(ROLLMILL_VLLM_PYTHON)" $(BIN)/pytest -m vllm --capture=no tests/real_vllm

# Needs llama-server on the PATH, such as that of conda-forge's llama.cpp.
test-llama: install
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[test-llama]'
	$(BIN)/pytest -m llama tests/real_llama

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check-gpu: install
	$(BIN)/python benchmarks/gpu_check.py $(ARGS)

check-package:
	scripts/check-package wheel $(PYTHON)

bench: install $(if $(findstring /.venv-vllm/,$(ROLLMILL_VLLM_PYTHON)),.venv-vllm/installed)
	scripts/install-peers
	ROLLMILL_VLLM_PYTHON="$(ROLLMILL_VLLM_PYTHON)" $(BIN)/python benchmarks/bench.py $(ARGS)

bench-gpu: install
	$(BIN)/pip install --quiet --editable '.[vllm]'
	$(BIN)/python benchmarks/bench_gpu.py

# Pins what is installed now. Run it after an upgrade has passed the tests.
constraints:
	{ echo "# The versions that the tests ran with. \`make constraints\` writes this file."; \
	  $(BIN)/pip list --format freeze --exclude rollmill --exclude pip --exclude uv \
	  | sed 's/+.*//'; } > constraints.txt

.venv/installed: pyproject.toml constraints.txt
	@test -n "$(PYTHON)" || { echo "rollmill needs Python 3.11 or newer: make PYTHON=/path/to/it"; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	scripts/install-torch $(BIN)/python
	UV_PYTHON=$(BIN)/python $(PIP) install --quiet --constraint constraints.txt --editable '.[train,dev]'
	touch $@

.venv-vllm/installed: scripts/install-test-vllm
	scripts/install-test-vllm $(PYTHON)
	touch $@
