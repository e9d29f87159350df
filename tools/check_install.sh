#!/usr/bin/env bash
# Installs the checkout, its sdist, a wheel built from that sdist and a git URL, each into an empty
# environment, and runs the README's example away from the source.
source "$(dirname "$0")/common.sh"
copy_checkout
awk '/^```python/ {inside = 1; next} inside && /^```/ {exit} inside' README.md >"$scratch/example.py"
"$python" -m build -q --outdir "$scratch/dist"
cd "$scratch"

# auditwheel fails if the wheel fits no manylinux policy. It copies any library that the policy
# does not allow into a .libs folder, so that folder must stay empty.
auditwheel repair --wheel-dir repaired dist/*.whl
if "$python" -m zipfile --list repaired/*.whl | grep '\.libs/.'; then
    echo "the wheel links more than the C runtime" >&2
    exit 1
fi

for target in repaired/*.whl dist/*.tar.gz ./source "git+file://$root"; do
    echo "== $target"
    "$python" -m venv --clear empty
    empty/bin/python -m pip install -q "$target"
    empty/bin/python example.py
done
