#pragma once

// Exports a function from libpinion_torch for the Python extension, which is built with it. The tag
// keeps such symbols apart from the public ones: `nm -C` shows them as name[abi:internal].
#define PINION_INTERNAL __attribute__((visibility("default"), abi_tag("internal")))
