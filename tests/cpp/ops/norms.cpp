#include "norms.hpp"

namespace shardwise::op_tests {

ReferenceNorm::ReferenceNorm(DType dtype, std::optional<NormOptions> options, int width, int seed) {
  if (!options) return;
  norm_ = {.kind = options->kind,
           .epsilon = 0.01F,  // Large enough to show.
           .width = width,
           .replaces_residual = options->replaces_residual,
           .offset = options->offset};
  weight_ = random_values(dtype, seed, 1, width);
  if (options->biased) bias_ = random_values(dtype, seed + 1, 1, width);
}

Norm ReferenceNorm::upload(Device& device) const {
  Norm norm = norm_;
  norm.weight = device.vector(weight_);
  norm.bias = device.vector(bias_);
  return norm;
}

void ReferenceNorm::apply(Bounded* row) const {
  if (weight_.rows == 0) return;
  const int chain = norm_.width / 4 + 16;  // Every kernel sums in four lanes or more, and then joins those.
  const Bounded share = stored_as(DType::Float32, {1.0 / norm_.width});
  Sum values;
  for (int i = 0; i < norm_.width; ++i) values.add(row[i]);
  const Bounded mean = norm_.kind == NormKind::Layer ? values.total(chain) * share : Bounded{};
  Sum squares;
  for (int i = 0; i < norm_.width; ++i) {
    row[i] = row[i] - mean;
    squares.add(row[i] * row[i]);
  }
  const Bounded variance = squares.total(chain) * share + Bounded{norm_.epsilon};
  const double scale = 1 / std::sqrt(variance.value);
  const double scale_error = (1 + 2 * kUlp) / std::sqrt(variance.value - variance.error) - scale;  // rsqrtf has 2 ulp.
  for (int i = 0; i < norm_.width; ++i) {
    row[i] = row[i] * Bounded{scale, scale_error} * (Bounded{weight_[0][i]} + Bounded{norm_.offset}) +
             Bounded{bias_.rows > 0 ? bias_[0][i] : 0};
  }
}

Values lopsided_values(DType dtype, int seed, int rows, int width) {
  Values values = random_values(dtype, seed, rows, width);
  for (int row = 0; row < rows; ++row) {
    for (int i = 0; i < width; ++i)
      values[row][i] = round_to(dtype, values[row][i] + (i + 1 < width ? 0.5 : std::sqrt(width) / 2));
  }
  return values;
}

}  // namespace shardwise::op_tests
