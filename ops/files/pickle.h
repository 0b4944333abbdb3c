// As much of Python's pickle format as a saved table needs. Reading runs nothing.
//
// LibTorch's own unpickler belongs to TorchScript, which is being retired, and trusts its input.
#pragma once

#include <cstdint>
#include <deque>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace pinion::pickle {

enum class Type : uint8_t {
  kOther,  // skipped, as no table needs it
  kNone,
  kBool,
  kInt,
  kString,
  kGlobal,
  kTuple,
  kList,
  kDict,
  kCall,
  kPersistent,
};

struct Node {
  // A dict's value for this string key, or null.
  [[nodiscard]] const Node* find(std::string_view key) const;

  Type type = Type::kOther;
  int64_t number = 0;
  std::string text{};  // of a string, or "module.name"
  // The elements; a dict's keys and values in turn; a call's function and its tuple of arguments;
  // or a persistent id. They may form cycles.
  std::vector<const Node*> items{};
};

class Document {
 public:
  // Takes protocols 2 to 5. Throws c10::ValueError for anything else.
  explicit Document(std::string_view bytes);
  Document(const Document&) = delete;
  Document& operator=(const Document&) = delete;

  [[nodiscard]] const Node& root() const { return *root_; }

 private:
  std::deque<Node> nodes_;
  const Node* root_ = nullptr;
};

// The pickle opcodes that build one object, within what torch.load(weights_only=True) accepts.
using Code = std::string;

Code boolean(bool value);
Code integer(int64_t value);
Code string(std::string_view text);
Code global(std::string_view dotted_name);
Code tuple(const std::vector<Code>& items);
Code list(const std::vector<Code>& items);
Code dict(std::initializer_list<std::pair<std::string_view, Code>> items);
Code call(std::string_view function, const std::vector<Code>& arguments);
Code persistent(const Code& id);
std::string document(const Code& root);

}  // namespace pinion::pickle
