#pragma once

#include <nanobind/nanobind.h>

#include <memory>

/// The parts of envoi._core. python/envoi/_core.pyi documents what they define.
namespace envoi::python {

/// Holds a reference to `object`, and may be dropped on any thread.
std::shared_ptr<void> keep_alive(nanobind::handle object);

void bind_builder(nanobind::module_& module);
void bind_model(nanobind::module_& module);

}  // namespace envoi::python
