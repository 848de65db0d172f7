#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings/python/bindings.h"
#include "bindings/python/gil.h"
#include "runtime/contents.h"

namespace nb = nanobind;

namespace envoi::python {
namespace {

/// nanobind's own translator fails on a message that is not UTF-8, as one with a path may be.
template <class Exception>
void translate(const std::exception_ptr& thrown, void* type) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Exception& error) {
    const nb::object message = nb::bytes(error.what()).attr("decode")("utf-8", "backslashreplace");
    PyErr_SetObject(static_cast<PyObject*>(type), message.ptr());
  }
}

template <class Exception>
nb::object bind_error(nb::module_& module, const char* name, nb::handle base, const char* doc) {
  nb::exception<Exception> type(module, name, base);
  type.attr("__module__") = "envoi";
  type.attr("__doc__") = doc;
  nb::register_exception_translator(translate<Exception>, type.ptr());
  return type;
}

void bind_errors(nb::module_& module) {
  // The latest translator is tried first, so the base class comes first.
  const nb::object base = bind_error<Error>(module, "Error", PyExc_Exception,
                                            "The base of every error that Envoi raises.");
  bind_error<UnsupportedError>(module, "UnsupportedError", base,
                               "An operator, argument or dtype that cannot be run.");
  bind_error<FormatError>(module, "FormatError", base,
                          "A file that cannot be read or written, is damaged, or is too new.");
  bind_error<InputError>(module, "InputError", base,
                         "Arguments that do not fit the model, or fail one of its checks.");
  bind_error<DeviceError>(module, "DeviceError", base,
                          "A device that is missing, out of memory or has failed.");
  bind_error<ir::GraphError>(module, "GraphError", base, "A graph that breaks a rule of the IR.");
}

Program program_from_bytes(const nb::bytes& data, const nb::dict& external) {
  const auto find = [&](const std::string& key) -> format::Image {
    if (!external.contains(key.c_str())) {
      return {};
    }
    const auto found = nb::cast<nb::bytes>(external[key.c_str()]);
    return {ir::Bytes(keep_alive(found), static_cast<const std::byte*>(found.data())),
            found.size()};
  };
  const std::span bytes(static_cast<const std::byte*>(data.data()), data.size());
  return Program::Contents::from_bytes(bytes, keep_alive(data), find);
}

std::vector<std::string> external_keys(const Program& program) {
  std::vector<std::string> keys;
  for (const ir::WeightPtr& weight : program.contents().program.external_weights) {
    keys.push_back(weight->key);
  }
  return keys;
}

nb::object find_attachment(const Program& program, std::string_view name) {
  const std::optional<std::string> bytes = program.attachment(name);
  return bytes ? nb::object(nb::bytes(bytes->data(), bytes->size())) : nb::none();
}

void bind_program(nb::module_& module) {
  nb::class_<Program>(module, "Program")
      .def_static("open", &Program::open, nb::call_guard<Unlocked>())
      .def_static("open_part", &Program::Contents::open_part, nb::call_guard<Unlocked>())
      .def_static("from_bytes", &program_from_bytes, nb::arg("data"),
                  nb::arg("external") = nb::dict())
      .def("external_keys", &external_keys)
      .def("save", &Program::save, nb::call_guard<Unlocked>())
      .def("check_weights", &Program::check_weights, nb::call_guard<Unlocked>())
      .def("to_bytes",
           [](const Program& self) { return nb::bytes(self.bytes().data(), self.bytes().size()); })
      .def("method_names", &Program::method_names)
      .def("attachment_names", &Program::attachment_names)
      .def("attachment", &find_attachment)
      .def("call_spec",
           [](const Program& self, std::string_view method) {
             const Program::Contents& contents = self.contents();
             return contents.program.methods[contents.find_method(method)].call_spec;
           })
      .def("__str__", &Program::to_string);
}

}  // namespace

std::shared_ptr<void> keep_alive(nb::handle object) {
  const auto release = [](void* pointer) {
    if (nb::is_alive()) {
      const nb::gil_scoped_acquire lock;
      nb::handle(static_cast<PyObject*>(pointer)).dec_ref();
    }
  };
  return {object.inc_ref().ptr(), release};
}

}  // namespace envoi::python

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param)
  // Models and arrays that a program still holds when it exits are no leak.
  nb::set_leak_warnings(false);
  envoi::python::bind_errors(module);
  envoi::python::bind_interruptions(module);
  envoi::python::bind_program(module);
  envoi::python::bind_descriptions(module);
  envoi::python::bind_builder(module);
  envoi::python::bind_arrays(module);
  envoi::python::bind_element_functions(module);
  envoi::python::bind_model(module);
  envoi::python::bind_generation(module);
}
