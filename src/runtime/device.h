#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "envoi/profile.h"
#include "fusion/reuse.h"
#include "ir/conditions.h"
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

  /// A buffer of the host's space that its device is still computing waits here.
  [[nodiscard]] virtual void* data() const { return data_; }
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
using Donation = fusion::Reuse;

/// A graph, ready to run at one set of sizes.
class Plan {
 public:
  virtual ~Plan() = default;

  /// Inputs are in the device's space. Each output is a buffer of its own, or a donated input.
  /// Host outputs are complete once their `data` returns; CUDA outputs are ordered on `stream`. A
  /// failed Check throws InputError, and leaves the plan usable and the donated inputs unchanged.
  virtual std::vector<BufferPtr> run(std::span<const BufferPtr> inputs, Stream stream) = 0;

  /// As `run`, and appends an event for each kernel.
  virtual std::vector<BufferPtr> run_timed(std::span<const BufferPtr> inputs, Stream stream,
                                           Profile& profile) = 0;

  /// What the plan alone keeps allocated. The plan cache holds the sum under its limit.
  [[nodiscard]] virtual std::size_t held_bytes() const = 0;

  /// A line for each kernel, in order.
  [[nodiscard]] virtual std::string describe() const = 0;
};

/// A graph of symbolic sizes, scheduled and with its kernels compiled. It outlives what it binds.
class RangePlan {
 public:
  /// Ends each line that describes a plan that was bound.
  static constexpr std::string_view kRangeNote = " for any size";

  virtual ~RangePlan() = default;

  /// The bindings meet the conditions that it was made with. This compiles nothing.
  virtual std::unique_ptr<Plan> bind(const ir::Bindings& bindings) = 0;
};

/// An elementwise computation that runs on any number of elements, without even binding.
class Map {
 public:
  virtual ~Map() = default;

  /// `length` is the value of symbol 0, and at least 1.
  virtual BufferPtr run(std::span<const void* const> inputs, std::int64_t length) = 0;
};

/// A point in a stream's work.
class Fence {
 public:
  virtual ~Fence() = default;

  /// Returns once all the work before it is done.
  virtual void wait() = 0;
};

enum class Planning : std::uint8_t {
  /// The device has no RangePlan, and gets a graph of literal sizes for each call that is new.
  EachSize,
  /// `plan` takes little longer than binding.
  Quick,
  /// `plan` compiles kernels. It may be called on another thread, while the device is in use.
  Compiling,
};

/// One model's use of a device. It keeps what the model's plans share, such as packed weights, and
/// outlives them. Calls come one at a time, but from any thread.
class Device {
 public:
  virtual ~Device() = default;

  [[nodiscard]] virtual Space space() const = 0;

  /// Which GPU its memory is on.
  [[nodiscard]] virtual int index() const { return 0; }

  [[nodiscard]] virtual bool is_gpu() const { return space() != Space::Host; }

  /// Whether it wants a page of keys or values to lie as [positions, heads, size], so that
  /// neighbouring pages are one run of positions. PagedAttention then gets a Permute of each pool.
  [[nodiscard]] virtual bool wants_positions_first() const { return false; }

  /// Whether it has ToE4M3 and FromE4M3, and wants FP8 as those in place of its recipes.
  [[nodiscard]] virtual bool multiplies_float8() const { return false; }

  [[nodiscard]] virtual Planning planning() const { return Planning::EachSize; }

  /// Runs the passes that do not depend on sizes, once for each graph when a model is loaded.
  /// Throws UnsupportedError for a dtype that the device lacks.
  virtual ir::Graph optimize(ir::Graph graph, const passes::Evaluator& evaluate) = 0;

  /// `graph` is an optimized graph, specialized. It has no complex dtype, elementwise recipe, host
  /// operator or SizeValue. An empty value is an unused input, or an output that is a Broadcast of
  /// a reshaped Literal.
  virtual std::unique_ptr<Plan> plan(const ir::Graph& graph,
                                     std::span<const Donation> donations) = 0;

  /// `graph` is as for `plan`, but may have symbolic sizes, none of them 0, and SizeValue nodes.
  /// The plan adds what it relies on to `conditions`. Throws NotLiteral for a size that must be
  /// fixed.
  virtual std::unique_ptr<RangePlan> plan_range(const ir::Graph& /*graph*/,
                                                std::span<const Donation> /*donations*/,
                                                ir::Conditions& /*conditions*/) {
    return nullptr;
  }

  /// `graph` is as for `plan_range`, and has one output and no Check. Its inputs are single numbers
  /// or have the length of symbol 0. A device may give null.
  virtual std::unique_ptr<Map> plan_map(const ir::Graph& /*graph*/) { return nullptr; }

  /// Frees its copies of weights that no longer exist, and may free its arena. It does not throw.
  virtual void sweep() = 0;

  virtual BufferPtr allocate(std::size_t bytes, Stream stream) = 0;

  /// A buffer of `bytes` that starts with what `smaller` holds, if that is not null. The sizes are
  /// multiples of `unit`. The two may share their memory.
  virtual BufferPtr enlarge(const Buffer* smaller, std::size_t bytes, std::size_t /*unit*/) {
    BufferPtr larger = allocate(bytes, nullptr);
    if (smaller != nullptr) {
      Buffer start(larger->data(), smaller->bytes(), space());
      copy(start, *smaller, nullptr);
    }
    return larger;
  }

  /// A buffer in the device's space that the host can read and write too, so that a few numbers
  /// pass between them with no copy to wait for. A plan should read each element only once.
  virtual BufferPtr allocate_mapped(std::size_t bytes) { return allocate(bytes, nullptr); }

  /// Marks the end of the work so far. Null on a device whose calls are complete on return.
  virtual std::unique_ptr<Fence> fence(Stream /*stream*/) { return nullptr; }

  /// How much more it could allocate. Nothing if its memory is the host's.
  [[nodiscard]] virtual std::optional<std::size_t> free_bytes() const { return std::nullopt; }

  /// Lets go of the freed buffers that it keeps for later calls.
  virtual void trim() {}

  /// Each buffer is on the host or in the device's space, and their sizes are equal. On return, a
  /// host `target` is complete and a host `source` may be freed.
  virtual void copy(Buffer& target, const Buffer& source, Stream stream) = 0;
};

struct DeviceOptions {
  /// 0 takes every core that the process may use.
  int threads = 0;
  /// Which of the machine's GPUs. `open_device` takes it from the name.
  int index = 0;
};

class Driver {
 public:
  virtual ~Driver() = default;

  /// Whether the device computes on a GPU. Throws DeviceError, with the reason, if it cannot work
  /// on this machine. Only cuda is asked for an `index` other than 0.
  virtual bool probe(int index) = 0;

  virtual std::unique_ptr<Device> open(const DeviceOptions& options) = 0;
};

}  // namespace envoi::runtime

extern "C" __attribute__((visibility("default"))) envoi::runtime::Driver* envoi_driver();
