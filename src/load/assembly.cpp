#include "load/assembly.hpp"

#include <algorithm>
#include <cstring>

namespace shardwise {

Selection select_range(int whole, Range range, int to) { return {whole, {{range, to}}}; }

Selection select_groups(int whole, Range range, int group, int stride, int to) {
  if (group == stride) return select_range(whole, range, to);
  Selection selection{whole, {}};
  for (int begin = range.begin; begin < range.end; begin += group, to += stride) {
    selection.runs.push_back({{begin, std::min(begin + group, range.end)}, to});
  }
  return selection;
}

Assembly Assembly::bias() const {
  Assembly result{outputs, 1, pieces, ".bias"};
  for (Piece& piece : result.pieces) piece.inputs = select_range(1, {0, 1});
  return result;
}

void Assembly::read(const SourceTensors& sources, int first, StoredRows out) const {
  int64_t covered = 0;
  for (const Piece& piece : pieces) covered += int64_t{piece.outputs.span().size()} * piece.inputs.span().size();
  if (covered < int64_t{outputs} * out.width) {
    for (int row = 0; row < out.count; ++row) std::memset(out.at(row, 0), 0, size_of(out.dtype) * out.width);
  }

  for (const Piece& piece : pieces) {
    const std::vector<Run>& runs = piece.outputs.runs;
    if (runs.empty() || runs.front().to >= first + out.count || runs.back().to + runs.back().from.size() <= first)
      continue;
    const TiledTensor& source = sources.at(piece.tensor + suffix);
    for (const Run& rows : piece.outputs.runs) {
      const int begin = std::max(rows.to, first);
      const int end = std::min(rows.to + rows.from.size(), first + out.count);
      if (begin >= end) continue;
      for (const Run& columns : piece.inputs.runs) {
        source.read(rows.from.begin + begin - rows.to, columns.from.begin,
                    out.rows(begin - first, end - begin).columns(columns.to, columns.from.size()));
      }
    }
  }
}

}  // namespace shardwise
