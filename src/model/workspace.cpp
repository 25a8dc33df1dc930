#include "model/workspace.hpp"

#include <algorithm>
#include <bit>

namespace shardwise {
namespace {

size_t count_for(Arena arena, const StepSize& size) {
  switch (arena) {
    case Arena::Shared:
    case Arena::Kept:
      return size.rows;
    case Arena::Logits:
      return size.outputs;
    case Arena::WholeRows:
      return size.whole_rows;
    case Arena::Given:
      return size.embedded;
  }
  __builtin_unreachable();
}

}  // namespace

Workspace::Workspace(const ArenaSizes& sizes, const StepSize& size, Backend& backend) : size_(size) {
  for (size_t index = 0; index < sizes.size(); ++index) {
    const auto arena = static_cast<Arena>(index);
    const size_t bytes = sizes[index] * count_for(arena, size);
    arenas_[index] = backend.allocate(bytes, Use::Workspace);
    if (bytes > 0 && (arena == Arena::Kept || arena == Arena::WholeRows)) backend.clear(arenas_[index].data(), bytes);
  }
}

size_t Workspace::bytes_for(const ArenaSizes& sizes, const StepSize& size) {
  size_t total = 0;
  for (size_t index = 0; index < sizes.size(); ++index)
    total += sizes[index] * count_for(static_cast<Arena>(index), size);
  return total;
}

Rows Workspace::rows(const Scratch& scratch, int count) const {
  std::byte* data =
      arenas_[static_cast<size_t>(scratch.arena)].data() + scratch.offset * count_for(scratch.arena, size_);
  return dense_rows(data, scratch.dtype, count * scratch.rows_each, scratch.width);
}

StepSize covering(const StepSize& held, const StepSize& needed) {
  const auto grown = [&](int StepSize::* field, int least) {
    if (needed.*field <= held.*field) return held.*field;
    return static_cast<int>(std::bit_ceil(static_cast<unsigned>(std::max(needed.*field, least))));
  };
  return {.rows = grown(&StepSize::rows, 16),
          .outputs = grown(&StepSize::outputs, 1),
          .whole_rows = grown(&StepSize::whole_rows, 1),
          .copies = grown(&StepSize::copies, 1),
          .top_logits = grown(&StepSize::top_logits, 256),
          .pages = grown(&StepSize::pages, 256),
          .rule_words = grown(&StepSize::rule_words, 4096),
          .mask_words = grown(&StepSize::mask_words, 0),
          .embedded = grown(&StepSize::embedded, 16),
          .slots = grown(&StepSize::slots, 64),
          .draft_rows = grown(&StepSize::draft_rows, 64),
          .run_pages = grown(&StepSize::run_pages, 1024),
          .adapter_tiles = grown(&StepSize::adapter_tiles, 256)};
}

}  // namespace shardwise
