#pragma once

// Exports a function for the other libraries that are built with this one: from libpinion_torch to
// the Python extension, or from libpinion_serving to both. The tag keeps such symbols apart from
// the public ones: `nm -C` shows them as name[abi:internal].
#define PINION_INTERNAL __attribute__((visibility("default"), abi_tag("internal")))
