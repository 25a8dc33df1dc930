#pragma once

// The arguments of sparse attention. See "Sparse attention" in docs/architecture.md.

#include "backend/paged_rows.hpp"
#include "backend/row_team.hpp"

namespace shardwise {

/// A norm of a head, if there is one, and then the rotary embedding of its dimensions from `first_turned` on.
struct HeadTurn {
  int head_stride = 0;
  Norm norm;
  int first_turned = 0;
  int rotary_pairs = 0;
  RotaryLayout rotary_layout = RotaryLayout::Halves;
  const float* rotary = nullptr;  // [rows, pairs, (cos, sin)]
  bool turns_back = false;

  SHARDWISE_SHARED const float* angles_of(int row) const { return rotary + ptrdiff_t{2} * row * rotary_pairs; }

  /// As for normalize_floats. Afterwards every worker may read all of the head.
  template <class T, class Team>
  SHARDWISE_SHARED void apply(Team team, const float* angles, float* head) const {
    normalize_floats<T>(team, norm, head);
    team.sync();
    const bool halves = rotary_layout == RotaryLayout::Halves;
    for (ptrdiff_t pair = team.worker(); pair < rotary_pairs; pair += team.workers()) {
      float* first = head + first_turned + (halves ? pair : 2 * pair);
      float* second = first + (halves ? rotary_pairs : 1);
      const float cosine = angles[2 * pair];
      const float sine = turns_back ? -angles[2 * pair + 1] : angles[2 * pair + 1];
      const float turned = *first * cosine - *second * sine;
      *second = *second * cosine + *first * sine;
      *first = turned;
    }
    team.sync();
  }
};

/// One key for each group of tokens. In fp8, a row's codes are followed by their CacheScale.
struct PooledKeys {
  static constexpr int kScaleBytes = 16;

  PagedRows rows;
  int head_stride = 0;
  DType dtype = DType::Float32;  // The model's.
  CacheFormat format = CacheFormat::Dense;

  SHARDWISE_SHARED bool has_codes() const { return format == CacheFormat::Fp8; }
  size_t row_bytes() const { return has_codes() ? head_stride + kScaleBytes : size_of(dtype) * head_stride; }

  /// The groups that end at or before a row. Padding ends none.
  SHARDWISE_SHARED int seen_by(const BatchRow& row) const {
    return min_of(row.position + 1, row.key_limit) / rows.ratio;
  }
};

/// Makes a group's key when its last token runs. A row of the input has a token's keys, and then any gates.
struct KeyPool {
  KeyPooling pooling = KeyPooling::Mean;
  const float* position_bias = nullptr;  // [ratio, width()]
  HeadTurn turn;                         // By the angles of the group's first token.
  PagedRows history;                     // The last tokens' inputs, and their angles. Unused with a ratio of 1.
  PooledKeys keys;

  SHARDWISE_SHARED bool overlaps() const { return pooling == KeyPooling::Overlapping; }
  SHARDWISE_SHARED int width() const { return (overlaps() ? 2 : 1) * keys.head_stride; }
  SHARDWISE_SHARED int inputs() const { return (pooling == KeyPooling::Mean ? 1 : 2) * width(); }
  int reach() const { return (overlaps() ? 2 : 1) * keys.rows.ratio; }
  size_t history_bytes(DType activations) const {
    return size_of(activations) * inputs() + 2 * sizeof(float) * turn.rotary_pairs;
  }
};

/// One row's part of a KeyPool.
template <class T, class Team>
struct KeyPooler {
  Team team;
  const Step& step;
  const KeyPool& pool;
  Rows in;
  int index;

  /// Returns whether the row ends a group. If so, `key` has that group's, and is still to be stored.
  SHARDWISE_SHARED bool run(float* key) const {
    const int ratio = pool.keys.rows.ratio;
    const int end = step.rows[index].position + 1;
    if (ratio > 1) remember();
    if (end % ratio != 0) return false;
    for (int d = team.worker(); d < pool.keys.head_stride; d += team.workers())
      key[d] = pool.pooling == KeyPooling::Mean ? mean({end - ratio, end}, d) : weighted({end - ratio, end}, d);
    const int first = row_at(step, index, end - ratio);
    pool.turn.template apply<T>(team, first >= 0 ? pool.turn.angles_of(first) : remembered_angles(end - ratio), key);
    return true;
  }

  SHARDWISE_SHARED T* remembered(int position) const { return pool.history.row<T>(step, step.rows[index], position); }
  SHARDWISE_SHARED float* remembered_angles(int position) const {
    return reinterpret_cast<float*>(remembered(position) + pool.inputs());
  }

  SHARDWISE_SHARED void remember() const {
    T* inputs = remembered(step.rows[index].position);
    float* angles = remembered_angles(step.rows[index].position);
    for (int i = team.worker(); i < pool.inputs(); i += team.workers()) inputs[i] = in.row<T>(index)[i];
    for (int i = team.worker(); i < 2 * pool.turn.rotary_pairs; i += team.workers())
      angles[i] = pool.turn.angles_of(index)[i];
  }

  /// Other teams of this step may not have remembered theirs yet.
  SHARDWISE_SHARED const T* inputs_at(int position) const {
    const int row = row_at(step, index, position);
    return row >= 0 ? in.row<T>(row) : remembered(position);
  }

  SHARDWISE_SHARED float mean(Range group, int d) const {
    float sum = 0;
    for (int position = group.begin; position < group.end; ++position)
      sum += static_cast<float>(inputs_at(position)[d]);
    return sum / static_cast<float>(group.size());
  }

  SHARDWISE_SHARED float weighted(Range group, int d) const {
    float largest = -FLT_MAX;
    float total = 0;
    float sum = 0;
    const int first = pool.overlaps() ? max_of(group.begin - group.size(), 0) : group.begin;
    for (int position = first; position < group.end; ++position) {
      const T* inputs = inputs_at(position);
      const int column = d + (pool.overlaps() && position >= group.begin ? pool.keys.head_stride : 0);
      const float gate = static_cast<float>(inputs[pool.width() + column]) +
                         pool.position_bias[position % group.size() * pool.width() + column];
      const float top = fmaxf(largest, gate);
      const float kept = expf(largest - top);
      const float weight = expf(gate - top);
      total = total * kept + weight;
      sum = sum * kept + weight * static_cast<float>(inputs[column]);
      largest = top;
    }
    return sum / total;
  }
};

/// Chooses each row's `top_k` best groups, by the sum over heads of weight * relu(query . key). Ties go to the
/// earliest.
struct KeyChoice {
  PooledKeys keys;  // Dense.
  int heads = 0;
  int top_k = 0;
  Rows queries;
  Rows weights;               // By head. If it is empty, all are 1.
  int32_t* chosen = nullptr;  // [rows, top_k], rising. A row that sees no more groups than that is left as it is.
};

/// The floats that hold scores while rows choose. Where that is not enough for all, rows take turns.
inline size_t score_floats(int rows, int pages, int ratio) {
  constexpr size_t kEnough = 32 << 20;
  const size_t of_row = ratio > 0 ? size_t{2} * pages * kPageTokens / ratio : 0;  // Graphs round contexts up.
  return min_of(of_row * rows, max_of(of_row, kEnough));
}

/// The keys that each row of a sparse layer attends to: its chosen groups, and then its latest tokens.
struct SparseKeys {
  /// One of them.
  struct Place {
    int index;  // A group's if it is pooled, and otherwise a token's position.
    bool is_pooled;
  };

  int ratio = 1;
  int top_k = 0;  // INT32_MAX takes all groups.
  const int32_t* chosen = nullptr;

  /// If the layer has these, a group counts as its key there, and the latest tokens are the layer's window. If not, it
  /// counts as its tokens, and the latest are those of no whole group.
  PooledKeys pooled;

  SHARDWISE_SHARED bool are_pooled() const { return pooled.head_stride > 0; }
  SHARDWISE_SHARED static int context_of(const BatchRow& row) { return min_of(row.position + 1, row.key_limit); }

  /// Whether attention is dense for rows that see no more than `context` tokens.
  SHARDWISE_SHARED bool are_all(int context) const { return context / ratio <= (are_pooled() ? 0 : top_k); }

  /// No row has more, up to that context.
  SHARDWISE_SHARED int most(const Attention& layer, int context) const {
    return of_groups(context) + (are_pooled() ? min_of(layer.window, context) : ratio - 1);
  }

  SHARDWISE_SHARED int count(const Attention& layer, const BatchRow& row) const {
    return of_groups(context_of(row)) + context_of(row) - first_latest(layer, row);
  }

  /// Key `key` of the step's row `index`. A launch that is stuck half-way may have chosen anything.
  SHARDWISE_SHARED Place place(const Attention& layer, const BatchRow& row, int index, int key) const {
    const int context = context_of(row);
    if (key >= of_groups(context)) return {first_latest(layer, row) + key - of_groups(context), false};
    const int groups = context / ratio;
    int group = are_pooled() ? key : key / ratio;
    if (groups > top_k) group = min_of(max_of(chosen[ptrdiff_t{index} * top_k + group], 0), groups - 1);
    return are_pooled() ? Place{group, true} : Place{group * ratio + key % ratio, false};
  }

 private:
  SHARDWISE_SHARED int of_groups(int context) const {
    return min_of(context / ratio, top_k) * (are_pooled() ? 1 : ratio);
  }
  SHARDWISE_SHARED int first_latest(const Attention& layer, const BatchRow& row) const {
    return are_pooled() ? layer.first_visible(context_of(row) - 1) : context_of(row) / ratio * ratio;
  }
};

}  // namespace shardwise
