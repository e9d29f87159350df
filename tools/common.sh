# Sourced by the checks in this folder. Each works on a copy of the checkout in a scratch folder.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python=$(command -v python) # The Makefile puts its environment first on the PATH.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

copy_checkout() {
    mkdir "$scratch/source"
    git -C "$root" ls-files -z --cached --others --exclude-standard |
        tar -C "$root" --null -T - -c | tar -C "$scratch/source" -x
    cd "$scratch/source"
}

# The tests that exercise the loops, except those that start another interpreter or take
# minutes under an emulator.
kernel_tests=(
    tests/optim/test_{parity,step,ema}.py tests/norm/test_{accuracy,properties,arguments}.py
    tests/data/test_take.py tests/dense/test_chain.py tests/dense/test_product.py
    tests/mlp/test_compiled_step.py::test_a_seed_gives_the_same_bits_everywhere
    tests/data/test_stream.py::test_the_stream_never_changes
    -k "not too_large and not every_length and not sticks and not threads_do_not"
)
