#include "runtime/decoding/mask_builder.hpp"

#include <algorithm>
#include <vector>

namespace shardwise {

void MaskBuilder::build(PlannedStep& step) {
  step.batch.masks.assign(step.batch.mask_words, ~0U);  // For the outputs that nobody will read.
  if (process_group_.rank() == 0) follow_grammars(step);
  process_group_.broadcast(0, std::as_writable_bytes(std::span(step.batch.masks)));
}

void MaskBuilder::follow_grammars(PlannedStep& step) {
  std::vector<Range> runs;  // The outputs of each sequence.
  for (int index = 0; index < std::ssize(step.output_owners); ++index) {
    if (step.batch.outputs[index].mask == kNoMask) continue;
    if (runs.empty() || step.output_owners[runs.back().begin] != step.output_owners[index]) runs.push_back({index});
    runs.back().end = index + 1;
  }
  const auto write = [&](int run, int /*member*/) {
    const int first = runs[run].begin;
    const auto masks = std::span(step.batch.masks).subspan(step.batch.outputs[first].mask);
    step.output_owners[first]->write_masks(runs[run].size(), masks);
  };
  if (runs.size() == 1) return write(0, 0);
  constexpr int kMostThreads = 8;  // A mask takes tens of microseconds, and the callers' threads need cores too.
  if (!threads_) threads_.emplace(std::min(thread_count_, kMostThreads));
  threads_->for_each(static_cast<int>(runs.size()), write);
}

}  // namespace shardwise
