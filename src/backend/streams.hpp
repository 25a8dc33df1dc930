#pragma once

// The arguments of the operations on a residual of several streams. A row of float32 has them side by side.

#include "backend/row_team.hpp"

namespace shardwise {

inline constexpr int kMaxStreams = 8;

/// Adds a block's output to the streams, and may norm them for the next mixer.
///
///   to[s] = write weight[s] * branch + from[s], or with `mixes` + the sum over j of mixing[j][s] * from[j]
struct StreamWrite {
  int streams = 1;
  Rows from;           // If it is empty, the streams start.
  Rows branch;         // float32. It may be empty.
  Rows weights;        // float32 logits, of which a weight is twice the sigmoid. If it is empty, all weights are 1.
  bool mixes = false;  // A row of `weights` goes on with the mixing matrix.
  Rows to;             // It may be `from` only if it neither mixes nor is part of a StreamGate.

  Norm norm;  // Of each stream, or of all together, as its width says. Its weights span all.
  float scale = 1;
  Rows normed;  // Unless it is empty, it gets scale * norm(to).

  SHARDWISE_SHARED int width() const { return to.width / streams; }
  SHARDWISE_SHARED float weight(int row, int stream) const {
    return weights.empty() ? 1 : 2 * logistic(weights.row<float>(row)[stream]);
  }
  SHARDWISE_SHARED float mixing(int row, int of, int stream) const {
    return weights.row<float>(row)[streams + of * streams + stream];
  }
};

/// A StreamWrite that norms each stream, and the low-rank gate that then gives a block its input:
///
///   out = the sum over s of sigmoid(up(silu(down(normed))))[s] * normed[s];  weights = write(normed)
struct StreamGate {
  StreamWrite streams;
  Linear down;
  Linear write;  // The last gate has none.
  Linear up;
  Rows weights;
  Rows out;
};

/// Manifold-constrained hyper-connections. A row of `logits` has those for reading each stream, and unless `weights` is
/// empty, then those for writing and those of the mixing matrix.
struct StreamCollapse {
  int streams = 1;
  int iterations = 0;  // Of Sinkhorn's, which make the matrix doubly stochastic.
  float epsilon = 0;
  const float* biases = nullptr;  // By logit.
  const float* scales = nullptr;  // One for each of the three kinds.
  Norm norm;
  Rows from;
  Rows logits;
  Rows weights;  // As StreamWrite takes them.
  Rows out;      // norm(the streams' weighted sum)

  SHARDWISE_SHARED float logit(int row, int index) const {
    return logits.row<float>(row)[index] * scales[min_of(index / streams, 2)] + biases[index];
  }

  /// `reads` has room for kMaxStreams, which the team shares.
  template <class T, class Team>
  SHARDWISE_SHARED void write_out(Team team, int row, float* reads) const {
    for (int s = team.worker(); s < streams; s += team.workers()) reads[s] = logistic(logit(row, s)) + epsilon;
    team.sync();
    const auto collapsed = [&](int column) {
      float sum = 0;
      for (int s = 0; s < streams; ++s) sum += reads[s] * from.row<float>(row)[s * out.width + column];
      return sum;
    };
    const float scale = rms_scale(team, norm, collapsed);
    for (int i = team.worker(); i < out.width; i += team.workers())
      out.row<T>(row)[i] = T(collapsed(i) * scale * norm_weight<T>(norm, i));
  }
};

}  // namespace shardwise
