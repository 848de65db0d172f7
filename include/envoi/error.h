#pragma once

#include <stdexcept>

// Apple's C++ runtime catches an error from another library only if its type is visible in both.
#pragma GCC visibility push(default)

namespace envoi {

/// The base of every error that Envoi throws.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// An operator, argument or dtype that Envoi or the chosen device cannot run.
class UnsupportedError : public Error {
 public:
  using Error::Error;
};

/// A file that cannot be read or written, is damaged, or comes from a newer version.
class FormatError : public Error {
 public:
  using Error::Error;
};

/// Arguments that do not fit the model, or values that fail one of its checks.
class InputError : public Error {
 public:
  using Error::Error;
};

/// A device that is missing, out of memory or has failed.
class DeviceError : public Error {
 public:
  using Error::Error;
};

}  // namespace envoi

#pragma GCC visibility pop
