#include "devices/cuda/system/disk_cache.h"

#include <gtest/gtest.h>

#include <fstream>
#include <future>
#include <random>
#include <vector>

namespace envoi::cuda {
namespace {

namespace fs = std::filesystem;

class DiskCacheTest : public testing::Test {
 protected:
  void TearDown() override { fs::remove_all(folder_); }

  [[nodiscard]] fs::path only_file() const { return fs::directory_iterator(folder_)->path(); }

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
      cache_.store("key", value_);
      EXPECT_EQ(cache_.find("key"), value_);
    }
  };
  std::vector<std::future<void>> writers(4);
  for (std::future<void>& writer : writers) {
    writer = std::async(std::launch::async, write_and_read);
  }
  writers.clear();
  EXPECT_EQ(std::distance(fs::directory_iterator(folder_), {}), 1);
}

TEST_F(DiskCacheTest, FolderThatCannotBeMadeKeepsNothing) {
  cache_.store("key", value_);
  const DiskCache blocked(only_file() / "below a file");
  blocked.store("key", value_);
  EXPECT_EQ(blocked.find("key"), std::nullopt);
}

}  // namespace
}  // namespace envoi::cuda
