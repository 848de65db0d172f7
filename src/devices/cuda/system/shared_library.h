#pragma once

#include <filesystem>
#include <string>

namespace envoi::cuda {

/// One of NVIDIA's libraries, loaded while the program runs, so that the device itself loads on a
/// machine without them. It is never unloaded.
class SharedLibrary {
 public:
  /// Takes the copy that the process has loaded, else that of an nvidia-* Python package, else the
  /// system's or the toolkit's. Throws DeviceError, which ends with `remedy`.
  SharedLibrary(std::string file, const std::string& remedy);

  /// Throws DeviceError if the library is too old to have it.
  template <class Function>
  Function find(const char* name) const {
    return reinterpret_cast<Function>(find_symbol(name));
  }

 private:
  void* find_symbol(const char* name) const;

  std::string file_;
  void* handle_ = nullptr;
};

/// The folder of the library that holds `symbol`.
std::filesystem::path folder_of(const void* symbol);

}  // namespace envoi::cuda

#define ENVOI_QUOTE(name) #name
/// A member for the function `name` of the member `library`. NVIDIA's headers define many names as
/// macros for a versioned one, and it is that one which is looked up.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define ENVOI_IMPORT(name) \
  decltype(&::name) name = library.find<decltype(&::name)>(ENVOI_QUOTE(name))
// NOLINTEND(bugprone-macro-parentheses)
