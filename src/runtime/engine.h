#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/executor.h"
#include "runtime/turns.h"

/// Computing on arrays outside any model, for the Array API. CUDA work goes on the default stream.
namespace envoi::runtime {

/// One device for all of a process's arrays. Calls from several threads take turns.
class Engine {
 public:
  /// An engine lasts until the process ends. Throws DeviceError.
  static Engine& of(const std::string& device);

  [[nodiscard]] const std::string& name() const { return name_; }
  /// Which GPU it is, on cuda.
  [[nodiscard]] int index() const { return eager_.device().index(); }
  [[nodiscard]] Space space() const { return space_; }

  /// A copy in `space`, which is the host's or the engine's, of a dense tensor in either.
  Tensor copy_to(const Tensor& source, Space space);
  /// Both are dense, have the same size and do not overlap.
  void copy(const Tensor& target, const Tensor& source);

 private:
  friend class Function;
  explicit Engine(const std::string& device);

  std::string name_;
  /// Single operations meet new sizes all the time. A traced function gets kernels for its own.
  Executor eager_;
  Executor traced_;
  Space space_;
  Turns turns_;
};

/// A graph without host operators, prepared on an engine. Its errors are InputErrors.
class Function {
 public:
  enum class Kind : std::uint8_t {
    Eager,
    InPlace,  ///< Eager, and the first output is written over the first input, which is dense.
    Traced,
  };

  Function(Engine& engine, const ir::Graph& graph, Kind kind = Kind::Eager);
  Function(const Function&) = delete;
  Function& operator=(const Function&) = delete;
  ~Function();

  [[nodiscard]] Engine& engine() const { return engine_; }

  /// `sizes` are the values of the graph's symbols. Inputs are on the host or the device.
  std::vector<Tensor> run(std::span<const Tensor* const> inputs, const ir::Bindings& sizes);

  /// For a graph that is elementwise over inputs of the shape [symbol 0]: its output on `length`
  /// dense elements, with no planning. Bit i of `singles` says that input i is one number for all.
  /// Null where the device has no such path.
  BufferPtr run_map(std::span<const void* const> inputs, unsigned singles, std::int64_t length);

  /// The kernels of the latest `run` of any function of this kind on the engine.
  [[nodiscard]] std::string describe_last_run() const;

 private:
  std::unique_ptr<Map> plan_map(unsigned singles);

  Engine& engine_;
  Executor& executor_;
  Stage stage_;
  /// By `singles`.
  std::vector<std::optional<std::unique_ptr<Map>>> maps_;
};

}  // namespace envoi::runtime
