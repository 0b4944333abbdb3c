// Private mappings of files, which notice when their file is overwritten in place.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>

#include "backend/runtime/internal_api.h"

namespace pinion {

// Processes share the pages, and writes to them never reach the file. If the file is cut short, a
// read past its end gives zeros rather than SIGBUS, so that the reader gets to check_mapping().
struct FileMapping {
  // Throws std::invalid_argument, with a clause such as "it is empty". `name` is for messages.
  PINION_INTERNAL FileMapping(int descriptor, const std::string& name);

  // Whether all that has been read is the file's original content. It makes one system call.
  [[nodiscard]] bool is_intact() const;
  // Throws std::runtime_error unless it is.
  void check() const;

  std::span<char> bytes;
  std::shared_ptr<void> owner;
};

// Call this before reading, in case someone has replaced the handler of SIGBUS.
void handle_bus_errors();

// The start of the mapping that has this address, or null.
PINION_INTERNAL const void* mapping_at(const void* address);
// Both handle_bus_errors() and FileMapping::check(), if the address is in a mapping.
PINION_INTERNAL void check_mapping(const void* address);
// The open file that the address is mapped from, which lasts as long as the mapping does.
PINION_INTERNAL std::optional<int> descriptor_of_mapping(const void* address);

}  // namespace pinion
