// The operator extension's table. Its kernels need PyTorch to check.
#include <pinion/operator_extension.h>

#include <cstddef>
#include <set>
#include <span>

#include "tests/conformance/subject.h"

namespace pinion::conformance {
namespace {

TEST(Operators, AreListedSoundly) {
  const auto* extension =
      static_cast<const PinionOperatorExtension*>(api().get_extension(PINION_OPERATOR_EXTENSION));
  skip_unless(extension != nullptr, "the driver has no operator extension");
  ASSERT_GE(extension->struct_size, offsetof(PinionOperatorExtension, count) + sizeof(size_t))
      << rule("the operator extension starts with its size");
  ASSERT_TRUE(extension->count == 0 || extension->operators != nullptr)
      << rule("the operator extension lists as many operators as it counts");

  constexpr uint32_t kTypes = PINION_TYPE_BIT(PINION_TYPE_FLOAT64 + 1) - 1;
  constexpr uint32_t kFlags = PINION_OPERATOR_STRIDED | PINION_OPERATOR_NUMBERS;
  const bool is_newer = api().abi_minor > PINION_ABI_MINOR;
  std::set<std::string> names;
  for (const PinionOperator& listed : std::span(extension->operators, extension->count)) {
    const std::string name = listed.name != nullptr ? listed.name : "";
    SCOPED_TRACE("the operator '" + name + "'");
    EXPECT_TRUE(name.starts_with("aten::")) << rule("an operator's name starts with aten::");
    EXPECT_TRUE(names.insert(name).second) << rule("no operator is listed twice");
    EXPECT_TRUE(listed.kernel != nullptr) << rule("an operator has a kernel");
    EXPECT_TRUE((listed.types & kTypes & ~PINION_TYPE_BIT(PINION_TYPE_BYTES)) != 0)
        << rule("an operator takes some type");
    EXPECT_TRUE(is_newer || ((listed.types & ~kTypes) == 0 && (listed.flags & ~kFlags) == 0))
        << rule("an operator has only known types and flags");
  }
}

}  // namespace
}  // namespace pinion::conformance
