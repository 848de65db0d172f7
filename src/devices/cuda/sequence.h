#pragma once

#include <memory>
#include <variant>
#include <vector>

#include "devices/cuda/libraries/library_call.h"
#include "devices/cuda/recording.h"

namespace envoi::cuda {

/// A library's call, with where its operands and its result lie.
struct PlacedLibraryCall {
  struct Place {
    fusion::BufferId buffer;
    std::size_t offset;
  };

  std::shared_ptr<const LibraryCall> call;
  Place left;
  Place right;
  Place result;
};

/// Kernels and library calls that run in order, one by one or from CUDA graphs.
class Sequence {
 public:
  /// With `overlap`, a kernel starts while the one before it runs.
  explicit Sequence(bool overlap) : overlap_(overlap) {}

  /// `moves` says that an argument may be elsewhere at each launch.
  void add(std::variant<KernelCall, PlacedLibraryCall> work, bool moves);

  /// Looks up every address, and drops the graphs, which hold the old ones.
  void place(const AddressBook& book);

  /// Makes graphs of all but very short runs. `stream` is idle. A library's call that moves stays
  /// outside them, since a graph could not be told of that.
  void record(const AddressBook& book, CUstream stream);

  void launch(const AddressBook& book, CUstream stream);

  /// Launches each part by itself, outside the graphs, and appends an event recorded after each.
  void launch_marked(const AddressBook& book, CUstream stream, std::vector<OwnedEvent>& marks);

  [[nodiscard]] bool empty() const { return commands_.empty(); }

 private:
  struct Command {
    std::variant<KernelCall, PlacedLibraryCall> work;
    bool moves;
    /// For a kernel in a graph.
    Recording* recording = nullptr;
    CUgraphNode node = nullptr;

    [[nodiscard]] bool is_kernel() const { return work.index() == 0; }
    void enqueue(const AddressBook& book, CUstream stream, bool overlap);
  };

  /// The commands from `first` up to `end`.
  struct Graph {
    std::size_t first;
    std::size_t end;
    std::unique_ptr<Recording> recording;
  };

  void record_run(std::size_t first, std::size_t end, const AddressBook& book, CUstream stream);
  void enqueue_run(std::size_t first, std::size_t end, const AddressBook& book, CUstream stream);
  void rebind(const AddressBook& book);

  bool overlap_;
  std::vector<Command> commands_;
  std::vector<std::size_t> moving_kernels_;
  std::vector<Graph> graphs_;
};

/// Appends an event that tells when the stream reaches this point.
void add_mark(CUstream stream, std::vector<OwnedEvent>& marks);

}  // namespace envoi::cuda
