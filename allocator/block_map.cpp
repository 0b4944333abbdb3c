#include "allocator/block_map.h"

#include <iterator>

namespace pinion {

void BlockMap::add(const Segment& segment) {
  const Block block{.segment = segment, .address = segment.address, .size = segment.size};
  blocks_.emplace(block.address, block);
  idle_.insert(key_of(block));
}

Block* BlockMap::take(size_t size, StreamId stream, bool small) {
  const auto fit = idle_.lower_bound({stream, small, size, nullptr});
  if (fit == idle_.end() || std::get<0>(*fit) != stream || std::get<1>(*fit) != small) {
    return nullptr;
  }
  const auto place = blocks_.find(std::get<3>(*fit));
  Block& block = place->second;
  if (block.size > size) {
    const Block rest{
        .segment = block.segment, .address = block.address + size, .size = block.size - size};
    blocks_.emplace_hint(std::next(place), rest.address, rest);
    auto node = idle_.extract(fit);
    node.value() = key_of(rest);
    idle_.insert(std::move(node));
    block.size = size;
  } else {
    idle_.erase(fit);
  }
  block.state = Block::State::kLive;
  return &block;
}

void BlockMap::give_back(Block& block) {
  auto place = blocks_.find(block.address);
  const auto joinable = [segment = block.segment.address](const Block& other) {
    return other.state == Block::State::kIdle && other.segment.address == segment;
  };
  std::set<IdleKey>::node_type spare;  // saves an allocation when a neighbour is idle
  if (const auto next = std::next(place); next != blocks_.end() && joinable(next->second)) {
    spare = idle_.extract(key_of(next->second));
    block.size += next->second.size;
    blocks_.erase(next);
  }
  if (place != blocks_.begin() && joinable(std::prev(place)->second)) {
    const auto previous = std::prev(place);
    spare = idle_.extract(key_of(previous->second));
    previous->second.size += block.size;
    blocks_.erase(place);
    place = previous;
  }
  place->second.state = Block::State::kIdle;
  if (spare) {
    spare.value() = key_of(place->second);
    idle_.insert(std::move(spare));
  } else {
    idle_.insert(key_of(place->second));
  }
}

Block* BlockMap::find_live(const void* address) {
  const auto* byte = static_cast<const std::byte*>(address);
  const auto after = blocks_.upper_bound(byte);
  if (after == blocks_.begin()) {
    return nullptr;
  }
  Block& block = std::prev(after)->second;
  return block.state == Block::State::kLive && byte < block.address + block.size ? &block : nullptr;
}

std::vector<Segment> BlockMap::idle_segments() const {
  std::vector<Segment> segments;
  for (const IdleKey& key : idle_) {
    const Block& block = blocks_.at(std::get<3>(key));
    if (block.size == block.segment.size) {
      segments.push_back(block.segment);
    }
  }
  return segments;
}

void BlockMap::remove(const Segment& segment) {
  idle_.erase(key_of(blocks_.at(segment.address)));
  blocks_.erase(segment.address);
}

}  // namespace pinion
