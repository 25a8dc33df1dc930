#include "model/assembly.hpp"

#include <algorithm>

namespace shardwise {

std::vector<Stripes> Selection::stripes() const {
  std::vector<Stripes> all;
  for (const Run& run : runs) {
    const int size = run.from.size();
    if (size <= 0) continue;
    if (!all.empty()) {
      Stripes& last = all.back();
      if (last.count == last.group) last.stride = run.to - last.to;
      if (last.count % last.group == 0 && size <= last.group && last.place(last.count) == run.to) {
        last.count += size;
        continue;
      }
    }
    all.push_back({.from = run.from.begin, .count = size, .to = run.to, .group = size});
  }
  return all;
}

Selection select_groups(int whole, Range range, int group, int stride, int to) {
  if (group == stride) return select_range(whole, range, to);
  Selection selection{whole, {}};
  for (int begin = range.begin; begin < range.end; begin += group, to += stride) {
    selection.runs.push_back({{begin, std::min(begin + group, range.end)}, to});
  }
  return selection;
}

Selection select_heads(int total, Range heads, int size, int to) {
  return select_groups(total * size, {heads.begin * size, heads.end * size}, size, padded(size), to);
}

Assembly side_by_side(Assembly left, Assembly right) {
  for (Piece& piece : right.pieces) {
    for (Run& run : piece.inputs.stored.runs) run.to += stored_width(left.inputs, left.format.codes);
    left.pieces.push_back(piece);
  }
  left.inputs += right.inputs;
  return left;
}

Assembly Assembly::bias() const {
  Assembly result{.outputs = outputs, .inputs = 1, .pieces = pieces, .suffix = ".bias"};
  for (Piece& piece : result.pieces) piece.inputs = all_inputs(1);
  return result;
}

Assembly Assembly::group_scales() const {
  Assembly result{.outputs = outputs, .inputs = groups().count, .pieces = pieces, .suffix = ".scales"};
  for (Piece& piece : result.pieces) {
    const int whole = format.groups_of({0, piece.inputs.stored.whole}).end;
    piece.inputs = {whole, whole, select_range(whole, format.groups_of(piece.inputs.stored.span()))};
  }
  return result;
}

GroupScales Assembly::groups() const { return GroupScales::of(format, pieces.front().inputs.stored.span()); }

Assembly whole_matrix(const std::string& module, int outputs, int inputs, MatrixFormat format) {
  return {.outputs = padded(outputs),
          .inputs = padded(inputs),
          .format = format,
          .pieces = {{module, select_all(outputs), all_inputs(inputs, format)}}};
}

}  // namespace shardwise
