#!/usr/bin/env bash
# Checks which instruction sets fastdl finds on several emulated x86-64 CPUs. Then runs the kernels'
# tests on one without AVX, and on AArch64. Needs an x86-64 Debian with qemu-user and
# gcc-aarch64-linux-gnu, and changes nothing outside its scratch folder.
source "$(dirname "$0")/common.sh"
unset OPENBLAS_CORETYPE # A kernel chosen for the host would not run on the guest.
cd "$root"

expect_isas() {
    local cpu=$1 expected=$2 found
    found=$(qemu-x86_64 -cpu "$cpu,check=off" "$python" -c \
        "from fastdl._core import runtime; print(*runtime.supported_isas())")
    echo "$cpu: $found"
    [[ $found == "$expected" ]] || { echo "expected: $expected" >&2 && exit 1; }
}
expect_isas Nehalem "sse2"
expect_isas Haswell "sse2 avx2"
expect_isas Haswell,-xsave "sse2" # It has AVX2, but the system does not save the AVX registers.
expect_isas Haswell,-fma "sse2"
expect_isas Dhyana "sse2 avx2" # Made by Hygon, a vendor that GCC's own detection does not know.

qemu-x86_64 -cpu Nehalem "$python" -m pytest -q "${kernel_tests[@]}" | tail -n 20

# The Hygon runs only loops that have no masked loads. Unlike a real CPU, QEMU 7.2 reads the lanes
# that an AVX load masks off, and so crashes on an array that ends at the end of a page.
qemu-x86_64 -cpu Dhyana,check=off "$python" -m pytest -q tests/init -k same_bits | tail -n 20

# Unpack Debian's AArch64 Python into a folder, and cross-compile for it.
copy_checkout
guest=$scratch/guest
mkdir -p "$scratch"/apt/{lists,archives}/partial "$guest"
touch "$scratch/apt/status"
apt=(
    apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)"
    -o Dir::State="$scratch/apt" -o Dir::State::status="$scratch/apt/status" -o Dir::Cache="$scratch/apt"
)
"${apt[@]}" update
"${apt[@]}" install --download-only --no-install-recommends python3 libpython3-dev libstdc++6
for package in "$scratch"/apt/archives/*.deb; do dpkg-deb --extract "$package" "$guest"; done

arm=(qemu-aarch64 -cpu cortex-a72 -L "$guest" "$guest/usr/bin/python3")
version=$("${arm[@]}" -c "import sysconfig; print(sysconfig.get_python_version())")
"$python" -m pip install -q --target "$scratch/packages" --only-binary :all: \
    --python-version "$version" --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
    --group build pytest hypothesis joblib pandas scipy
"$python" setup.py -q --version >/dev/null # Runs Cython natively, which is much quicker.
export PYTHONPATH=$scratch/packages
CC=aarch64-linux-gnu-gcc CFLAGS="-Werror -I$guest/usr/include/python$version -idirafter $guest/usr/include" \
    "${arm[@]}" setup.py -q build_ext --inplace
"${arm[@]}" -c "import fastdl; fastdl.show_config()"
"${arm[@]}" -m pytest -q "${kernel_tests[@]}" | tail -n 20
