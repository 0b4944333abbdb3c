// Tables in files. tests/python/test_saving_across.py passes them between Python and C++.
#include <ATen/ops/arange.h>
#include <ATen/ops/tensor.h>
#include <gtest/gtest.h>
#include <pinion/torch.h>
#include <sys/resource.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <random>
#include <string>
#include <vector>

#include "tests/cpp/expect_error.h"
#include "tests/cpp/scratch_folder.h"

namespace pinion {
namespace {

namespace fs = std::filesystem;
using Strings = std::vector<std::string_view>;

std::string contents_of(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

class Saving : public testing::Test {
 protected:
  ScratchFolder folder;
  fs::path path = folder / "table.pt";
};

TEST_F(Saving, AMapComesBackWithItsGapsAndItsRoom) {
  register_backend();
  for (const char* device : {"cpu", "pinion"}) {
    HashMap map(at::tensor({5, 6, 7}, at::kShort).to(at::Device(device)), 100);
    map.erase(at::tensor({6}));
    map.save(path);
    HashMap loaded = HashMap::load(path);
    EXPECT_EQ(loaded.key_dtype(), at::kShort);
    EXPECT_TRUE(loaded.insert(at::tensor({7, 6})).equal(at::tensor({2, 3}, at::kLong)));
    loaded.compact();
    EXPECT_EQ(loaded.nbytes(), map.nbytes());
  }
}

TEST_F(Saving, StridedValuesComeBackAsALeaf) {
  const at::Tensor values = at::arange(12, at::kDouble).requires_grad_().view({4, 3}).t();
  HashTensor(Keys(Strings{"a", "", "ü"}), values).save(path);
  const HashTensor loaded = HashTensor::load(path);
  EXPECT_EQ(loaded.key_kind(), "str");
  EXPECT_TRUE(loaded.get(Keys(Strings{"ü", "", "a"})).equal(values.flip(0)));
  EXPECT_TRUE(loaded.values().is_leaf() && loaded.values().requires_grad());
}

TEST_F(Saving, AKindIsCheckedAndKept) {
  const HashMap binary(Keys(Strings{"\xff"}));
  EXPECT_TRUE(fails_with<c10::ValueError>("'\\xff' is not UTF-8", [&] { binary.save(path); }));
  EXPECT_TRUE(fails_with<c10::ValueError>("16 bytes", [&] { binary.save(path, "uuid"); }));
  EXPECT_TRUE(fails_with<c10::ValueError>("be strings", [&] { binary.save(path, "number"); }));
  EXPECT_TRUE(
      fails_with<c10::ValueError>("is unknown", [&] { binary.save(path, "datetime64[Y]"); }));
  EXPECT_FALSE(fs::exists(path));
  binary.save(path, "bytes");
  HashMap::load(path).clone().save(path);
  EXPECT_EQ(HashMap::load(path).key_kind(), "bytes");
}

TEST_F(Saving, TheWrongFileIsNamed) {
  EXPECT_TRUE(fails_with<c10::Error>("No such file", [&] { return HashMap::load(path); }));
  EXPECT_TRUE(fails_with<c10::Error>("not a file", [&] { return HashMap::load(folder / ""); }));
  const HashMap map(at::arange(3));
  EXPECT_TRUE(fails_with<c10::Error>("No such file", [&] { map.save(folder / "absent/a.pt"); }));
  EXPECT_TRUE(fails_with<c10::Error>("not the path of a file", [&] { map.save(folder / "."); }));
  map.save(path);
  EXPECT_TRUE(fails_with<c10::Error>("use HashMap::load", [&] { return HashTensor::load(path); }));
  HashTensor(at::arange(3), at::arange(3)).save(path);
  EXPECT_TRUE(fails_with<c10::Error>("use HashTensor::load", [&] { return HashMap::load(path); }));
}

TEST_F(Saving, AFullDiskLeavesTheOldFile) {
  HashMap(at::arange(3)).save(path);
  const std::string old = contents_of(path);
  rlimit usual{};
  ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &usual), 0);
  const rlimit small{.rlim_cur = 10'000, .rlim_max = usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  const auto failed =
      fails_with<c10::Error>("File too large", [&] { HashMap(at::arange(5000)).save(path); });
  setrlimit(RLIMIT_FSIZE, &usual);
  std::signal(SIGXFSZ, handler);
  EXPECT_TRUE(failed);
  EXPECT_EQ(contents_of(path), old);
  EXPECT_EQ(std::distance(fs::directory_iterator(folder / ""), {}), 1);
}

TEST_F(Saving, ALinkAndPermissionsStay) {
  HashMap(at::arange(3)).save(path);
  fs::permissions(path, fs::perms::owner_read | fs::perms::owner_write);
  fs::create_symlink(path, folder / "link");
  HashMap(at::arange(4)).save(folder / "link");
  EXPECT_EQ(HashMap::load(path).size(), 4);
  EXPECT_EQ(fs::status(path).permissions(), fs::perms::owner_read | fs::perms::owner_write);
}

TEST_F(Saving, ADamagedFileIsRefusedOrConsistent) {
  HashTensor(Keys(Strings{"one", "two", "three"}), at::arange(6).view({3, 2})).save(path);
  const std::string whole = contents_of(path);
  std::mt19937 random(0);
  int refused = 0;
  for (int round = 0; round < 4000; ++round) {
    std::string bytes = whole;
    for (auto changes = 1 + (random() % 3); changes > 0; --changes) {
      bytes[random() % bytes.size()] = static_cast<char>(random());
    }
    bytes.resize(round % 20 == 0 ? random() % bytes.size() : bytes.size());
    fs::remove(path);
    std::ofstream(path, std::ios::binary) << bytes;
    try {
      const HashTensor table = HashTensor::load(path);
      EXPECT_TRUE(table.find(table.keys()).equal(at::arange(3)));
      EXPECT_EQ(table.get(table.keys(), 0).size(0), 3);
    } catch (const c10::ValueError&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 2000);
}

}  // namespace
}  // namespace pinion
