// Prints the GB/s at which some threads read memory that is far larger than the caches.
// Build it with: c++ -O3 -march=native -pthread benchmarks/bandwidth.cpp

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

constexpr std::size_t kBytes = std::size_t{1} << 30U;
constexpr std::size_t kWordsInLine = 8;

std::atomic<std::uint64_t> opaque = 0;

/// Reads `streams` parts of the words side by side, since one stream may not fill the bus.
void read_all(const std::uint64_t* words, std::size_t count, std::size_t streams) {
  const std::size_t length = count / streams / kWordsInLine * kWordsInLine;
  std::uint64_t sum = 0;
  for (std::size_t i = 0; i < length; i += kWordsInLine) {
    for (std::size_t stream = 0; stream < streams; ++stream) {
      sum += words[stream * length + i];
    }
  }
  opaque += sum;
}

double measure(const std::uint64_t* words, int threads, std::size_t streams) {
  const std::size_t share = kBytes / sizeof(*words) / threads;
  const auto start = std::chrono::steady_clock::now();
  std::vector<std::thread> readers;
  for (int thread = 0; thread < threads; ++thread) {
    readers.emplace_back(read_all, words + thread * share, share, streams);
  }
  for (std::thread& reader : readers) {
    reader.join();
  }
  const std::chrono::duration<double, std::nano> time = std::chrono::steady_clock::now() - start;
  return kBytes / time.count();
}

int main(int count, char** arguments) {
  const int threads = count > 1 ? std::atoi(arguments[1]) : 1;
  auto* words = static_cast<std::uint64_t*>(std::aligned_alloc(2U << 20U, kBytes));
#ifdef MADV_HUGEPAGE
  madvise(words, kBytes, MADV_HUGEPAGE);
#endif
  std::fill_n(words, kBytes / sizeof(*words), 1);
  double best = 0;
  for (int round = 0; round < 20; ++round) {
    best = std::max(best, measure(words, threads, std::size_t{1} << (round % 4)));
  }
  std::printf("%.1f GB/s\n", best);
}
