#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>

#include "ir/type.h"

namespace envoi::ir {

class Graph;

using Bytes = std::shared_ptr<const std::byte>;

/// A dense row-major constant of literal shape. Its address is its identity: devices key their
/// uploaded and packed copies on it, so that every plan of a model shares them.
struct Weight {
  Type type;
  /// Host memory, aligned for the dtype and valid while the result is held. A folded weight is
  /// computed anew on each call, so that only the device's copy of it stays in memory.
  std::function<Bytes()> read;
  /// If it has one, a file holds this key in place of the bytes.
  std::string key = {};
  /// Of a folded weight: the graph whose one output it is.
  std::shared_ptr<const Graph> recipe = nullptr;
};

using WeightPtr = std::shared_ptr<const Weight>;

}  // namespace envoi::ir
