#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "envoi/model.h"
#include "runtime/background.h"
#include "runtime/stage.h"
#include "runtime/weight_pool.h"

namespace envoi::runtime {

/// Runs stages on one device, and keeps the plans that were used last.
///
/// Sizes that are new bind the stage's plan for their range. Those that keep coming get a plan of
/// their own, which a device that compiles makes in the background.
class Executor {
 public:
  /// The plan in use is kept even if it alone is over the limit.
  static constexpr std::size_t kMaxPlanBytes = std::size_t{1} << 30U;
  static constexpr std::size_t kMaxPlans = 1024;
  /// Of those, the ones that were only bound. A flood of new sizes then pushes out no other.
  static constexpr std::size_t kMaxBoundPlans = 256;
  static constexpr std::size_t kMaxRangesOfStage = 64;

  /// Sizes keep coming if they come so often within kHotWindow runs of their stage. Compiling takes
  /// a second or more of several cores, so it needs better evidence than planning does.
  static constexpr int kHotRunsToCompile = 32;
  static constexpr int kHotRunsToPlan = 4;
  static constexpr std::uint64_t kHotWindow = 1024;

  using Fit = passes::SizeRange::Fit;

  explicit Executor(std::unique_ptr<Device> device, Fit fit = Fit::Wide);
  /// For a model on the device with that name. Throws InputError for a precision that is not known.
  Executor(const std::string& device, const LoadOptions& options);

  [[nodiscard]] Device& device() const { return *device_; }
  /// What the stages of the model are to be made with.
  [[nodiscard]] DType precision() const { return precision_; }
  [[nodiscard]] WeightPool& weights() { return weights_; }

  /// `stage` must stay where it is until it is forgotten or the executor goes. Throws GraphError if
  /// the sizes break a shape rule.
  std::vector<Array> run(const Stage& stage, std::vector<Array> inputs, const Symbols& symbols,
                         Stream stream);

  /// Makes the plan for the range of these sizes, and their own. The inputs need no buffers.
  void prepare(const Stage& stage, std::span<const Array> inputs, const Symbols& symbols);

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
    /// What `plan` was bound from. Null if it was made for these sizes.
    std::shared_ptr<PlannedRange> range;
    std::unique_ptr<Plan> plan;
    std::vector<ir::Dims> output_dims;
    std::size_t held_bytes = 0;
    std::uint64_t last_call = 0;
    /// How often it has run since run `window_start` of its stage.
    int runs = 0;
    std::uint64_t window_start = 0;
    bool may_specialize = true;
  };

  struct StageRecord {
    std::vector<std::shared_ptr<PlannedRange>> ranges;
    std::uint64_t runs = 0;
  };

  struct Specializing {
    Key key;
    std::unique_ptr<BackgroundPlan> plan;
  };

  Entry& find_plan(const Stage& stage, std::span<const Array> inputs, const Symbols& symbols);
  Entry make_entry(const Stage& stage, const passes::CallSizes& call, const Symbols& symbols);
  void count_run(Entry& entry, std::span<const Array> inputs, const Symbols& symbols);
  void replace_plan(Entry& entry, OwnPlan own);
  void finish_specializing();
  void erase(std::list<Entry>::iterator entry);
  void evict_old_plans();

  // Each is declared before those that it must outlive.
  std::unique_ptr<Device> device_;
  WeightPool weights_;
  Fit fit_;
  DType precision_ = DType::Float32;
  bool specializes_;
  std::map<const Stage*, StageRecord> stages_;
  /// The most recently used is last.
  std::list<Entry> plans_;
  std::map<Key, std::list<Entry>::iterator> index_;
  std::size_t held_bytes_ = 0;
  std::size_t bound_plans_ = 0;
  std::optional<Specializing> specializing_;
  std::uint64_t call_ = 0;
  Profile* profile_ = nullptr;
};

}  // namespace envoi::runtime
