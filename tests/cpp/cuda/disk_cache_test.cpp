#include "devices/cuda/system/disk_cache.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <fstream>
#include <future>
#include <random>
#include <vector>

#include "envoi/error.h"

namespace envoi::cuda {
namespace {

namespace fs = std::filesystem;

/// What an entry of these tests takes on disk.
constexpr std::uintmax_t kEntryBytes = 8192;

class DiskCacheTest : public testing::Test {
 protected:
  void TearDown() override { fs::remove_all(folder_); }

  [[nodiscard]] fs::path only_file() const { return fs::directory_iterator(folder_)->path(); }
  [[nodiscard]] std::ptrdiff_t file_count() const {
    return std::distance(fs::directory_iterator(folder_), {});
  }

  /// Files that are written in a row may get the same time.
  void age_files() const {
    for (const fs::directory_entry& file : fs::directory_iterator(folder_)) {
      fs::last_write_time(file, file.last_write_time() - std::chrono::hours(1));
    }
  }

  const fs::path folder_ =
      fs::path(testing::TempDir()) / ("envoi-" + std::to_string(std::random_device()()));
  const DiskCache cache_{folder_};
  const std::string value_ = std::string(5000, 'v') + '\0' + "end";
};

TEST_F(DiskCacheTest, GivesBackWhatWasStored) {
  EXPECT_EQ(cache_.find("key"), std::nullopt);
  cache_.store("key", value_);
  EXPECT_EQ(DiskCache(folder_).find("key"), value_);
  EXPECT_EQ(cache_.find("other key"), std::nullopt);
}

TEST_F(DiskCacheTest, TruncatedEntryIsMissingUntilStoredAgain) {
  for (const std::uintmax_t size : {0, 10, 19, 3000}) {
    cache_.store("key", value_);
    EXPECT_EQ(cache_.find("key"), value_);
    fs::resize_file(only_file(), size);
    EXPECT_EQ(cache_.find("key"), std::nullopt);
  }
}

TEST_F(DiskCacheTest, ChangedByteIsNoticed) {
  cache_.store("key", value_);
  std::fstream(only_file(), std::ios::in | std::ios::out).seekp(2500).put('w');
  EXPECT_EQ(cache_.find("key"), std::nullopt);
}

TEST_F(DiskCacheTest, ConcurrentWritersNeverHideTheEntry) {
  const auto write_and_read = [&] {
    for (int i = 0; i < 50; ++i) {
      // A cache of its own, as another process has, so that the writers do not take turns.
      DiskCache(folder_).store("key", value_);
      EXPECT_EQ(cache_.find("key"), value_);
    }
  };
  std::vector<std::future<void>> writers(4);
  for (std::future<void>& writer : writers) {
    writer = std::async(std::launch::async, write_and_read);
  }
  writers.clear();
  EXPECT_EQ(file_count(), 1);
}

TEST_F(DiskCacheTest, TheEntriesUsedLongestAgoMakeRoom) {
  const DiskCache small(folder_, 3 * kEntryBytes);
  for (const char* key : {"first", "second", "third"}) {
    small.store(key, value_);
    age_files();
  }
  EXPECT_EQ(small.find("first"), value_);
  DiskCache(folder_, 3 * kEntryBytes).store("fourth", value_);
  EXPECT_EQ(small.find("second"), std::nullopt);
  for (const char* key : {"first", "third", "fourth"}) {
    EXPECT_EQ(small.find(key), value_) << key;
  }
}

TEST_F(DiskCacheTest, StaysWithinItsLimitAndDeletesOnlyItsOwnFiles) {
  const DiskCache small(folder_, 64 * kEntryBytes);
  fs::create_directories(folder_);
  std::ofstream(folder_ / "notes.txt") << value_;
  std::ofstream(folder_ / "draft-1-2") << value_;
  age_files();
  for (int i = 0; i < 150; ++i) {
    small.store(std::to_string(i), value_);
    ASSERT_LE(file_count(), 1 + 64);
  }
  EXPECT_GE(file_count(), 1 + 60);
  EXPECT_TRUE(fs::exists(folder_ / "notes.txt"));
  EXPECT_FALSE(fs::exists(folder_ / "draft-1-2"));
}

TEST_F(DiskCacheTest, EvictionByOthersNeverGivesAWrongEntry) {
  const auto churn = [&] {
    const DiskCache own(folder_, 4 * kEntryBytes);
    for (int i = 0; i < 100; ++i) {
      const std::string key = std::to_string(i % 9);
      own.store(key, value_ + key);
      EXPECT_EQ(own.find(key).value_or(value_ + key), value_ + key);
    }
  };
  std::vector<std::future<void>> users(4);
  for (std::future<void>& user : users) {
    user = std::async(std::launch::async, churn);
  }
  users.clear();
  EXPECT_LE(file_count(), 4 + 3);
}

TEST_F(DiskCacheTest, TheLimitComesFromTheEnvironment) {
  const auto with_limit = [&](const char* limit) {
    setenv("ENVOI_CACHE_DIR", folder_.c_str(), 1);
    setenv("ENVOI_CACHE_MAX_BYTES", limit, 1);
    DiskCache::for_user().store("key", value_);
    return DiskCache::for_user().find("key");
  };
  EXPECT_EQ(with_limit("0"), std::nullopt);
  EXPECT_EQ(with_limit("8192"), value_);
  EXPECT_THROW(with_limit("1G"), DeviceError);
  EXPECT_THROW(with_limit("-1"), DeviceError);
  unsetenv("ENVOI_CACHE_DIR");
  unsetenv("ENVOI_CACHE_MAX_BYTES");
}

TEST_F(DiskCacheTest, FolderThatCannotBeMadeKeepsNothing) {
  cache_.store("key", value_);
  const DiskCache blocked(only_file() / "below a file");
  blocked.store("key", value_);
  EXPECT_EQ(blocked.find("key"), std::nullopt);
}

}  // namespace
}  // namespace envoi::cuda
