#include "ops/files/pickle.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <map>

namespace pinion::pickle {
namespace {

// The names are those of Python's pickletools.
enum Opcode : uint8_t {
  kMark = '(',
  kEmptyTuple = ')',
  kStop = '.',
  kPop = '0',
  kPopMark = '1',
  kBinBytes = 'B',
  kShortBinBytes = 'C',
  kBinFloat = 'G',
  kBinInt = 'J',
  kBinInt1 = 'K',
  kBinInt2 = 'M',
  kNone = 'N',
  kBinPersId = 'Q',
  kReduce = 'R',
  kBinUnicode = 'X',
  kEmptyList = ']',
  kAppend = 'a',
  kBuild = 'b',
  kGlobal = 'c',
  kAppends = 'e',
  kBinGet = 'h',
  kLongBinGet = 'j',
  kBinPut = 'q',
  kLongBinPut = 'r',
  kSetItem = 's',
  kTuple = 't',
  kSetItems = 'u',
  kEmptyDict = '}',
  kProto = 0x80,
  kNewObj = 0x81,
  kTuple1 = 0x85,
  kTuple2 = 0x86,
  kTuple3 = 0x87,
  kNewTrue = 0x88,
  kNewFalse = 0x89,
  kLong1 = 0x8a,
  kLong4 = 0x8b,
  kShortBinUnicode = 0x8c,
  kBinUnicode8 = 0x8d,
  kBinBytes8 = 0x8e,
  kEmptySet = 0x8f,
  kAddItems = 0x90,
  kFrozenSet = 0x91,
  kNewObjEx = 0x92,
  kStackGlobal = 0x93,
  kMemoize = 0x94,
  kFrame = 0x95,
  kByteArray8 = 0x96,
};

void require(bool condition) {
  TORCH_CHECK_VALUE(condition, "its pickle is not well formed");
}

uint64_t little_endian(std::string_view bytes) {
  uint64_t value = 0;
  for (size_t i = 0; i < bytes.size(); ++i) {
    value |= uint64_t{static_cast<uint8_t>(bytes[i])} << (8 * i);
  }
  return value;
}

class Machine {
 public:
  Machine(std::string_view bytes, std::deque<Node>& nodes) : rest_(bytes), nodes_(nodes) {}

  const Node* run() {
    require(number(1) == kProto);
    take(1);
    for (uint64_t opcode = number(1); opcode != kStop; opcode = number(1)) {
      step(static_cast<uint8_t>(opcode));
    }
    return &top();
  }

 private:
  using Items = std::vector<const Node*>;

  void step(uint8_t opcode) {
    switch (opcode) {
      case kFrame:
        take(8);
        return;
      case kMark:
        marks_.push_back(stack_.size());
        return;
      case kPop:
      case kBuild:
        pop(1);
        return;
      case kPopMark:
      case kAddItems:
        pop_to_mark();
        return;

      case kBinPut:
        memo_[number(1)] = &top();
        return;
      case kLongBinPut:
        memo_[number(4)] = &top();
        return;
      case kMemoize:
        memo_.emplace(memo_.size(), &top());
        return;
      case kBinGet:
        return recall(number(1));
      case kLongBinGet:
        return recall(number(4));

      case kNone:
        return push({.type = Type::kNone});
      case kNewTrue:
      case kNewFalse:
        return push({.type = Type::kBool, .number = opcode == kNewTrue});
      case kBinInt1:
        return push({.type = Type::kInt, .number = static_cast<int64_t>(number(1))});
      case kBinInt2:
        return push({.type = Type::kInt, .number = static_cast<int64_t>(number(2))});
      case kBinInt:
        return push_signed(take(4));
      case kLong1:
        return push_signed(counted(1));
      case kShortBinUnicode:
        return push_string(counted(1));
      case kBinUnicode:
        return push_string(counted(4));
      case kBinUnicode8:
        return push_string(counted(8));
      case kGlobal:
        return push_global(take_lines());
      case kStackGlobal: {
        const Items names = pop(2);
        return push_global({names[0]->text, names[1]->text});
      }

      case kEmptyTuple:
        return push({.type = Type::kTuple});
      case kTuple1:
      case kTuple2:
      case kTuple3:
        return push({.type = Type::kTuple, .items = pop(opcode - kTuple1 + 1)});
      case kTuple:
        return push({.type = Type::kTuple, .items = pop_to_mark()});
      case kEmptyList:
        return push({.type = Type::kList});
      case kAppend:
        return extend(Type::kList, pop(1));
      case kAppends:
        return extend(Type::kList, pop_to_mark());
      case kEmptyDict:
        return push({.type = Type::kDict});
      case kSetItem:
        return extend(Type::kDict, pop(2));
      case kSetItems:
        return extend(Type::kDict, pop_to_mark());
      case kReduce:
        return push({.type = Type::kCall, .items = pop(2)});
      case kBinPersId:
        return push({.type = Type::kPersistent, .items = pop(1)});

      default:
        skip_operands(opcode);
        return push({});
    }
  }

  void skip_operands(uint8_t opcode) {
    switch (opcode) {
      case kEmptySet:
        return;
      case kBinFloat:
        take(8);
        return;
      case kShortBinBytes:
        counted(1);
        return;
      case kLong4:
      case kBinBytes:
        counted(4);
        return;
      case kBinBytes8:
      case kByteArray8:
        counted(8);
        return;
      case kFrozenSet:
        pop_to_mark();
        return;
      case kNewObj:
        pop(2);
        return;
      case kNewObjEx:
        pop(3);
        return;
      default:
        require(false);
    }
  }

  std::string_view take(uint64_t count) {
    require(count <= rest_.size());
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  uint64_t number(size_t bytes) { return little_endian(take(bytes)); }
  std::string_view counted(size_t count_bytes) { return take(number(count_bytes)); }

  std::pair<std::string_view, std::string_view> take_lines() {
    const auto line = [this] {
      const std::string_view text = take(rest_.find('\n'));
      take(1);
      return text;
    };
    return {line(), line()};
  }

  void push(Node node) { stack_.push_back(&nodes_.emplace_back(std::move(node))); }
  void push_string(std::string_view text) {
    push({.type = Type::kString, .text = std::string(text)});
  }

  void push_signed(std::string_view bytes) {
    if (bytes.size() > sizeof(int64_t)) {
      return push({});
    }
    const size_t spare = bytes.empty() ? 0 : 64 - (8 * bytes.size());
    const auto shifted = static_cast<int64_t>(little_endian(bytes) << spare);
    push({.type = Type::kInt, .number = shifted >> spare});  // NOLINT(bugprone-signed-bitwise)
  }

  void push_global(std::pair<std::string_view, std::string_view> name) {
    require(name.first.size() + name.second.size() < 1024);  // the memo can repeat a long string
    push({.type = Type::kGlobal, .text = std::string(name.first) + "." + std::string(name.second)});
  }

  void recall(uint64_t index) {
    const auto found = memo_.find(index);
    require(found != memo_.end());
    stack_.push_back(found->second);
  }

  Node& top() {
    require(!stack_.empty());
    return *stack_.back();
  }

  Items pop(size_t count) {
    require(count <= stack_.size());
    Items items(stack_.end() - static_cast<ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return items;
  }

  Items pop_to_mark() {
    require(!marks_.empty() && marks_.back() <= stack_.size());
    const size_t count = stack_.size() - marks_.back();
    marks_.pop_back();
    return pop(count);
  }

  // The contents of other containers, such as an OrderedDict, are dropped.
  void extend(Type type, const Items& items) {
    require(type != Type::kDict || items.size() % 2 == 0);
    if (Node& container = top(); container.type == type) {
      container.items.insert(container.items.end(), items.begin(), items.end());
    }
  }

  std::string_view rest_;
  std::deque<Node>& nodes_;
  std::vector<Node*> stack_;
  std::vector<size_t> marks_;
  std::map<uint64_t, Node*> memo_;
};

Code op(Opcode opcode, uint64_t operand = 0, size_t operand_bytes = 0) {
  Code code(1, static_cast<char>(opcode));
  for (size_t i = 0; i < operand_bytes; ++i) {
    code += static_cast<char>(operand >> (8 * i));
  }
  return code;
}

Code marked(const std::vector<Code>& items, Opcode end) {
  Code code = op(kMark);
  for (const Code& item : items) {
    code += item;
  }
  return code + op(end);
}

}  // namespace

const Node* Node::find(std::string_view key) const {
  for (size_t end = type == Type::kDict ? items.size() : 0; end > 0; end -= 2) {
    if (items[end - 2]->type == Type::kString && items[end - 2]->text == key) {
      return items[end - 1];
    }
  }
  return nullptr;
}

Document::Document(std::string_view bytes) : root_(Machine(bytes, nodes_).run()) {}

Code boolean(bool value) {
  return op(value ? kNewTrue : kNewFalse);
}

Code integer(int64_t value) {
  return op(kLong1, 8, 1) + op(kLong1, value, 8).substr(1);
}

Code string(std::string_view text) {
  return op(kBinUnicode, text.size(), 4).append(text);
}

Code global(std::string_view dotted_name) {
  Code name(dotted_name);
  name.at(name.rfind('.')) = '\n';
  return op(kGlobal) + name + '\n';
}

Code tuple(const std::vector<Code>& items) {
  return marked(items, kTuple);
}

Code list(const std::vector<Code>& items) {
  return op(kEmptyList) + marked(items, kAppends);
}

Code dict(std::initializer_list<std::pair<std::string_view, Code>> items) {
  std::vector<Code> pairs;
  pairs.reserve(items.size());
  for (const auto& [key, value] : items) {
    pairs.push_back(string(key) + value);
  }
  return op(kEmptyDict) + marked(pairs, kSetItems);
}

Code call(std::string_view function, const std::vector<Code>& arguments) {
  return global(function) + tuple(arguments) + op(kReduce);
}

Code persistent(const Code& id) {
  return id + op(kBinPersId);
}

std::string document(const Code& root) {
  return op(kProto, 2, 1) + root + op(kStop);
}

}  // namespace pinion::pickle
