#!/usr/bin/env bash
# Runs pytest with the native code built under AddressSanitizer and UBSan. It needs g++, cmake and ninja.
#   scripts/sanitise.sh tests/test_fuzz.py tests/kernels/test_cpu.py
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

cmake -S . -B "$work/build" -G Ninja -DPython_EXECUTABLE="$(which python)" \
  -DCMAKE_CXX_FLAGS="-O1 -fsanitize=address,undefined -fno-sanitize-recover=all" \
  -DCMAKE_LIBRARY_OUTPUT_DIRECTORY="$work/sanitised/ascend_xla_native" >/dev/null
cmake --build "$work/build" >/dev/null

# Python is not built with the sanitisers, so their runtime must be loaded first, and C++'s with it.
LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0 PYTHONPATH="$work/sanitised" pytest --capture=sys "$@"
