// Faults in open, describe_device, last_error, get_extension and the extensions' tables.
#include <array>
#include <span>
#include <string_view>

#include "tests/conformance/faults/tools.h"

namespace pinion::faults {
namespace {

void add_description(Faults& faults, const std::string& name, const Verdict& verdict,
                     void (*spoil)(PinionDeviceInfo&)) {
  faults.push_back({"describe_device " + name, verdict, [spoil](Tables& t) {
                      static void (*planted_spoil)(PinionDeviceInfo&);
                      planted_spoil = spoil;
                      t.driver.describe_device = [](int32_t device, PinionDeviceInfo* info) {
                        const PinionStatus status = base().describe_device(device, info);
                        return planted_spoil(*info), status;
                      };
                    }});
}

void add_operator(Faults& faults, const std::string& name, const std::string& rule,
                  void (*spoil)(PinionOperator&)) {
  faults.push_back({"an operator " + name, {"Operators.*", rule}, [spoil](Tables& t) {
                      static std::vector<PinionOperator> listed;
                      listed.assign(t.operators.operators,
                                    t.operators.operators + t.operators.count);
                      spoil(listed.back());
                      t.operators.operators = listed.data();
                    }});
}

void add_open_faults(Faults& faults) {
  const Verdict refuses{"Opening.AnUnknownOption*", "open refuses an option"};
  add(faults, "open ignores options", refuses, [](Tables& t) {
    t.driver.open = [](const PinionConfig* config, int32_t* count) {
      PinionConfig bare = *config;
      bare.option_count = 0;
      return base().open(&bare, count);
    };
  });
  add(faults, "open refuses with the wrong status", refuses, [](Tables& t) {
    t.driver.open = [](auto... arguments) -> PinionStatus {
      return base().open(arguments...) == PINION_OK ? PINION_OK : PINION_ERROR;
    };
  });
  add(faults, "open works only once", {"Opening.CanStartOver", "open may be called again"},
      [](Tables& t) {
        t.driver.open = [](auto... arguments) -> PinionStatus {
          static int calls = 0;
          return calls++ == 0 ? base().open(arguments...) : PINION_INVALID_ARGUMENT;
        };
      });
}

void add_message_faults(Faults& faults) {
  const Verdict leaves{"*Memory.OfAnImpossibleSize*", "a failed call leaves a message"};
  add(faults, "last_error is empty", leaves,
      [](Tables& t) { t.driver.last_error = [] { return ""; }; });
  add(faults, "last_error is null", leaves,
      [](Tables& t) { t.driver.last_error = []() -> const char* { return nullptr; }; });
  add(faults, "last_error is shared by threads",
      {"Opening.EachThread*", "last_error is the calling thread's"}, [](Tables& t) {
        static std::string shared;
        t.driver.open = [](auto... arguments) {
          const PinionStatus status = base().open(arguments...);
          return shared = base().last_error(), status;
        };
        t.driver.last_error = [] { return shared.empty() ? base().last_error() : shared.c_str(); };
      });
}

void add_extension_faults(Faults& faults) {
  const Verdict unknown{"Opening.AnUnknownExtension*", "get_extension gives NULL"};
  add(faults, "get_extension ignores the name", unknown, [](Tables& t) {
    t.driver.get_extension = [](const char* name) -> const void* {
      return std::string_view(name).starts_with("pinion.") ? base().get_extension(name)
                                                           : &sound().hash;
    };
  });
  add(faults, "get_extension compares a prefix", unknown, [](Tables& t) {
    t.driver.get_extension = [](const char* name) {
      return base().get_extension(
          std::string_view(name).starts_with(PINION_HASH_EXTENSION) ? PINION_HASH_EXTENSION : name);
    };
  });
  add(faults, "the hash extension has another layout",
      {"Hash.TheDriverHas*", "the hash extension is for this layout"},
      [](Tables& t) { t.hash.layout_version = 0; });
  add(faults, "the operator extension has no size",
      {"Operators.*", "the operator extension starts"},
      [](Tables& t) { t.operators.struct_size = 0; });
  add(faults, "the operator extension has no list", {"Operators.*", "the operator extension lists"},
      [](Tables& t) { t.operators.operators = nullptr; });
  using Op = PinionOperator;
  add_operator(faults, "has no name", "an operator's name", [](Op& op) { op.name = nullptr; });
  add_operator(faults, "has no namespace", "an operator's name",
               [](Op& op) { op.name = "add.Tensor"; });
  add_operator(faults, "is listed twice", "no operator is listed twice",
               [](Op& op) { op.name = "aten::neg"; });
  add_operator(faults, "has no kernel", "an operator has a kernel",
               [](Op& op) { op.kernel = nullptr; });
  add_operator(faults, "has no type", "an operator takes some type", [](Op& op) { op.types = 0; });
  add_operator(faults, "has an unknown type", "an operator has only known",
               [](Op& op) { op.types *= 3; });
  add_operator(faults, "has an unknown flag", "an operator has only known",
               [](Op& op) { op.flags = 4; });
}

}  // namespace

void add_opening_faults(Faults& faults) {
  using Info = PinionDeviceInfo;
  const auto by = [](const std::string& rule) {
    return Verdict{"Opening.DevicesAre*", "describe_device " + rule};
  };
  add_description(faults, "gives no name", by("names"), [](Info& info) { info.name[0] = '\0'; });
  add_description(faults, "does not end the name", by("names"),
                  [](Info& info) { std::memset(info.name, 'x', sizeof(info.name)); });
  add_description(faults, "counts memory in MiB", by("gives the size"),
                  [](Info& info) { info.total_bytes >>= 20U; });
  add_description(faults, "sets an unknown flag", by("sets only"),
                  [](Info& info) { info.flags = 0x100; });
  add_description(faults, "reports node -1", by("reports a NUMA node"), [](Info& info) {
    info.flags = PINION_DEVICE_HAS_NUMA_NODE;
    info.numa_node = -1;
  });
  add_description(faults, "calls opaque memory addressable",
                  {"Opening.Addressable*", "the CPU and copy see"},
                  [](Info& info) { info.flags = PINION_DEVICE_CPU_ADDRESSABLE; });
  add_open_faults(faults);
  add_message_faults(faults);
  add_extension_faults(faults);
}

}  // namespace pinion::faults
