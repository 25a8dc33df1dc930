#pragma once

// The two thin products of LoRA adapters, on tensor cores where the card and the type allow.

#include "backend/adapters.hpp"
#include "cuda/stream.hpp"

namespace shardwise::cuda {

void shrink_adapters(Stream& stream, const Shrinking& job);
void expand_adapters(Stream& stream, const Expansion& job);

}  // namespace shardwise::cuda
