#pragma once

// State in the pages of the cache that is no attention's keys and values.
//
// A row's place follows from its position alone. So a step may be launched twice, and what a rejected draft has written
// is overwritten before it is read.

#include "backend/step.hpp"

namespace shardwise {

/// One row for each `ratio` tokens. It lies in the page of the last of them.
struct PagedRows {
  size_t row_bytes = 0;  // A multiple of 4.
  int ratio = 1;
  int cache_group = 0;
  int cache_groups = 1;
  size_t offset = 0;  // Bytes from the start of a page.

  size_t page_bytes() const { return round_up<size_t>(row_bytes * ceil_div(kPageTokens, ratio), kPageTokens); }

  /// Row `index` of the sequence that `of` belongs to.
  template <class T = std::byte>
  SHARDWISE_SHARED T* row(const Step& step, const BatchRow& of, int index) const {
    const int last = (index + 1) * ratio - 1;
    std::byte* page = step.pages[(of.page_table + last / kPageTokens) * cache_groups + cache_group];
    return reinterpret_cast<T*>(page + offset + row_bytes * (last % kPageTokens / ratio));
  }
};

/// The step's row for an earlier position of the sequence of row `index`, or -1 if an earlier step has run that.
SHARDWISE_SHARED int row_at(const Step& step, int index, int position) {
  const int earlier = index - (step.rows[index].position - position);
  const bool is_here = earlier >= 0 && step.rows[earlier].page_table == step.rows[index].page_table &&
                       step.rows[earlier].position == position;
  return is_here ? earlier : -1;
}

}  // namespace shardwise
