// Runs the suite on each planted fault, which it must reject by naming the rule that is broken.
#include "tests/conformance/faults/faults.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstddef>
#include <cstring>
#include <stdexcept>

namespace pinion::faults {
namespace {

// A race can be missed on a busy machine.
constexpr int kAttempts = 5;

// The suite's output up to `wanted`. It is stopped there, as a broken driver may go on to hang.
std::string run_suite(const Fault& fault, const std::string& wanted) {
  std::string variable = std::string(kFaultVariable) + "=" + fault.name;
  std::vector<char*> environment{variable.data()};
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (std::strncmp(*entry, "GTEST_", 6) != 0) {
      environment.push_back(*entry);
    }
  }
  environment.push_back(nullptr);
  const std::string filter = "--gtest_filter=" + fault.verdict.test;
  std::array<const char*, 8> arguments{SUITE,
                                       "--driver",
                                       BROKEN_DRIVER,
                                       "--option",
                                       SIM_MEMORY,
                                       filter.c_str(),
                                       fault.verdict.exhaustive ? "--exhaustive" : nullptr,
                                       nullptr};
  std::array<int, 2> ends{};
  posix_spawn_file_actions_t actions{};
  pid_t child = 0;
  if (pipe2(ends.data(), O_CLOEXEC) != 0 || posix_spawn_file_actions_init(&actions) != 0 ||
      posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO) != 0 ||
      posix_spawn(&child, SUITE, &actions, nullptr, const_cast<char**>(arguments.data()),
                  environment.data()) != 0) {
    throw std::runtime_error("could not start " SUITE);
  }
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  std::string output;
  std::array<char, 4096> chunk{};
  for (ssize_t size = 0; output.find(wanted) == std::string::npos &&
                         (size = read(ends[0], chunk.data(), chunk.size())) > 0;) {
    output.append(chunk.data(), size);
  }
  kill(child, SIGKILL);
  waitpid(child, nullptr, 0);
  close(ends[0]);
  return output;
}

class Planted : public testing::TestWithParam<size_t> {};

TEST_P(Planted, IsRejected) {
  const Fault& fault = all_faults()[GetParam()];
  const std::string wanted = "Broken rule: " + fault.verdict.rule;
  std::string output;
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    output = run_suite(fault, wanted);
    if (output.find(wanted) != std::string::npos) {
      return;
    }
    if (output.find("has no room for") != std::string::npos) {
      GTEST_SKIP() << "this machine has too little memory for the rule:\n" << output;
    }
  }
  FAIL() << "'" << fault.name << "' was not rejected with '" << wanted << "':\n" << output;
}

std::string fault_name(const testing::TestParamInfo<size_t>& info) {
  std::string name = all_faults()[info.param].name;
  std::ranges::replace_if(name, [](char letter) { return std::isalnum(letter) == 0; }, '_');
  return name;
}

INSTANTIATE_TEST_SUITE_P(Fault, Planted, testing::Range(size_t{0}, all_faults().size()),
                         fault_name);

// A table's functions are all that follows its first one, so this covers those that are added too.
void expect_faults_in(const char* table, size_t table_offset, size_t first, size_t end) {
  for (size_t slot = first; slot < end; slot += sizeof(void*)) {
    const bool has_fault = std::ranges::any_of(all_faults(), [&](const Fault& fault) {
      Tables tables = sound();
      fault.plant(tables);
      return std::memcmp(reinterpret_cast<const char*>(&tables) + table_offset + slot,
                         reinterpret_cast<const char*>(&sound()) + table_offset + slot,
                         sizeof(void*)) != 0;
    });
    EXPECT_TRUE(has_fault) << "plant a fault in function " << (slot - first) / sizeof(void*)
                           << " of " << table << ", counting from 0";
  }
}

TEST(Faults, AreInEveryFunction) {
  expect_faults_in("PinionDriver", offsetof(Tables, driver), offsetof(PinionDriver, open),
                   sizeof(PinionDriver));
  expect_faults_in("PinionHashExtension", offsetof(Tables, hash),
                   offsetof(PinionHashExtension, build), sizeof(PinionHashExtension));
  expect_faults_in("PinionEmbeddingExtension", offsetof(Tables, embedding),
                   offsetof(PinionEmbeddingExtension, pool), sizeof(PinionEmbeddingExtension));
}

}  // namespace
}  // namespace pinion::faults
