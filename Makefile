# Every target sets up what it needs, in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export PATH := $(abspath $(BIN)):$(PATH)
CYTHON_FILES := $(wildcard fastdl/*/*.pyx fastdl/*/*.pxd)
C_FILES := $(wildcard src_c/*.[ch] src_c/*/*.[ch] bench/*.c bench/*/*.c tests/*/*.c)
SOURCES := setup.py $(CYTHON_FILES) $(filter src_c/%,$(C_FILES))

.PHONY: demo build docs lint format clean examples
.PHONY: bench bench-peers bench-breadth bench-compare bench-docs
.PHONY: test test-bench test-peers test-pool test-sanitizers test-install test-versions test-emulated
.SECONDARY:

demo: build $(VENV)/has-demo
	$(BIN)/python examples/digits.py

build: $(VENV)/built

test: build $(VENV)/has-test
	$(BIN)/python -m pytest -q

test-peers: build $(VENV)/has-frameworks
	$(BIN)/python -m pytest -q tests/peers tests/torch tests/test_docs.py tests/storage/test_format_1.py

test-bench: build $(VENV)/has-bench $(VENV)/has-test
	$(BIN)/python -m pytest -q tests/bench

# The thread pool under ThreadSanitizer.
test-pool:
	mkdir -p build
	$(CC) -O1 -g -Wall -Wextra -fsanitize=thread -Isrc_c src_c/threads/*.c src_c/platform/os_posix.c \
		tests/threads/pool_stress.c -pthread -ldl -lm -o build/pool_stress
	build/pool_stress

test-sanitizers: test-pool $(VENV)/has-build $(VENV)/has-test
	tools/check_sanitizers.sh

test-install: $(VENV)/has-packaging
	tools/check_install.sh

PYTHONS ?= python3.10 python3.11 python3.12 python3.13
test-versions: $(VENV)/pyvenv.cfg
	tools/check_versions.sh $(PYTHONS)

test-emulated: build $(VENV)/has-test
	tools/check_emulated.sh

docs: build $(VENV)/has-docs
	$(BIN)/sphinx-build -q --fail-on-warning --fresh-env docs build/site

lint: $(VENV)/has-build $(VENV)/has-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/cython-lint $(CYTHON_FILES)
	$(BIN)/clang-format --dry-run --Werror $(C_FILES)

format: $(VENV)/has-lint
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(C_FILES)

# ROWS is a regular expression that chooses rows, and ARGS goes to the harness:
# `make bench ROWS=Adam ARGS=--benchmark-autosave`. See docs/benchmarks.md.
# `$(value ROWS)` keeps make from expanding a `$` in the expression.
CHOSEN_ROWS = $(value ROWS)
bench: build $(VENV)/has-bench
	$(BIN)/python -m bench.harness.environment -m pytest -q bench/test_kernels.py \
		--rows '$(or $(CHOSEN_ROWS),main$$)' --benchmark-min-rounds=3 --benchmark-max-time=0.2 \
		--benchmark-columns=median,iqr,rounds --benchmark-sort=name $(ARGS)

bench-peers: build $(VENV)/has-peers
	$(BIN)/python -m bench '$(or $(CHOSEN_ROWS),(main|extra)$$)' $(ARGS)

bench-breadth: build $(VENV)/has-peers
	$(BIN)/python -m bench '($(CHOSEN_ROWS)).*random$$' $(ARGS)

bench-compare: build $(VENV)/has-peers
	$(BIN)/python -m bench --baseline '$(or $(BASELINE),$(error Set BASELINE to a built checkout))' \
		'$(CHOSEN_ROWS)' $(ARGS)

# With ROWS, only those rows are timed again. The last command reports any failure of the others.
bench-docs: build $(VENV)/has-peers
	$(if $(CHOSEN_ROWS),,rm -f bench/results/docs.json bench/results/probes.json)
	-$(BIN)/python -m bench --results bench/results/docs.json '$(CHOSEN_ROWS)'
	-$(if $(CHOSEN_ROWS),,$(BIN)/python -m bench.probes)
	$(BIN)/python -m bench.docs

# Reproduces the figures of docs/examples.md.
FASHION_MNIST ?= /usr/share/datasets/fashion-mnist
examples: build $(VENV)/has-test
	for name in fashion_accuracy batchnorm_paper optimizers initializers growing_batch by_hand; do \
		$(BIN)/python examples/$$name.py $(FASHION_MNIST) --output docs/images || exit; done
	rm docs/images/by_hand.npz

clean:
	rm -rf build dist *.egg-info fastdl/*/*.so $(VENV)/built

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q 'pip>=25.1'

$(VENV)/has-%: pyproject.toml | $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install -q --group $*
	touch $@

# Builds in place, and lets the environment import the checkout from any folder.
$(VENV)/built: $(SOURCES) $(VENV)/has-build
	$(BIN)/python setup.py -q build_ext --inplace
	pwd > "$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/fastdl.pth"
	touch $@
