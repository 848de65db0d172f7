#include "devices/cuda/system/disk_cache.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iomanip>
#include <random>
#include <vector>

#include "envoi/error.h"
#include "ir/hash.h"
#include "ir/text.h"

namespace envoi::cuda {
namespace {

using std::filesystem::path;

/// A file holds the digest of the rest, the key, a zero byte and the value.
constexpr int kDigestSize = 16;
constexpr std::string_view kDraftPrefix = "draft-";
/// Most file systems give a file whole blocks of this size, however few bytes it has.
constexpr std::uintmax_t kBlockBytes = 4096;
/// Measuring the folder reads every entry's size, so it makes room for this part of the limit at
/// once. It is also how far each further process that stores at the same time can overshoot.
constexpr std::uintmax_t kRoomDivisor = 16;

std::uintmax_t bytes_on_disk(std::uintmax_t size) {
  return (size + kBlockBytes - 1) / kBlockBytes * kBlockBytes;
}

struct Entry {
  path file;
  std::uintmax_t bytes;
  std::filesystem::file_time_type last_use;
};

/// Drafts count, since a process that was killed leaves its own behind. Other files are not ours.
std::vector<Entry> list_entries(const path& folder) {
  std::vector<Entry> entries;
  std::error_code unreadable;
  for (std::filesystem::directory_iterator file(folder, unreadable), end; file != end;
       file.increment(unreadable)) {
    const std::string name = file->path().filename();
    const bool is_digest = name.size() == kDigestSize &&
                           name.find_first_not_of("0123456789abcdef") == std::string::npos;
    if (!is_digest && !name.starts_with(kDraftPrefix)) {
      continue;
    }
    // Another process may have deleted it meanwhile.
    std::error_code gone;
    const std::uintmax_t size = file->file_size(gone);
    if (!gone) {
      entries.push_back({file->path(), bytes_on_disk(size), file->last_write_time(gone)});
    }
  }
  return entries;
}

std::uintmax_t limit_from_environment() {
  const char* variable = std::getenv("ENVOI_CACHE_MAX_BYTES");
  if (variable == nullptr || *variable == '\0') {
    return DiskCache::kDefaultLimit;
  }
  std::uintmax_t limit = 0;
  const char* last = variable + std::strlen(variable);
  const auto [end, error] = std::from_chars(variable, last, limit);
  if (error != std::errc() || end != last) {
    throw DeviceError(
        ir::text("ENVOI_CACHE_MAX_BYTES must be a number of bytes, not '", variable, "'"));
  }
  return limit;
}

path from_environment(const char* variable, const path& below) {
  const char* value = std::getenv(variable);
  return value == nullptr || *value == '\0' ? path() : value / below;
}

}  // namespace

std::string digest(std::string_view bytes) {
  std::uint64_t hash = bytes.size();
  for (std::size_t start = 0; start < bytes.size(); start += sizeof(hash)) {
    const std::string_view piece = bytes.substr(start, sizeof(hash));
    std::uint64_t word = 0;
    std::memcpy(&word, piece.data(), piece.size());
    hash = ir::hash_mix(hash, word);
  }
  return ir::text(std::hex, std::setw(kDigestSize), std::setfill('0'), hash);
}

DiskCache DiskCache::for_user() {
  for (const path& folder : {from_environment("ENVOI_CACHE_DIR", "cuda"),
                             from_environment("XDG_CACHE_HOME", "envoi/cuda"),
                             from_environment("HOME", ".cache/envoi/cuda")}) {
    if (!folder.empty()) {
      return DiskCache(folder, limit_from_environment());
    }
  }
  return DiskCache(path());
}

path DiskCache::file_for(std::string_view key) const {
  return folder_ / digest(key);
}

std::optional<std::string> DiskCache::find(std::string_view key) const {
  if (folder_.empty()) {
    return std::nullopt;
  }
  const std::string contents = ir::text(std::ifstream(file_for(key), std::ios::binary).rdbuf());
  if (contents.size() <= kDigestSize + key.size()) {
    return std::nullopt;
  }
  const std::string_view entry = std::string_view(contents).substr(kDigestSize);
  if (!contents.starts_with(digest(entry)) || !entry.starts_with(key) || entry[key.size()] != 0) {
    return std::nullopt;
  }
  // The time of the last change stands for that of the last use, which few file systems keep.
  ::utimensat(AT_FDCWD, file_for(key).c_str(), nullptr, 0);
  return std::string(entry.substr(key.size() + 1));
}

void DiskCache::make_room(std::uintmax_t bytes) const {
  std::vector<Entry> entries = list_entries(folder_);
  std::ranges::sort(entries, std::greater(), &Entry::last_use);
  std::uintmax_t total = bytes;
  for (const Entry& entry : entries) {
    total += entry.bytes;
    if (total > limit_) {
      // A process that is reading it goes on undisturbed.
      std::error_code ignored;
      std::filesystem::remove(entry.file, ignored);
    }
  }
}

void DiskCache::store(std::string_view key, std::string_view value) const {
  const std::string entry = ir::text(key, '\0', value);
  const std::uintmax_t bytes = bytes_on_disk(kDigestSize + entry.size());
  if (folder_.empty() || bytes > limit_) {
    return;
  }
  const std::scoped_lock lock(mutex_);
  if (bytes > room_) {
    room_ = std::max(bytes, limit_ / kRoomDivisor);
    make_room(room_);
  }
  room_ -= bytes;

  // Renaming is atomic, so a reader sees either a whole entry or none.
  std::random_device random;
  const path draft = folder_ / ir::text(kDraftPrefix, random(), "-", random());
  std::error_code ignored;
  std::filesystem::create_directories(folder_, ignored);
  std::ofstream stream(draft, std::ios::binary);
  stream << digest(entry) << entry;
  stream.close();
  if (stream) {
    std::filesystem::rename(draft, file_for(key), ignored);
  }
  std::filesystem::remove(draft, ignored);
}

}  // namespace envoi::cuda
