#!/usr/bin/env bash
# Runs the kernels' tests on an emulated x86-64 CPU without AVX, and on AArch64. Needs an x86-64
# Debian with qemu-user and gcc-aarch64-linux-gnu; it changes nothing outside its scratch folder.
source "$(dirname "$0")/common.sh"
unset OPENBLAS_CORETYPE # A kernel chosen for the host would not run on the guest.
cd "$root"
baseline=(qemu-x86_64 -cpu Nehalem "$python")
"${baseline[@]}" -c "import fastdl; fastdl.show_config()"
"${baseline[@]}" -m pytest -q "${kernel_tests[@]}" | tail -n 20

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
    --group build pytest hypothesis pandas scipy
"$python" setup.py -q --version >/dev/null # Runs Cython natively, which is much quicker.
export PYTHONPATH=$scratch/packages
CC=aarch64-linux-gnu-gcc CFLAGS="-Werror -I$guest/usr/include/python$version -idirafter $guest/usr/include" \
    "${arm[@]}" setup.py -q build_ext --inplace
"${arm[@]}" -c "import fastdl; fastdl.show_config()"
"${arm[@]}" -m pytest -q "${kernel_tests[@]}" | tail -n 20
