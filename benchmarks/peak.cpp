// Prints the float32 GFLOP/s of one core that does nothing but multiply-adds in registers.
// Build it with: c++ -O2 -march=native -ffp-contract=fast benchmarks/peak.cpp

#include <algorithm>
#include <chrono>
#include <cstdio>

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
using Vector = float __attribute__((vector_size(kLanes * sizeof(float))));

/// Enough independent sums to hide the latency, and few enough for the registers.
constexpr int kSums = kLanes == 8 ? 12 : 24;
constexpr int kSteps = 4'000'000;

volatile Vector opaque = {};

double measure() {
  const Vector factor = opaque;
  Vector sums[kSums];
  for (Vector& sum : sums) {
    sum = opaque;
  }
  const auto start = std::chrono::steady_clock::now();
  for (int step = 0; step < kSteps; ++step) {
#pragma GCC unroll 24
    for (Vector& sum : sums) {
      sum = sum * factor + factor;
    }
  }
  for (const Vector& sum : sums) {
    opaque = sum;
  }
  const std::chrono::duration<double, std::nano> time = std::chrono::steady_clock::now() - start;
  return 2.0 * kLanes * kSums * kSteps / time.count();
}

int main() {
  double best = 0;
  for (int round = 0; round < 50; ++round) {
    best = std::max(best, measure());
  }
  std::printf("%.1f GFLOP/s\n", best);
}
