// Finds the calling thread's place in the Python program. It runs no Python code, as it may be
// called from a signal handler or while a tensor is freed.
#pragma once

#include <string>

#include "backend/races/report.h"

namespace pinion::python {

// The folders of Pinion, PyTorch and Python's standard library, whose lines are not the program's.
void set_folders(std::string own, std::string torch, std::string standard);

races::Site current_stack();
// The innermost line outside Pinion.
std::string current_caller();

}  // namespace pinion::python
