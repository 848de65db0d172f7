#!/usr/bin/env bash
# Cross-compiles and links the C++ for Apple silicon, against the macOS wheels of MLX and ExecuTorch.
# Zig supplies clang 19, libc++ 19 and the C library. The Python module is left out; nothing is run.
set -euo pipefail
cd "$(dirname "$0")/.."
build=$PWD/${1:-build/macos}
version_of() { sed -n "s/^set(ENVOI_$1_VERSION \(.*\))/\1/p" CMakeLists.txt; }

uv pip install --quiet --target "$build/tools" ziglang==0.14.1
MACOSX_DEPLOYMENT_TARGET=14.0 uv pip install --quiet --target "$build/packages" --no-deps \
  --python-platform aarch64-apple-darwin \
  "executorch==$(version_of EXECUTORCH)" "mlx-metal==$(version_of MLX)"

# The libraries' folders only: Linux's own headers must stay out of sight.
mkdir -p "$build/include"
ln -sfn /usr/include/{flatbuffers,hwy,xxhash.h} "$build/include"
cat > "$build/c++" << EOF
#!/bin/sh
exec "$build/tools/ziglang/zig" c++ -target aarch64-macos.14.0 -fno-sanitize=undefined -g0 "\$@"
EOF
chmod +x "$build/c++"

# With no build type, only the kernels are optimized, which keeps the build short.
cmake -S . -B "$build" -G Ninja -DCMAKE_BUILD_TYPE=None -DCMAKE_SYSTEM_NAME=Darwin \
  -DCMAKE_SYSTEM_PROCESSOR=arm64 -DCMAKE_CXX_COMPILER="$build/c++" \
  -DCMAKE_INSTALL_NAME_TOOL=/bin/true -DCMAKE_BUILD_WITH_INSTALL_RPATH=ON \
  -DFLATBUFFERS_INCLUDE_DIR="$build/include" -DFLATC=/usr/bin/flatc \
  -DHIGHWAY_INCLUDE_DIR="$build/include" -DXXHASH_INCLUDE_DIR="$build/include" \
  -DCMAKE_PREFIX_PATH="$build/packages" \
  -DENVOI_WERROR=ON -DENVOI_CUDA=OFF -DENVOI_MLX=ON -DENVOI_EXECUTORCH=ON
cmake --build "$build" -- -k 0
