# Every target sets up what it needs, in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export PATH := $(abspath $(BIN)):$(PATH)
CYTHON_FILES := $(wildcard fastdl/*/*.pyx fastdl/*/*.pxd)
C_FILES := $(wildcard src_c/*.[ch] src_c/*/*.[ch] bench/*.c bench/*/*.c tests/*/*.c)
SOURCES := setup.py $(CYTHON_FILES) $(filter src_c/%,$(C_FILES))

.PHONY: demo build lint format clean bench bench-peers bench-breadth bench-docs examples
.PHONY: test test-peers test-pool test-sanitizers test-install test-versions test-emulated
.SECONDARY:

demo: build $(VENV)/has-demo
	$(BIN)/python examples/digits.py

build: $(VENV)/built

test: build $(VENV)/has-test
	$(BIN)/python -m pytest -q

test-peers: build $(VENV)/has-frameworks
	$(BIN)/python -m pytest -q tests/peers tests/torch tests/test_docs.py tests/storage/test_format_1.py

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

lint: $(VENV)/has-build $(VENV)/has-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/cython-lint $(CYTHON_FILES)
	$(BIN)/clang-format --dry-run --Werror $(C_FILES)

format: $(VENV)/has-lint
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(C_FILES)

# ROWS is a regular expression that chooses rows: `make bench-peers ROWS=Adam`.
bench: build $(VENV)/has-bench
	$(BIN)/python -m bench '$(or $(ROWS),^(optim|batchnorm|shuffle) .* core$$)'

bench-peers: build $(VENV)/has-peers
	$(BIN)/python -m bench --peers '$(or $(ROWS),(core|broad)$$)'

bench-breadth: build $(VENV)/has-peers
	$(BIN)/python -m bench --peers --name breadth '$(ROWS).*drawn$$'

bench-docs: bench-breadth
	$(BIN)/python -m bench --peers --name docs '(core|broad)$$'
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
