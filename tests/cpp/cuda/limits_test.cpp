#include <elf.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <set>

#include "devices/cuda/blueprint.h"
#include "devices/cuda/known_gpus.h"
#include "devices/cuda/system/compiler.h"
#include "ir/text.h"
#include "workloads.h"

// Holds the plans for each kind of GPU to its limits, without any GPU.
namespace envoi::cuda {
namespace {

/// From the architecture traits of NVIDIA's libcu++, and its cuda_occupancy.h.
struct Limits {
  const char* capability;
  std::int64_t block_shared_kibibytes;
  int resident_threads;
  int resident_blocks;
  bool has_clusters;
  bool has_wgmma;
};

constexpr auto kLimits = std::to_array<Limits>({{"8.0", 163, 2048, 32, false, false},
                                                {"8.6", 99, 1536, 16, false, false},
                                                {"8.9", 99, 1536, 24, false, false},
                                                {"9.0", 227, 2048, 32, true, true},
                                                {"10.0", 227, 2048, 32, true, false},
                                                {"12.0", 99, 1536, 24, true, false}});
constexpr int kMaxBlockThreads = 1024;
constexpr int kMaxPortableCluster = 8;
/// What the driver takes for each block.
constexpr std::int64_t kReservedBytes = 1024;

void PrintTo(const Limits& limits, std::ostream* stream) {
  *stream << limits.capability;
}

struct Planned {
  std::string name;
  Route route;
  Launch launch;

  [[nodiscard]] bool has(std::string_view text) const {
    return launch.source.find(text) != std::string::npos;
  }

  /// The number that follows `text` in the source, or else in the variant.
  [[nodiscard]] std::int64_t number_after(std::string_view text) const {
    const std::string& whole = has(text) ? launch.source : launch.variant;
    const std::size_t place = whole.find(text);
    if (place == std::string::npos) {
      throw std::runtime_error(ir::text(name, " has no '", text, "'"));
    }
    return std::stoll(whole.substr(place + text.size(), 20));
  }

  [[nodiscard]] std::int64_t stages() const { return number_after("kStages = "); }
  [[nodiscard]] std::int64_t resident() const { return number_after("bounds__(kThreads, "); }
  [[nodiscard]] std::int64_t cluster() const {
    return has("__cluster_dims__(") ? number_after("__cluster_dims__(") : 1;
  }
};

const ir::Bindings kExample = {300, 20};

std::vector<Planned> plan_everything(const Gpu& gpu) {
  static const std::vector<Workload> workloads = make_workloads();
  std::vector<Planned> all;
  for (const Workload& workload : workloads) {
    PackedWeights weights;
    ir::Conditions conditions(kExample);
    const Effort every_choice{.choices = 1000};
    Blueprint blueprint =
        make_blueprint(workload.graph, {}, gpu, every_choice, weights, conditions);
    for (Task& task : blueprint.tasks) {
      const Route route = blueprint.route(task);
      EXPECT_EQ(task.choices.empty(), is_library(route)) << workload.name;
      for (Launch& launch : task.choices) {
        const std::string name = ir::text(workload.name, ": ", launch.name, ", ", launch.variant);
        all.push_back({name, route, std::move(launch)});
      }
    }
  }
  return all;
}

template <class Record>
Record record_at(const std::string& binary, std::size_t offset) {
  Record record{};
  std::memcpy(&record, &binary.at(offset), sizeof(record));
  return record;
}

/// The size of the section in which a compiled kernel declares its arrays in shared memory.
std::int64_t declared_shared_bytes(const std::string& binary, const std::string& kernel) {
  const auto header = record_at<Elf64_Ehdr>(binary, 0);
  const auto section_at = [&](int number) {
    return record_at<Elf64_Shdr>(binary, header.e_shoff + number * sizeof(Elf64_Shdr));
  };
  const char* names = &binary.at(section_at(header.e_shstrndx).sh_offset);
  for (int number = 0; number < header.e_shnum; ++number) {
    if (names + section_at(number).sh_name == ".nv.shared." + kernel) {
      return static_cast<std::int64_t>(section_at(number).sh_size);
    }
  }
  return 0;
}

class LimitsTest : public testing::TestWithParam<Limits> {
 protected:
  [[nodiscard]] const std::vector<Planned>& launches() const {
    static std::map<int, std::vector<Planned>> by_capability;
    if (!by_capability.contains(gpu_.capability)) {
      by_capability[gpu_.capability] = plan_everything(gpu_);
    }
    return by_capability[gpu_.capability];
  }

  [[nodiscard]] bool fit_together(std::int64_t blocks, const Launch& launch) const {
    return blocks * (launch.shared_bytes + kReservedBytes) <= block_bytes_ + kReservedBytes;
  }

  /// Of each kind of kernel that `is_wanted`, compiles the one that asks for the most memory. The
  /// assembler refuses any instruction that the GPU lacks.
  template <class Predicate>
  void expect_fullest_compile_and_fit(Predicate is_wanted) const {
    std::map<std::string, const Planned*> fullest;
    for (const Planned& each : launches()) {
      const std::string kind =
          ir::text(static_cast<int>(each.route), each.launch.name, each.cluster() > 1,
                   each.has("HAS_TRAILERS 1"), each.has("HAS_NORM 1"), each.launch.maps.empty(),
                   each.has("gemm_shallow.cuh"));
      const auto known = fullest.find(kind);
      if (is_wanted(each) && (known == fullest.end() ||
                              known->second->launch.shared_bytes <= each.launch.shared_bytes)) {
        fullest[kind] = &each;
      }
    }
    std::vector<std::string_view> sources;
    sources.reserve(fullest.size());
    for (const auto& [kind, each] : fullest) {
      sources.emplace_back(each->launch.source);
    }
    ASSERT_FALSE(sources.empty());
    const std::vector<std::string> binaries = compile(sources, gpu_, DiskCache({}));
    // From 9.0 the section begins with the driver's share, which the limit has left out already.
    const std::int64_t counted_twice = gpu_.capability >= 90 ? kReservedBytes : 0;
    auto binary = binaries.begin();
    for (const auto& [kind, each] : fullest) {
      const std::int64_t declared = declared_shared_bytes(*binary++, each->launch.name);
      EXPECT_LE(declared - counted_twice + each->launch.shared_bytes, block_bytes_) << each->name;
    }
  }

  Limits limits_ = GetParam();
  Gpu gpu_ = known_gpu(limits_.capability);
  std::int64_t block_bytes_ = limits_.block_shared_kibibytes << 10;
};

INSTANTIATE_TEST_SUITE_P(Capability, LimitsTest, testing::ValuesIn(kLimits));

TEST_P(LimitsTest, EveryLaunchFits) {
  std::set<Route> routes;
  for (const Planned& each : launches()) {
    const Launch& launch = each.launch;
    routes.insert(each.route);
    EXPECT_LE(launch.shared_bytes, block_bytes_) << each.name;
    EXPECT_LE(launch.threads, kMaxBlockThreads) << each.name;
    EXPECT_LE(each.resident(), limits_.resident_blocks) << each.name;
    EXPECT_LE(each.resident() * launch.threads, limits_.resident_threads) << each.name;
    EXPECT_LE(each.cluster(), limits_.has_clusters ? kMaxPortableCluster : 1) << each.name;
    EXPECT_EQ(launch.blocks.evaluate(kExample) % each.cluster(), 0) << each.name;
  }
  // All that come before the libraries, but for Distance, whose memory is the same on any GPU.
  EXPECT_EQ(routes.size(), static_cast<std::size_t>(Route::Cublas) - 1);
}

TEST_P(LimitsTest, OnlyItsOwnInstructionsAreAskedFor) {
  const auto is_for_hopper = [](const Planned& each) {
    return each.has("USES_WGMMA 1") || each.has("wgmma.") || !each.launch.maps.empty();
  };
  const auto overlaps = [](const Planned& each) { return each.has("OVERLAPS_LAUNCHES 1"); };
  EXPECT_EQ(std::ranges::any_of(launches(), is_for_hopper), limits_.has_wgmma);
  EXPECT_EQ(std::ranges::any_of(launches(), overlaps), limits_.has_clusters);
  EXPECT_EQ(gpu_.architecture().ends_with('a'), limits_.has_wgmma);
}

TEST_P(LimitsTest, AProductLoadsTwoTilesAhead) {
  for (const Planned& each : launches()) {
    if (each.route == Route::Gemm || each.route == Route::MixedGemm ||
        (each.route == Route::ExpertGemm && each.has("gemm.cuh"))) {
      EXPECT_TRUE(fit_together(each.resident(), each.launch)) << each.name;
      if (each.has("gemm_shallow.cuh")) {
        continue;
      }
      const std::int64_t steps = each.has("kSteps = ") ? each.number_after("kSteps = ") : 3;
      EXPECT_GE(each.stages(), std::min<std::int64_t>(steps, 3)) << each.name;
    }
  }
}

TEST_P(LimitsTest, DecodingKeepsWeightsInFlight) {
  // A longer vector leaves the smallest GPUs room for little else.
  constexpr std::int64_t kLongestUsualVector = 28672;
  for (const Planned& each : launches()) {
    const bool is_gemv = each.route == Route::Gemv || each.route == Route::ExpertGemv;
    if (each.route == Route::FewRows ||
        (is_gemv && each.number_after("kDepth = ") <= kLongestUsualVector)) {
      const std::int64_t steps = std::stoll(each.name.substr(each.name.rfind(" of ") + 4));
      const std::int64_t wanted = is_gemv ? 3 : 2;
      EXPECT_GE(each.stages(), std::min(steps, wanted)) << each.name;
    }
  }
}

// This takes over a minute, so only `make test-slow` runs it.
TEST_P(LimitsTest, DISABLED_TheFullestKernelOfEachKindCompilesAndFits) {
  expect_fullest_compile_and_fit([](const Planned& /*each*/) { return true; });
}

/// These mix clusters and overlapping launches with mma.sync.
class BlackwellTest : public LimitsTest {};

INSTANTIATE_TEST_SUITE_P(Capability, BlackwellTest, testing::Values(kLimits[4], kLimits[5]));

TEST_P(BlackwellTest, ClustersAndDecodingCompileAndFit) {
  expect_fullest_compile_and_fit([](const Planned& each) {
    return each.cluster() == kMaxPortableCluster || each.has("HAS_TRAILERS 1");
  });
}

TEST(StandingIn, HopperPlansAsEachGpuAndCompilesForItself) {
  for (const Limits& limits : kLimits) {
    const Gpu wanted = known_gpu(limits.capability);
    const Gpu gpu = standing_in(known_gpu("9.0"), limits.capability);
    EXPECT_EQ(gpu.architecture(), limits.has_wgmma ? "sm_90a" : "sm_90");
    EXPECT_EQ(gpu.has_clusters(), limits.has_clusters);
    EXPECT_EQ(gpu.shared_bytes_each(1), limits.block_shared_kibibytes << 10);
    EXPECT_EQ(gpu.multiprocessors, wanted.multiprocessors);
  }
}

TEST(StandingIn, PortableStillLeavesOutEveryFeature) {
  Gpu real = known_gpu("9.0");
  real.portable = true;
  const Gpu gpu = standing_in(real, "9.0");
  EXPECT_FALSE(gpu.has_clusters() || gpu.overlaps_launches() || gpu.has_wgmma());
  EXPECT_EQ(gpu.architecture(), "sm_90");
}

TEST(StandingIn, SaysWhatTheRealGpuLacks) {
  const auto refusal = [](std::string_view real, std::string_view planned) -> std::string {
    try {
      standing_in(known_gpu(real), planned);
    } catch (const DeviceError& error) {
      return error.what();
    }
    return "none";
  };
  EXPECT_EQ(refusal("8.0", "12.0"),
            "ENVOI_CUDA_PLAN_FOR=12.0 needs clusters, which the A100 lacks");
  EXPECT_EQ(refusal("10.0", "9.0"), "ENVOI_CUDA_PLAN_FOR=9.0 needs wgmma, which the B200 lacks");
  EXPECT_NE(refusal("12.0", "8.0").find("164 KiB of shared memory"), std::string::npos);
  EXPECT_EQ(refusal("9.0", "120"),
            "ENVOI_CUDA_PLAN_FOR must be one of 8.0, 8.6, 8.9, 9.0, 10.0, 12.0, not '120'");
}

}  // namespace
}  // namespace envoi::cuda
