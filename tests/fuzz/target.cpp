// libFuzzer's entry points. An input is a .envoi file, which is loaded, planned and run on cpu. Any
// outcome is fine but a crash, a sanitizer's report, a hang or an exception that is not public.

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <optional>

#include "budget.h"
#include "envoi/envoi.h"
#include "format/header.h"
#include "mutate.h"
#include "runtime/contents.h"

extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t room);

namespace envoi::fuzz {
namespace {

constexpr std::int64_t kLargestInput = 1 << 20;
constexpr std::size_t kLargestMutatedWeight = 1 << 20;
constexpr int kAttempts = 16;

/// How far the inputs got, which shows whether the mutations are worth their time.
struct Tally {
  ~Tally() {
    std::fprintf(stderr, "inputs: %ld, verified: %ld, loaded on cpu: %ld, ran to the end: %ld\n",
                 inputs, verified, loaded, ran);
  }

  long inputs = 0;
  long verified = 0;
  long loaded = 0;
  long ran = 0;
} tally;

/// Whether the action ended without one of the public errors.
template <class Action>
bool succeeds(const Action& action) {
  try {
    action();
    return true;
  } catch (const FormatError&) {
    return false;
  } catch (const InputError&) {
    return false;
  } catch (const UnsupportedError&) {
    return false;
  } catch (const DeviceError&) {
    return false;
  }
}

/// Corrects the checksum first, as anyone who crafts a file would.
std::optional<Program> open(const std::uint8_t* data, std::size_t size) {
  const std::span original = std::as_bytes(std::span(data, size));
  const auto bytes = std::make_shared<std::vector<std::byte>>(original.begin(), original.end());
  std::optional<Program> program;
  succeeds([&] {
    format::seal_header(*bytes);
    program = Program::from_bytes(*bytes, bytes);
  });
  return program;
}

/// A tensor in a heap block of its exact size, whose axes may be reordered, reversed or repeated.
Tensor make_tensor(DType dtype, const ir::Dims& dims, Dice& dice) {
  const std::int64_t count = ir::product(dims);
  ir::require(count <= kLargestInput && std::ranges::none_of(dims, [](auto n) { return n < 0; }),
              "no such input can be made");
  const auto bytes = std::make_shared<std::vector<std::byte>>(dice.elements(dtype, count));
  Tensor tensor{.dtype = dtype, .shape = dims, .data = bytes->data(), .owner = bytes};
  if (count == 0 || dims.empty() || !dice.one_in(3)) {
    return tensor;
  }
  const std::int64_t turn = dice.below(std::ssize(dims));
  ir::Dims order = dims;
  std::ranges::rotate(order, order.begin() + turn);
  tensor.strides = ir::row_major_strides(order);
  std::ranges::rotate(tensor.strides, tensor.strides.end() - turn);
  const std::int64_t axis = dice.below(std::ssize(dims));
  if (dice.one_in(2)) {
    tensor.data = bytes->data() + (dims[axis] - 1) * tensor.strides[axis] * dtype_size(dtype);
    tensor.strides[axis] *= -dice.below(2);
  }
  return tensor;
}

std::optional<std::vector<Tensor>> make_inputs(const ir::Method& method, Dice& dice) try {
  ir::Bindings bindings;
  for (const ir::Symbol& symbol : method.symbols) {
    const std::int64_t wanted = dice.below(dice.one_in(4) ? 70 : 9);
    bindings.emplace_back(std::min(std::max(wanted, symbol.min), symbol.max));
  }
  std::vector<Tensor> inputs;
  while (inputs.size() < method.input_names.size()) {
    const ir::Type& type = method.graph[inputs.size()].type;
    ir::Dims dims;
    for (const ir::Size& size : type.shape) {
      dims.push_back(size.evaluate(bindings));
    }
    inputs.push_back(make_tensor(type.dtype, dims, dice));
  }
  return inputs;
} catch (const ir::GraphError&) {
  return std::nullopt;
}

/// Reads every byte of the results, so that one that is shorter than its shape shows.
void call(Model& model, const ir::Method& method, const std::vector<Tensor>& inputs) {
  for (const Tensor& result : model.run(inputs, {.method = method.name})) {
    const auto* bytes = static_cast<const std::byte*>(result.data);
    const std::vector copy(bytes, bytes + ir::product(result.shape) * dtype_size(result.dtype));
  }
}

void exercise(const Program& program, Dice& dice) {
  renew_budget();
  if (dice.one_in(8)) {
    succeeds([&] { program.check_weights(); });
    static_cast<void>(program.to_string());
  }
  Model model(program, {.device = "cpu", .threads = dice.one_in(8) ? 3 : 1});
  ++tally.loaded;
  bool ran = false;
  for (const ir::Method& method : program.contents().program.methods) {
    for (int turn = 0; turn < 2; ++turn) {
      if (const auto inputs = make_inputs(method, dice)) {
        ran = succeeds([&] { call(model, method, *inputs); }) || ran;
      }
    }
  }
  tally.ran += ran ? 1 : 0;
  if (dice.one_in(8)) {
    static_cast<void>(model.describe_last_run());
    model.fork().reset();
  }
}

/// A state of zeros takes no room in a file, but writing it again would read all of it.
bool is_small(const std::optional<Program>& program) {
  return program && std::ranges::all_of(program->contents().program.states, [](const auto& state) {
           return state.initial->type.bytes() <= kLargestMutatedWeight;
         });
}

/// Writes a valid program that is like `original`, and gives its size. 0 if none was found.
std::size_t write_mutant(const Program& original, const Program& donor, Dice& dice,
                         std::span<std::uint8_t> out) {
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    try {
      ir::Program program = original.contents().program;
      mutate(program, donor.contents().program, dice);
      const format::Image image = format::write(program);
      if (image.size <= out.size()) {
        std::memcpy(out.data(), image.data.get(), image.size);
        return image.size;
      }
    } catch (const ir::GraphError&) {
      continue;
    }
  }
  return 0;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  ++tally.inputs;
  if (const std::optional<Program> program = open(data, size)) {
    ++tally.verified;
    Dice dice(format::checksum(program->bytes()));
    succeeds([&] { exercise(*program, dice); });
  }
  return 0;
}

/// Changing bytes tries the loader. Changing the graph gets past it.
extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size,
                                               std::size_t room, unsigned seed) {
  Dice dice(seed);
  const std::optional<Program> program = dice.one_in(5) ? std::nullopt : open(data, size);
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): is_small checks.
  const auto written = is_small(program) ? write_mutant(*program, *program, dice, {data, room}) : 0;
  return written > 0 ? written : LLVMFuzzerMutate(data, size, size > 0 ? size : room);
}

extern "C" std::size_t LLVMFuzzerCustomCrossOver(const std::uint8_t* data, std::size_t size,
                                                 const std::uint8_t* other, std::size_t other_size,
                                                 std::uint8_t* out, std::size_t room,
                                                 unsigned seed) {
  Dice dice(seed);
  const std::optional<Program> program = open(data, size);
  const std::optional<Program> donor = open(other, other_size);
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): is_small checks.
  return is_small(program) && donor ? write_mutant(*program, *donor, dice, {out, room}) : 0;
}

}  // namespace envoi::fuzz
