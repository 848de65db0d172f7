#include "devices/cuda/system/disk_cache.h"

#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iomanip>
#include <random>

#include "ir/hash.h"
#include "ir/text.h"

namespace envoi::cuda {
namespace {

using std::filesystem::path;

/// A file holds the digest of the rest, the key, a zero byte and the value.
constexpr int kDigestSize = 16;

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
      return DiskCache(folder);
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
  return std::string(entry.substr(key.size() + 1));
}

void DiskCache::store(std::string_view key, std::string_view value) const {
  if (folder_.empty()) {
    return;
  }
  // Renaming is atomic, so a reader sees either a whole entry or none.
  std::random_device random;
  const path draft = folder_ / ir::text("draft-", random(), "-", random());
  const std::string entry = ir::text(key, '\0', value);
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
