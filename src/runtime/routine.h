#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "runtime/executor.h"
#include "runtime/scope.h"

namespace envoi::runtime {

/// A graph, cut at its host operators into stages for the device. Most graphs are one stage.
class Routine {
 public:
  /// `donations` name the graph's inputs and outputs. The names of the leading inputs are for error
  /// messages.
  Routine(const ir::Graph& graph, Executor& executor, const std::vector<Donation>& donations = {},
          const std::vector<std::string>& input_names = {});

  /// Each output is dense and has memory of its own, or that of the input donated to it. What the
  /// routine binds stays in its own copy of the scope.
  std::vector<Array> run(std::vector<Array> inputs, Scope scope, Stream stream) const;

  /// Plans the stages outside branches and loops whose sizes follow from those of the inputs. These
  /// need no buffers.
  void prepare(std::span<const Array> inputs, Scope scope) const;

  /// Frees its plans, for an executor that outlives it. It cannot run afterwards.
  void forget();

 private:
  /// The place of an array during a run. The inputs have the first ones.
  using Slot = std::size_t;

  struct ReadSize {
    ir::SymbolId symbol;
  };
  struct Branch {
    std::unique_ptr<Routine> if_true;
    std::unique_ptr<Routine> if_false;
  };
  struct Loop {
    /// Gives the carried values memory of their own, in which the body then updates them.
    std::unique_ptr<Routine> copy;
    std::unique_ptr<Routine> condition;
    std::unique_ptr<Routine> body;
    std::size_t carried;
  };
  struct Result {
    ir::Type type;
  };
  using Work = std::variant<std::unique_ptr<Stage>, ReadSize, Branch, Loop, Result>;

  /// Its outputs take the next free slots.
  struct Action {
    Work work;
    std::vector<Slot> inputs;
  };

  class Splitter;

  std::vector<Array> perform(const Work& work, std::vector<Array> operands, Scope& scope,
                             Stream stream) const;

  Executor* executor_;
  std::vector<ir::Type> input_types_;
  std::vector<std::string> input_names_;
  /// The last is a stage that gives all the outputs.
  std::vector<Action> actions_;
};

}  // namespace envoi::runtime
