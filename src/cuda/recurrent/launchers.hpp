#pragma once

#include "backend/recurrent.hpp"
#include "cuda/stream.hpp"

namespace shardwise::cuda {

struct ScanArguments {
  Step step;
  Scan layer;
  Rows in;
  Rows out;
};

/// The first `sequences`, token by token. Under the delta rule it also does finish_scan's part.
void scan_by_steps(Stream& stream, const ScanArguments& arguments, int sequences);

/// All but the decode rows, on tensor cores. `scratch` takes scan_chunk_bytes for each row of the step.
void scan_by_chunks(Stream& stream, const ScanArguments& arguments, std::byte* scratch);

/// Gates and norms the outputs in place, from `first_row` on.
void finish_scan(Stream& stream, const ScanArguments& arguments, int first_row);

void short_conv(Stream& stream, const Step& step, const ShortConv& layer, Rows in, Rows out);

}  // namespace shardwise::cuda
