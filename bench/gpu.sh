#!/usr/bin/env bash
# Every check and timing that needs an NVIDIA card. Install with `pip install ".[test,cuda13]"` first.
set -euo pipefail
cd "$(dirname "$0")/.."
python -c "import cbct_splat; cbct_splat.get_backend('cuda')"
nvidia-smi --query-gpu=name,driver_version --format=csv
python -m cbct_splat info --check
python -m pytest -q tests/test_backends.py tests/test_quality.py
for tool in memcheck racecheck synccheck initcheck; do
    compute-sanitizer --tool "$tool" --error-exitcode 1 python -m pytest -q tests/test_backends.py -k "card and not whole"
done
python bench/floors.py cuda
python -m pytest -q bench -k cuda --benchmark-columns=min
python bench/growth.py cuda
python bench/large.py cuda
