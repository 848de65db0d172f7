#ifdef __linux__
#include <sched.h>
#endif
#ifdef __APPLE__
#include <sys/sysctl.h>
#endif

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <limits>
#include <string>
#include <thread>

#include "devices/cpu/kernels.h"
#include "devices/cpu/thread_pool.h"

namespace envoi::cpu {
namespace {

#ifdef __linux__
constexpr std::int64_t kUnlimited = std::numeric_limits<int>::max();

/// A cgroup of either version. "max" and -1 mean that there is no limit.
std::int64_t quota_in(const std::filesystem::path& group) {
  std::int64_t quota = 0;
  std::int64_t period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? divide_up(quota, period) : kUnlimited;
}

/// The tightest limit of this process's cgroups and of those above them.
std::int64_t cgroup_cores() {
  std::int64_t cores = kUnlimited;
  std::ifstream memberships("/proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    const bool unified = line.starts_with("0::");
    const bool limits_cpu =
        line.find(":cpu,") != std::string::npos || line.find("cpu:") != std::string::npos;
    const std::size_t slash = line.find('/');
    if ((unified || limits_cpu) && slash != std::string::npos) {
      std::filesystem::path group = unified ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu";
      cores = std::min(cores, quota_in(group));
      for (const auto& part : std::filesystem::path(line.substr(slash + 1))) {
        cores = std::min(cores, quota_in(group /= part));
      }
    }
  }
  return cores;
}
#endif

}  // namespace

int available_cores() {
  int cores = static_cast<int>(std::thread::hardware_concurrency());
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) {
    cores = CPU_COUNT(&allowed);
  }
  static const std::int64_t kQuota = cgroup_cores();
  cores = static_cast<int>(std::min<std::int64_t>(cores, kQuota));
#endif
#ifdef __APPLE__
  // Every step would wait for the efficiency cores.
  std::size_t size = sizeof cores;
  sysctlbyname("hw.perflevel0.logicalcpu", &cores, &size, nullptr, 0);
#endif
  return std::max(cores, 1);
}

}  // namespace envoi::cpu
