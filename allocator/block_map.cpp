#include <pinion/detail/block_map.h>

#include <iterator>
#include <utility>

namespace pinion {

BlockMap::IdleKey BlockMap::key_of(const Block& block) {
  return {.stream = block.segment.stream,
          .small = block.segment.small,
          .size = block.size,
          .address = block.address};
}

void BlockMap::add(const Segment& segment) {
  insert_idle(blocks_.end(),
              {.segment = segment, .address = segment.address, .size = segment.size});
}

void BlockMap::insert_idle(Blocks::iterator hint, const Block& block) {
  if (!spare_block_) {
    list_idle(blocks_.emplace_hint(hint, block.address, block));
    return;
  }
  spare_block_.key() = block.address;
  spare_block_.mapped() = block;
  list_idle(blocks_.insert(hint, std::exchange(spare_block_, {})));
}

void BlockMap::list_idle(Blocks::iterator place) {
  place->second.state = Block::State::kIdle;
  if (!spare_idle_) {
    idle_.emplace(key_of(place->second), place);
    return;
  }
  spare_idle_.key() = key_of(place->second);
  spare_idle_.mapped() = place;
  idle_.insert(std::exchange(spare_idle_, {}));
}

Block* BlockMap::take(size_t size, StreamId stream, bool small) {
  for (auto it = recent_.rbegin(); it != recent_.rend(); ++it) {
    if (Block* block = *it; block->size == size && block->segment.stream == stream) {
      *it = recent_.back();
      recent_.pop_back();
      block->state = Block::State::kLive;
      return block;
    }
  }
  join_recent();

  const auto fit =
      idle_.lower_bound({.stream = stream, .small = small, .size = size, .address = nullptr});
  if (fit == idle_.end() || fit->first.stream != stream || fit->first.small != small) {
    return nullptr;
  }
  const Blocks::iterator place = fit->second;
  Block& block = place->second;
  spare_idle_ = idle_.extract(fit);
  if (block.size > size) {
    insert_idle(
        std::next(place),
        {.segment = block.segment, .address = block.address + size, .size = block.size - size});
    block.size = size;
  }
  block.state = Block::State::kLive;
  return &block;
}

void BlockMap::give_back(Block& block) {
  if (recent_.size() == kRecentBlocks) {
    join_recent();
  }
  block.state = Block::State::kRecent;
  recent_.push_back(&block);
}

void BlockMap::join_recent() {
  for (; !recent_.empty(); recent_.pop_back()) {
    join(*recent_.back());
  }
}

void BlockMap::join(Block& block) {
  auto place = blocks_.find(block.address);
  const Segment segment = block.segment;
  if (block.address + block.size != segment.address + segment.size) {
    if (const auto next = std::next(place); next->second.state == Block::State::kIdle) {
      spare_idle_ = idle_.extract(key_of(next->second));
      block.size += next->second.size;
      spare_block_ = blocks_.extract(next);
    }
  }
  if (block.address != segment.address) {
    if (const auto previous = std::prev(place); previous->second.state == Block::State::kIdle) {
      spare_idle_ = idle_.extract(key_of(previous->second));
      previous->second.size += block.size;
      spare_block_ = blocks_.extract(std::exchange(place, previous));
    }
  }
  list_idle(place);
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

std::vector<Block> BlockMap::all() {
  join_recent();
  std::vector<Block> copies;
  copies.reserve(blocks_.size());
  for (const auto& [address, block] : blocks_) {
    copies.push_back(block);
  }
  return copies;
}

std::vector<Segment> BlockMap::idle_segments() {
  join_recent();
  std::vector<Segment> segments;
  for (const auto& [key, place] : idle_) {
    if (key.size == place->second.segment.size) {
      segments.push_back(place->second.segment);
    }
  }
  return segments;
}

void BlockMap::remove(const Segment& segment) {
  idle_.erase(key_of(blocks_.at(segment.address)));
  blocks_.erase(segment.address);
}

}  // namespace pinion
