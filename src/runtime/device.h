#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "envoi/profile.h"
#include "ir/graph.h"
#include "passes/optimize.h"

/// All that the runtime knows of a device. Each device is a library, libenvoi_<name>, that is
/// loaded on first use and defines `envoi_driver`.
namespace envoi::runtime {

/// Dense memory. A device derives from it to own what it allocates; the runtime wraps a caller's
/// memory in the base class, aligned only for its dtype. A buffer may outlive its device.
class Buffer {
 public:
  Buffer(void* data, std::size_t bytes, Space space) : data_(data), bytes_(bytes), space_(space) {}
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  virtual ~Buffer() = default;

  [[nodiscard]] void* data() const { return data_; }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }
  [[nodiscard]] Space space() const { return space_; }

 private:
  void* data_;
  std::size_t bytes_;
  Space space_;
};

using BufferPtr = std::shared_ptr<Buffer>;

/// The caller's cudaStream_t. Devices that compute in host memory ignore it.
using Stream = void*;

/// Lets a plan write output `output` over input `input`, which has the same type, came from this
/// device and is not needed afterwards. That is how state is updated in place.
struct Donation {
  std::size_t input;
  std::size_t output;
};

/// A graph of literal sizes, ready to run.
class Plan {
 public:
  virtual ~Plan() = default;

  /// Inputs are in the device's space. Each output is a buffer of its own, or a donated input.
  /// Host outputs are complete on return; CUDA outputs are ordered on `stream`. A failed Check
  /// throws InputError, and leaves the plan usable and the donated inputs unchanged.
  virtual std::vector<BufferPtr> run(std::span<const BufferPtr> inputs, Stream stream) = 0;

  /// As `run`, and appends an event for each kernel.
  virtual std::vector<BufferPtr> run_timed(std::span<const BufferPtr> inputs, Stream stream,
                                           Profile& profile) = 0;

  /// What the plan alone keeps allocated. The plan cache holds the sum under its limit.
  [[nodiscard]] virtual std::size_t held_bytes() const = 0;

  /// A line for each kernel, in order.
  [[nodiscard]] virtual std::string describe() const = 0;
};

/// An elementwise computation that runs on any number of elements, with no planning for each.
class Map {
 public:
  /// The length of the graph that a Map is made from.
  static constexpr std::int64_t kNominalLength = std::int64_t{1} << 40;

  virtual ~Map() = default;

  /// Computes the first `length` elements, which is at least 1, from as many of each input that
  /// has the nominal length.
  virtual BufferPtr run(std::span<const void* const> inputs, std::int64_t length) = 0;
};

/// One model's use of a device. It keeps what the model's plans share, such as packed weights, and
/// outlives them. Calls come one at a time, but from any thread.
class Device {
 public:
  virtual ~Device() = default;

  [[nodiscard]] virtual Space space() const = 0;

  /// Runs the passes that do not depend on sizes, once for each graph when a model is loaded.
  /// Throws UnsupportedError for a dtype that the device lacks.
  virtual ir::Graph optimize(ir::Graph graph, const passes::Evaluator& evaluate) = 0;

  /// `graph` is an optimized graph, specialized. It has no complex dtype, elementwise recipe, host
  /// operator or SizeValue. An empty value is an unused input, or an output that is a Broadcast of
  /// a reshaped Literal.
  virtual std::unique_ptr<Plan> plan(const ir::Graph& graph,
                                     std::span<const Donation> donations) = 0;

  /// `graph` is as for `plan`, and has one output and no Check. Its inputs are single numbers or
  /// have the nominal length. A device may give null, and then gets a plan for each length.
  virtual std::unique_ptr<Map> plan_map(const ir::Graph& /*graph*/) { return nullptr; }

  /// Frees its copies of weights that no longer exist. It does not throw.
  virtual void sweep() = 0;

  virtual BufferPtr allocate(std::size_t bytes, Stream stream) = 0;

  /// Each buffer is on the host or in the device's space, and their sizes are equal. On return, a
  /// host `target` is complete and a host `source` may be freed.
  virtual void copy(Buffer& target, const Buffer& source, Stream stream) = 0;
};

struct DeviceOptions {
  /// 0 takes every core that the process may use.
  int threads = 0;
  /// Sizes will keep changing, so a device that compiles kernels passes them as arguments.
  bool any_size = false;
};

class Driver {
 public:
  virtual ~Driver() = default;

  /// Whether the device computes on a GPU. Throws DeviceError, with the reason, if it cannot work
  /// on this machine.
  virtual bool probe() = 0;

  virtual std::unique_ptr<Device> open(const DeviceOptions& options) = 0;
};

}  // namespace envoi::runtime

extern "C" __attribute__((visibility("default"))) envoi::runtime::Driver* envoi_driver();
