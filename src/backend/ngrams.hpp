#pragma once

// The arguments of the operations on embeddings of hashed n-grams. See NgramSpec.

#include "backend/paged_rows.hpp"
#include "backend/recurrent.hpp"
#include "backend/row_team.hpp"

namespace shardwise {

inline constexpr int kMaxNgram = 8;
inline constexpr int kMaxNgramHeads = 64;

/// A rank's rows of the table. Each head hashes the last tokens into a part of its own.
struct NgramTable {
  Matrix weight;  // Row by row, and perhaps in the host's memory.
  Range ids;
  int longest = 0;  // Tokens.
  int heads = 0;    // As many for each length from 2 on.
  int32_t separator = 0;
  int64_t multipliers[kMaxNgram] = {};
  int32_t starts[kMaxNgramHeads + 1] = {};
  PagedRows tokens;

  SHARDWISE_SHARED void remember(const Step& step, int index) const {
    *tokens.row<int32_t>(step, step.rows[index], step.rows[index].position) = step.rows[index].token;
  }

  /// The row for one head of the step's row `index`, or null if another rank holds it.
  SHARDWISE_SHARED const std::byte* row_for(const Step& step, int index, int head) const {
    const BatchRow& row = step.rows[index];
    auto hash = static_cast<uint64_t>(row.token) * multipliers[0];
    bool has_ended = false;
    for (int back = 1; back < 2 + head / (heads / (longest - 1)); ++back) {
      const int position = row.position - back;
      int32_t token = separator;
      if (!has_ended && position >= 0) {
        const int earlier = row_at(step, index, position);
        token = earlier >= 0 ? step.rows[earlier].token : *tokens.row<int32_t>(step, row, position);
      }
      has_ended = token == separator;
      hash ^= static_cast<uint64_t>(token) * multipliers[back];
    }
    const int id = starts[head] + static_cast<int>(hash % (starts[head + 1] - starts[head]));
    return ids.contains(id) ? weight.data + weight.row_bytes() * (id - ids.begin) : nullptr;
  }
};

/// Adds an n-gram's value to each stream as far as its key matches that, and then a convolution of those additions.
struct NgramInjection {
  int streams = 1;
  Norm key_norm;  // Each of the three covers one stream, and its weights all.
  Norm query_norm;
  Norm conv_norm;
  Convolution convolution;
  int taps = 0;
  int dilation = 1;
  PagedRows history;  // The convolution's inputs.
  Rows projected;     // A key for each stream, and then the value.
  Rows residual;

  SHARDWISE_SHARED int width() const { return residual.width / streams; }

  template <class T, class Team>
  SHARDWISE_SHARED void add_value(Team team, const Step& step, int row, int stream) const {
    constexpr float kLeastMatch = 1e-6F;
    const int first = stream * width();
    float* own = residual.row<float>(row) + first;
    const T* key = projected.row<T>(row) + first;
    const T* value = projected.row<T>(row) + residual.width;
    T* kept = history.row<T>(step, step.rows[row], step.rows[row].position) + first;
    float match = 0;
    float squares[3] = {};  // Of the key, the stream and the value.
    for (int i = team.worker(); i < width(); i += team.workers()) {
      const float each[] = {static_cast<float>(key[i]), own[i], static_cast<float>(value[i])};
      match += each[0] * norm_weight<T>(key_norm, first + i) * each[1] * norm_weight<T>(query_norm, first + i);
      for (int j = 0; j < 3; ++j) squares[j] += each[j] * each[j];
    }
    match = team.sum(match) / sqrtf(static_cast<float>(width()));
    match *= rms_scale(key_norm, team.sum(squares[0]));
    match *= rms_scale(query_norm, team.sum(squares[1]));
    const float size = fabsf(match) < kLeastMatch ? kLeastMatch : fabsf(match);
    const float gate = logistic(match == 0 ? 0 : copysignf(sqrtf(size), match));
    const float scale = rms_scale(conv_norm, gate * gate * team.sum(squares[2]));
    for (int i = team.worker(); i < width(); i += team.workers()) {
      const float gated = gate * static_cast<float>(value[i]);
      own[i] += gated;
      kept[i] = T(gated * scale * norm_weight<T>(conv_norm, first + i));
    }
  }

  /// Once all of the step's rows have added their values.
  template <class T, class Team>
  SHARDWISE_SHARED void add_convolution(Team team, const Step& step, int row, int stream) const {
    const T* inputs[kTaps] = {};
    for (int back = 0; back < kTaps; ++back) {
      const int position = step.rows[row].position - back * dilation;
      if (back < taps && position >= 0) inputs[kTaps - 1 - back] = history.row<T>(step, step.rows[row], position);
    }
    for (ptrdiff_t i = stream * width() + team.worker(); i < ptrdiff_t{stream + 1} * width(); i += team.workers()) {
      float sum = 0;
      for (int tap = 0; tap < kTaps; ++tap) {
        if (inputs[tap] != nullptr) sum += convolution.weights[i * kTaps + tap] * static_cast<float>(inputs[tap][i]);
      }
      residual.row<float>(row)[i] += sum * logistic(sum);
    }
  }
};

}  // namespace shardwise
