// Redirects the calls that loaded libraries make of others' functions. A library that is loaded
// late cannot override a symbol, so this replaces its address in each library's global offset
// table.
#pragma once

#include <map>
#include <string_view>

#include "backend/runtime/internal_api.h"

namespace pinion::races {

struct Redirection {
  void* original;
  void* replacement;
};
using Redirections = std::map<std::string_view, Redirection>;

// For the libraries that have been loaded since the last call, which must have had the same
// redirections. It may wait for the dynamic loader, so hold no lock.
void redirect_new_libraries(const Redirections& redirections);

// For the one library that holds the address `inside`.
PINION_INTERNAL void redirect_import(const void* inside, const char* name, void* replacement);

}  // namespace pinion::races
