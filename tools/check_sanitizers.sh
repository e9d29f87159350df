#!/usr/bin/env bash
# Runs the suite on a build with AddressSanitizer and UndefinedBehaviorSanitizer, and on one with
# ThreadSanitizer. Needs GCC on Linux. The argument `address` or `thread` runs only that one.
source "$(dirname "$0")/common.sh"
copy_checkout

check() {
    local flags="-fsanitize=$1 -fno-sanitize-recover=all" runtime=$2
    shift 2
    CC=gcc CFLAGS=$flags LDFLAGS=$flags "$python" setup.py -q build_ext --inplace --force
    # A sanitizer takes over fatal signals, which the tests of signals expect to see.
    set -- --ignore tests/threads/test_signals.py "$@"
    # Python is not built with the sanitizer, so its runtime and C++'s must be loaded first.
    LD_PRELOAD="$(gcc -print-file-name="$runtime") $(gcc -print-file-name=libstdc++.so)" \
        "$python" -m pytest -q --capture=sys -m "not huge and not measures_memory" "$@" | tail -n 20
}

for sanitizer in ${@:-address thread}; do
    if [[ $sanitizer == address ]]; then
        # The interpreter keeps memory until it exits; the suite looks for leaks in its own way.
        ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 PYTHONMALLOC=malloc \
            check address,undefined libasan.so
    else
        # ThreadSanitizer cannot follow the barriers of a BLAS or of OpenMP, or threads that start
        # after a fork. Polars crashes under it as soon as it is imported. It also defers signals,
        # which sends a chained faulthandler into a loop.
        TSAN_OPTIONS=halt_on_error=1:allocator_may_return_null=1 OPENBLAS_NUM_THREADS=1 \
            check thread libtsan.so --ignore tests/threads/test_affinity.py \
            --ignore tests/data/test_tables.py \
            -k "not forked and not parallel_grid and not torch and not installed_from_c"
    fi
done
