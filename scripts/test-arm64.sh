#!/bin/bash
# Cross-compiles the core and the cpu device for arm64, and runs the kernel tests under qemu.
set -euo pipefail
cd "$(dirname "$0")/.."
build=$PWD/${1:-build/arm64}
scripts/system-packages.sh g++-aarch64-linux-gnu qemu-user googletest

# With no build type, only the kernels are optimized, which keeps the build short.
configure() {
  cmake -G Ninja -DCMAKE_BUILD_TYPE=None -DCMAKE_SYSTEM_NAME=Linux \
    -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
    -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
    -DCMAKE_INSTALL_PREFIX="$build/prefix" "$@" > /dev/null
}

configure -S /usr/src/googletest -B "$build/googletest"
cmake --build "$build/googletest" --target install > /dev/null
configure -S . -B "$build" -DENVOI_TESTS=ON -DENVOI_PYTHON=OFF -DENVOI_CUDA=OFF -DENVOI_MLX=OFF \
  -DENVOI_EXECUTORCH=OFF
cmake --build "$build" --target envoi_cpu envoi_tests
qemu-aarch64 -L /usr/aarch64-linux-gnu "$build/tests/cpp/envoi_tests" --gtest_filter='Cpu/*'
