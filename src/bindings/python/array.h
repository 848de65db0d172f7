#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "bindings/python/gil.h"
#include "runtime/engine.h"

namespace envoi::python {

namespace nb = nanobind;

/// The memory of an envoi.array_api array. Its strides are empty whenever it is dense.
struct EagerArray {
  Tensor tensor;
  runtime::Engine* engine;
  bool writable = true;
};

/// Null for any other object, a traced array included.
const EagerArray* as_array(nb::handle object);

nb::object to_python(EagerArray array);

/// Lets other threads run during work that takes longer than handing the GIL over does.
class UnlockedIfLong {
 public:
  UnlockedIfLong(const runtime::Engine& engine, std::int64_t elements) {
    constexpr std::int64_t kLong = 1 << 14;
    if (elements >= kLong || engine.space() != Space::Host) {
      released_.emplace();
    }
  }

 private:
  std::optional<Unlocked> released_;
};

}  // namespace envoi::python
