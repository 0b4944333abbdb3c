// Pinion's C++ interface to LibTorch. Embeddings need more of LibTorch's headers, and so are apart,
// in pinion/nn.h and pinion/optim.h.
#pragma once

#include <pinion/hash_map.h>
#include <pinion/hash_tensor.h>
#include <pinion/neighbor_sampler.h>
#include <pinion/pinning.h>
#include <pinion/register.h>
