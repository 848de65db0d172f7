#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "runtime/array.h"

namespace envoi::runtime {

/// A graph without host operators, optimized for a device and ready to be specialized.
struct Stage {
  ir::Graph graph;
  /// Of the graph before complex values were split, which is how arrays are typed between plans.
  std::vector<DType> output_dtypes;
  /// The symbols that its plans depend on.
  std::vector<ir::SymbolId> symbols;
  std::vector<Donation> donations;
};

/// The stage's graph for the sizes, dtypes and strides of these inputs.
ir::Graph specialize(const Stage& stage, std::span<const Array> inputs,
                     const ir::Bindings& bindings);

/// Runs stages on one device. It plans a stage for each new set of sizes and strides, and keeps the
/// plans that were used last.
class Executor {
 public:
  /// The plan in use is kept even if it alone is over the limit.
  static constexpr std::size_t kMaxPlanBytes = std::size_t{1} << 30U;
  static constexpr std::size_t kMaxPlans = 1024;

  explicit Executor(std::unique_ptr<Device> device) : device_(std::move(device)) {}

  [[nodiscard]] Device& device() const { return *device_; }

  Stage prepare(const ir::Graph& graph, std::vector<Donation> donations);

  /// `stage` must stay where it is until it is forgotten or the executor goes. Throws GraphError if
  /// the sizes break a shape rule.
  std::vector<Array> run(const Stage& stage, std::vector<Array> inputs,
                         const ir::Bindings& bindings, Stream stream);

  /// Empties a stage that is about to go, and frees its plans and the device's copies of its
  /// weights.
  void forget(Stage& stage);

  /// Starts the list of plans that `describe_call` reports. A profile gets the call's kernels.
  void begin_call(Profile* profile = nullptr) {
    ++call_;
    profile_ = profile;
  }
  [[nodiscard]] std::string describe_call() const;

 private:
  using Key = std::pair<const Stage*, std::vector<std::int64_t>>;

  struct Entry {
    Key key;
    std::unique_ptr<Plan> plan;
    std::vector<ir::Dims> output_dims;
    std::uint64_t last_call = 0;
  };

  Entry& find_plan(const Stage& stage, const std::vector<Array>& inputs,
                   const ir::Bindings& bindings);
  void evict_old_plans();

  // Declared first, since it must outlive the plans.
  std::unique_ptr<Device> device_;
  /// The most recently used is last.
  std::list<Entry> plans_;
  std::map<Key, std::list<Entry>::iterator> index_;
  std::uint64_t call_ = 0;
  Profile* profile_ = nullptr;
};

}  // namespace envoi::runtime
