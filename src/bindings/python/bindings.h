#pragma once

#include <nanobind/nanobind.h>

#include <memory>

#include "ir/weight.h"

/// The parts of envoi._core. python/envoi/_core.pyi documents what they define.
namespace envoi::python {

struct WeightHandle {
  ir::WeightPtr weight;
};

/// Holds a reference to `object`, and may be dropped on any thread.
std::shared_ptr<void> keep_alive(nanobind::handle object);

void bind_arrays(nanobind::module_& module);
void bind_element_functions(nanobind::module_& module);
void bind_builder(nanobind::module_& module);
void bind_descriptions(nanobind::module_& module);
void bind_generation(nanobind::module_& module);
void bind_interruptions(nanobind::module_& module);
void bind_model(nanobind::module_& module);

}  // namespace envoi::python
