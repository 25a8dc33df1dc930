#include "model/assembly.hpp"

#include <algorithm>

namespace shardwise {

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
    for (Run& run : piece.inputs.stored.runs) run.to += stored_width(left.inputs, left.format);
    left.pieces.push_back(piece);
  }
  left.inputs += right.inputs;
  return left;
}

Assembly Assembly::bias() const {
  Assembly result{.outputs = outputs, .inputs = 1, .pieces = pieces, .is_bias = true};
  for (Piece& piece : result.pieces) piece.inputs = all_inputs(1);
  return result;
}

Assembly whole_matrix(const std::string& module, int outputs, int inputs) {
  return {.outputs = padded(outputs),
          .inputs = padded(inputs),
          .pieces = {{module, select_all(outputs), all_inputs(inputs)}}};
}

}  // namespace shardwise
