#pragma once

namespace pinion::races {

// From now on, the loaded libraries' calls of write(), read() and their like go through
// page_watch::lend_to_system(). Call it again for libraries that are loaded later. It may wait for
// the dynamic loader, so hold no lock.
void redirect_system_calls();

}  // namespace pinion::races
