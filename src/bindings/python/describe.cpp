#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <map>

#include "bindings/python/bindings.h"
#include "ir/enums.h"
#include "ir/print.h"
#include "runtime/contents.h"

namespace envoi::python {
namespace {

namespace nb = nanobind;

/// A file's strings need not be UTF-8.
nb::object to_str(std::string_view bytes) {
  return nb::bytes(bytes.data(), bytes.size()).attr("decode")("utf-8", "backslashreplace");
}

nb::list describe(const ir::Shape& shape) {
  nb::list sizes;
  for (const ir::Size& size : shape) {
    sizes.append(size.is_literal() ? nb::cast(size.value()) : to_str(ir::text(size)));
  }
  return sizes;
}

/// Numbers the weights, which nodes and methods may share.
class Describer {
 public:
  nb::dict describe(const ir::Program& program) {
    nb::list states;
    for (const ir::State& state : program.states) {
      nb::dict entry;
      entry["name"] = to_str(state.name);
      entry["weight"] = number_of(*state.initial);
      states.append(entry);
    }
    nb::list methods;
    for (const ir::Method& method : program.methods) {
      methods.append(describe(method));
    }
    nb::dict attachments;
    for (const ir::Attachment& attachment : program.attachments) {
      attachments[to_str(attachment.name)] = attachment.data->type.bytes();
    }
    nb::dict description;
    description["attachments"] = attachments;
    description["methods"] = methods;
    description["states"] = states;
    description["weights"] = weights_;
    return description;
  }

 private:
  nb::dict describe(const ir::Method& method) {
    nb::list symbols;
    for (const ir::Symbol& symbol : method.symbols) {
      const auto bound = [](std::int64_t value, std::int64_t none) {
        return value == none ? std::nullopt : std::optional(value);
      };
      symbols.append(nb::make_tuple(to_str(symbol.name), bound(symbol.min, ir::Symbol{}.min),
                                    bound(symbol.max, ir::Symbol{}.max)));
    }
    nb::list input_names;
    for (const std::string& name : method.input_names) {
      input_names.append(to_str(name));
    }
    nb::list roles;
    for (const ir::OutputRole& role : method.output_roles) {
      roles.append(nb::make_tuple(ir::name_of(role.kind), role.input));
    }
    nb::dict description;
    description["name"] = to_str(method.name);
    description["symbols"] = symbols;
    description["input_names"] = input_names;
    description["states"] = method.states;
    description["output_roles"] = roles;
    description["graph"] = describe(method.graph);
    return description;
  }

  nb::dict describe(const ir::Graph& graph) {
    nb::list nodes;
    for (const ir::Node& node : graph) {
      nodes.append(describe(node));
    }
    nb::dict description;
    description["nodes"] = nodes;
    description["outputs"] = graph.outputs();
    return description;
  }

  nb::dict describe(const ir::Node& node) {
    nb::dict description;
    description["operator"] = ir::op_name(node.op);
    description["text"] =
        to_str(node.is<ir::Branch, ir::Loop>() ? ir::op_name(node.op) : ir::to_string(node.op));
    description["inputs"] = node.inputs;
    description["dtype"] = dtype_name(node.type.dtype);
    description["shape"] = python::describe(node.type.shape);
    nb::dict graphs;
    if (const auto* constant = node.as<ir::Constant>()) {
      description["weight"] = number_of(*constant->weight);
    } else if (const auto* branch = node.as<ir::Branch>()) {
      graphs["if_true"] = describe(*branch->if_true);
      graphs["if_false"] = describe(*branch->if_false);
    } else if (const auto* loop = node.as<ir::Loop>()) {
      graphs["condition"] = describe(*loop->condition);
      graphs["body"] = describe(*loop->body);
    }
    description["graphs"] = graphs;
    return description;
  }

  std::size_t number_of(const ir::Weight& weight) {
    const auto [entry, is_new] = numbers_.emplace(&weight, numbers_.size());
    if (is_new) {
      nb::dict description;
      description["dtype"] = dtype_name(weight.type.dtype);
      description["shape"] = weight.type.dims();
      description["bytes"] = weight.type.bytes();
      weights_.append(description);
    }
    return entry->second;
  }

  std::map<const ir::Weight*, std::size_t> numbers_;
  nb::list weights_;
};

std::vector<ir::Dims> input_shapes(const Program& program, std::size_t position,
                                   const ir::Bindings& sizes) {
  const ir::Method& method = program.contents().program.methods.at(position);
  std::vector<ir::Dims> shapes(method.input_names.size());
  for (ir::ValueId input = 0; input < shapes.size(); ++input) {
    for (const ir::Size& size : method.graph[input].type.shape) {
      shapes[input].push_back(size.evaluate(sizes));
    }
  }
  return shapes;
}

}  // namespace

void bind_descriptions(nb::module_& module) {
  module.def("describe", [](const Program& program) {
    return Describer().describe(program.contents().program);
  });
  module.def("input_shapes", &input_shapes);
}

}  // namespace envoi::python
