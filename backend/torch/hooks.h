// The PrivateUse1 hooks, through which ATen reaches pinning, generators and storage resizing.
#pragma once

namespace pinion {

// Whether any backend, this one included, has installed its hooks.
bool hooks_are_taken();

void install_hooks();

}  // namespace pinion
