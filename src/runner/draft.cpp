#include "runner/draft.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <memory>
#include <random>
#include <string>
#include <system_error>
#include <utility>

#include "envoi/error.h"

namespace envoi::runner {
namespace {

namespace fs = std::filesystem;

struct Closer {
  void operator()(std::FILE* file) const { std::fclose(file); }
};

}  // namespace

Draft::Draft(fs::path path, std::initializer_list<std::string_view> parts)
    : path_(std::move(path)) {
  struct stat old{};
  const bool exists = ::stat(path_.c_str(), &old) == 0;
  const bool is_replaceable = !exists || S_ISREG(old.st_mode);
  fs::path written = path_;
  if (is_replaceable) {
    std::error_code unresolved;
    target_ = fs::weakly_canonical(path_, unresolved);
    if (unresolved) {
      fail(unresolved.value());
    }
    written = target_.parent_path() / (".envoi-" + std::to_string(std::random_device()()) + ".tmp");
  }

  const std::unique_ptr<std::FILE, Closer> file(
      std::fopen(written.c_str(), is_replaceable ? "wbx" : "wb"));
  if (file == nullptr) {
    fail(errno);
  }
  if (is_replaceable) {
    temporary_ = written;
    if (exists) {
      ::fchmod(::fileno(file.get()), old.st_mode & ACCESSPERMS);
    }
  }
  for (const std::string_view part : parts) {
    if (!part.empty() && std::fwrite(part.data(), 1, part.size(), file.get()) != part.size()) {
      fail(errno);
    }
  }
  // Some file systems find out that they are full only when they are made to store the data.
  if (std::fflush(file.get()) != 0 || (is_replaceable && ::fsync(::fileno(file.get())) != 0)) {
    fail(errno);
  }
}

void Draft::commit() {
  if (!temporary_.empty() && std::rename(temporary_.c_str(), target_.c_str()) != 0) {
    fail(errno);
  }
  temporary_.clear();
}

void Draft::discard() {
  if (!temporary_.empty()) {
    ::unlink(temporary_.c_str());
    temporary_.clear();
  }
}

void Draft::fail(int error) {
  discard();
  throw FormatError("cannot write '" + path_.string() +
                    "': " + std::generic_category().message(error));
}

}  // namespace envoi::runner
