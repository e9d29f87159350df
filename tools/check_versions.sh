#!/usr/bin/env bash
# Builds a wheel for each Python, alternating between GCC and Clang, and runs the suite on it. The
# oldest Python's wheel is also tested with the oldest NumPy. Arguments: interpreters, oldest first.
source "$(dirname "$0")/common.sh"
copy_checkout
oldest_numpy=$(sed -n 's/^dependencies = \["numpy>=\([0-9.]*\)".*/\1/p' pyproject.toml)
compilers=(gcc clang)
mkdir "$scratch/away"
cp -r tests docs README.md conftest.py pyproject.toml "$scratch/away"

run_suite() {
    (cd "$scratch/away" && "$scratch/env/bin/python" -c "import fastdl; fastdl.show_config()" &&
        "$scratch/env/bin/python" -m pytest -q tests -k "not links_lead" | tail -n 20)
}

turn=0
for interpreter in "$@"; do
    "$interpreter" -m venv --clear "$scratch/env"
    "$scratch/env/bin/python" -m pip install -q 'pip>=25.1'
    CC=${compilers[turn % 2]} CFLAGS=-Werror "$scratch/env/bin/python" -m pip install -q . --group test
    run_suite
    if ((turn++ == 0)); then
        "$scratch/env/bin/python" -m pip install -q "numpy==$oldest_numpy.*" --group test
        run_suite
    fi
done
