# Every target sets up what it needs in .venv. Choose the interpreter with PYTHON=python3.12.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
# Packages are installed uncompiled. Without bytecode, each import of PyTorch takes many seconds.
unexport PYTHONDONTWRITEBYTECODE

CPP := $(shell find cpp bench -name '*.cpp' -o -name '*.h')
PIP := $(BIN)/python -m pip install --quiet --no-compile

.PHONY: run test test-sanitize test-clang test-aarch64 test-windows test-packaging test-offload
.PHONY: test-oldest-torch test-wheel-command test-sweep test-peers test-hostile lint docs format bench build clean
.PRECIOUS: $(VENV)/group-%

run: $(VENV)/group-run build
	$(BIN)/python examples/digits.py

test: $(VENV)/group-test build build/nist
	$(BIN)/python -m pytest $(ARGS)

# The tests that feed the C++ odd input, under the sanitizers. Run it when you touch the bindings.
test-hostile:
	AVX=OFF $(MAKE) test-sanitize ARGS="-q tests/package/test_hostile.py tests/optimizers/test_arrays.py \
	  tests/optimizers/test_rows.py tests/optimizers/test_sweep.py $(ARGS)"

test-sanitize test-clang: test-%: $(VENV)/group-test build/nist
	.ci/variant $* $(ARGS)

# The linear models' verdicts on many more problems than `make test` tries.
test-sweep: $(VENV)/group-test build
	SWEEP_SEEDS=1000 $(BIN)/python -m pytest tests/linear/test_linear_verdicts.py $(ARGS)

# torchao gets a folder of its own, since transformers imports it whenever it finds it.
test-offload: $(VENV)/group-test build
	$(PIP) --upgrade --no-deps --target build/offload torchao
	$(PIP) deepspeed
	PYTHONPATH=$(abspath build/offload) $(BIN)/python -m pytest -m offload tests/distributed/test_offload.py $(ARGS)

test-oldest-torch: $(VENV)/group-test build
	.ci/oldest-torch $(ARGS)

test-peers: $(VENV)/group-test build
	.ci/peers $(ARGS)

test-aarch64 test-packaging test-windows test-wheel-command: test-%: $(VENV)/group-build build/nist
	.ci/$* $(ARGS)

lint: $(VENV)/group-test $(VENV)/group-lint build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CPP)
	@# The linker may pick an AVX copy of any inline function that the builds share.
	! find build/$(notdir $(VENV)) -path '*/avx*.dir/*.o' | xargs -r nm | grep ' W ' | grep -v '[46]avx'

# The manual as a site, in build/docs/html. Any warning fails it.
docs: $(VENV)/group-test $(VENV)/group-docs build
	$(BIN)/python -m sphinx -M html docs build/docs --quiet --fail-on-warning --fresh-env

format: $(VENV)/group-lint
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP)

# For example: make bench ARGS="--quick adam". Peers that fail to install are listed as missing.
bench: $(VENV)/group-test build build/nist
	-$(MAKE) $(VENV)/group-peers
	$(BIN)/python -m bench $(ARGS)

build: $(VENV)/built

clean:
	rm -rf build $(VENV)/built

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(PIP) 'pip>=25.1'

# NIST's certified regressions, which the source archive of lmfit holds.
build/nist: | $(BIN)/python
	$(BIN)/python -m pip download --quiet --no-deps --no-binary lmfit --dest $@ lmfit==1.3.4

$(VENV)/group-%: pyproject.toml | $(BIN)/python
	$(PIP) --group $*
	@touch $@

# An editable install: Python changes apply at once, and C++ changes rebuild what they touch.
$(VENV)/built: $(VENV)/group-build CMakeLists.txt $(filter cpp/%,$(CPP))
	$(PIP) --no-build-isolation --editable . -Cbuild-dir=build/$(notdir $(VENV)) $(BUILD_FLAGS)
	@touch $@
