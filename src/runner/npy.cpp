#include "runner/npy.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <charconv>
#include <fstream>
#include <string>
#include <system_error>

#include "envoi/error.h"

namespace envoi::runner {
namespace {

namespace fs = std::filesystem;

static_assert(std::endian::native == std::endian::little);

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr std::size_t kHeaderAlignment = 64;
constexpr std::size_t kLongestHeader = 65535;

/// NumPy's codes, in the order of DType. It saves the bfloat16 of ml_dtypes as two raw bytes.
constexpr std::array<std::string_view, 15> kTypeCodes = {
    "b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "V2", "f4", "f8", "c8", "c16"};

std::string last_system_error() {
  return std::generic_category().message(errno);
}

std::string read_text(std::istream& file, std::size_t length) {
  std::string text(length, '\0');
  if (!file.read(text.data(), static_cast<std::streamsize>(length))) {
    throw FormatError("it is truncated, or not a .npy file");
  }
  return text;
}

/// The Python dictionary that describes the array.
std::string read_header(std::istream& file) {
  if (read_text(file, kMagic.size()) != kMagic) {
    throw FormatError("it is not a .npy file");
  }
  const int version = static_cast<unsigned char>(read_text(file, 2)[0]);
  if (version < 1 || version > 3) {
    throw FormatError("version " + std::to_string(version) + " of the .npy format is unknown");
  }
  std::size_t length = 0;
  std::size_t shift = 0;
  for (const char byte : read_text(file, version == 1 ? 2 : 4)) {
    length |= std::size_t{static_cast<unsigned char>(byte)} << shift;
    shift += 8;
  }
  if (length > kLongestHeader) {
    throw FormatError("its header is damaged");
  }
  return read_text(file, length);
}

/// What lies between `before` and the first `after` that follows it.
std::string_view between(std::string_view header, std::string_view before, char after) {
  const std::size_t found = header.find(before);
  if (found != std::string_view::npos) {
    header.remove_prefix(found + before.size());
    if (const std::size_t end = header.find(after); end != std::string_view::npos) {
      return header.substr(0, end);
    }
  }
  throw FormatError("its header does not describe an array of numbers");
}

DType parse_dtype(std::string_view description) {
  const std::string_view code = description.substr(description.empty() ? 0 : 1);
  const auto* found = std::ranges::find(kTypeCodes, code);
  if (found == kTypeCodes.end()) {
    throw FormatError("its dtype, '" + std::string(description) + "', is not one of Envoi's");
  }
  return static_cast<DType>(found - kTypeCodes.begin());
}

std::vector<std::int64_t> parse_shape(std::string_view text) {
  std::vector<std::int64_t> shape;
  while (!text.empty()) {
    std::int64_t size = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), size);
    if (error != std::errc() || size < 0) {
      throw FormatError("its shape is damaged");
    }
    shape.push_back(size);
    text.remove_prefix(end - text.data());
    text.remove_prefix(std::min(text.find_first_not_of(", "), text.size()));
  }
  return shape;
}

std::size_t byte_count(const Tensor& tensor) {
  std::size_t bytes = dtype_size(tensor.dtype);
  for (const std::int64_t size : tensor.shape) {
    if (__builtin_mul_overflow(bytes, size, &bytes)) {
      throw FormatError("its shape is damaged");
    }
  }
  return bytes;
}

void swap_byte_order(std::vector<char>& data, DType dtype) {
  const bool is_complex = dtype == DType::Complex64 || dtype == DType::Complex128;
  const std::size_t width = dtype_size(dtype) / (is_complex ? 2 : 1);
  for (std::size_t offset = 0; offset < data.size(); offset += width) {
    std::reverse(data.data() + offset, data.data() + offset + width);
  }
}

std::vector<std::int64_t> column_major_strides(const std::vector<std::int64_t>& shape) {
  std::vector<std::int64_t> strides;
  std::int64_t stride = 1;
  for (const std::int64_t size : shape) {
    strides.push_back(stride);
    stride *= size;
  }
  return strides;
}

/// Grows with what arrives, since a pipe has no size and a damaged shape may claim any.
std::vector<char> read_data(std::istream& file, std::size_t bytes) {
  constexpr std::size_t kChunk = std::size_t{16} << 20U;
  std::vector<char> data;
  while (data.size() < bytes) {
    const std::size_t start = data.size();
    const std::size_t length = std::min(kChunk, bytes - start);
    data.resize(start + length);
    if (!file.read(data.data() + start, static_cast<std::streamsize>(length))) {
      throw FormatError("it is truncated");
    }
  }
  return data;
}

Tensor read_tensor(std::istream& file) {
  const std::string header = read_header(file);
  const std::string_view description = between(header, "'descr': '", '\'');
  Tensor tensor{.dtype = parse_dtype(description),
                .shape = parse_shape(between(header, "'shape': (", ')'))};

  const auto data = std::make_shared<std::vector<char>>(read_data(file, byte_count(tensor)));
  if (description.starts_with('>')) {
    swap_byte_order(*data, tensor.dtype);
  }
  if (!data->empty() && between(header, "'fortran_order': ", ',') == "True") {
    tensor.strides = column_major_strides(tensor.shape);
  }
  tensor.data = data->data();
  tensor.owner = data;
  return tensor;
}

std::string header_of(const Tensor& tensor) {
  std::string header = "{'descr': '<";
  header += kTypeCodes.at(static_cast<std::size_t>(tensor.dtype));
  header += "', 'fortran_order': False, 'shape': (";
  for (const std::int64_t size : tensor.shape) {
    header += std::to_string(size) + ", ";
  }
  header += "), }";

  std::string preamble = std::string(kMagic) + '\1' + '\0';
  const std::size_t used = preamble.size() + sizeof(std::uint16_t) + header.size() + 1;
  header.append(kHeaderAlignment - used % kHeaderAlignment, ' ');
  header += '\n';
  preamble += static_cast<char>(header.size() % 256);
  preamble += static_cast<char>(header.size() / 256);
  return preamble + header;
}

}  // namespace

Tensor read_npy(const fs::path& path) {
  try {
    std::ifstream file(path, std::ios::binary);
    if (!file) {
      throw FormatError(last_system_error());
    }
    return read_tensor(file);
  } catch (const FormatError& error) {
    throw FormatError("cannot read '" + path.string() + "': " + error.what());
  }
}

std::unique_ptr<Draft> draft_npy(const fs::path& path, const Tensor& tensor) {
  const std::string header = header_of(tensor);
  const std::string_view data(static_cast<const char*>(tensor.data), byte_count(tensor));
  return std::make_unique<Draft>(path, std::initializer_list<std::string_view>{header, data});
}

}  // namespace envoi::runner
