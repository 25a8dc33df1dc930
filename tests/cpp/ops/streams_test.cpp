#include "norms.hpp"

namespace shardwise::op_tests {
namespace {

/// The sigmoid's slope is at most a quarter, and a GPU's fast one is within 8 ulp of 1.
Bounded sigmoid_of(Bounded x) { return {1 / (1 + std::exp(-x.value)), x.error / 4 + 8 * kUlp}; }

struct GateCase {
  int rows = 1;
  int streams = 4;
  int width = 0;
  int rank = 0;
  bool gives_weights = true;
};

/// A dense matrix as a GPU holds it.
class GateMatrix {
 public:
  GateMatrix(Device& device, int seed, int outputs, int inputs)
      : values_(random_values(device.activations(), seed, outputs, inputs)) {
    const int exponent = std::ilogb(inputs) / 2 - 3;  // So that the gates are neither open nor shut.
    for (float& value : values_.cells) value = round_to(device.activations(), std::ldexp(value, -exponent));
    layer.weight = {device.input(device.activations(), values_, 0).data, device.activations(), outputs, inputs};
  }

  Bounded product(int output, const Bounded* inputs) const {
    constexpr int kChain = 80;  // A lane has at most 64 terms, and lanes, warps and slices add the rest.
    Sum sum;
    for (int i = 0; i < values_.columns; ++i) sum.add(inputs[i] * Bounded{values_[output][i]});
    return sum.total(kChain);
  }

  Linear layer;

 private:
  Values values_;
};

/// Norms each stream of a row in place.
void norm_streams(const StreamWrite& job, const Values& weights, Bounded* row) {
  for (int first = 0; first < weights.columns; first += job.width()) {
    double squares = 0;
    for (int i = first; i < first + job.width(); ++i) squares += row[i].value * row[i].value;
    const double scale = job.scale / std::sqrt(squares / job.width() + job.norm.epsilon);
    for (int i = first; i < first + job.width(); ++i)
      row[i] = row[i] * Bounded{scale, 32 * kUlp * scale} * (Bounded{weights[0][i]} + Bounded{job.norm.offset});
  }
}

void check_gate(Device& device, const GateCase& given) {
  SCOPED_TRACE(str_cat(given.rows, " rows of ", given.streams, " x ", given.width, " at rank ", given.rank));
  const Device::Scope scope(device);
  const int all = given.streams * given.width;
  const Values from = random_values(DType::Float32, 1, given.rows, all);
  const Values branch = random_values(DType::Float32, 2, given.rows, given.width);
  const Values logits = random_values(DType::Float32, 3, given.rows, given.streams);
  const Values norm = random_values(device.activations(), 4, 1, all);
  const GateMatrix down(device, 5, given.rank, all);
  const GateMatrix write(device, 6, given.streams, all);
  const GateMatrix up(device, 7, all, given.rank);
  const StreamGate job{
      .streams = {.streams = given.streams,
                  .from = device.input(DType::Float32, from),
                  .branch = device.input(DType::Float32, branch),
                  .weights = device.input(DType::Float32, logits),
                  .to = device.output(DType::Float32, given.rows, all),
                  .norm = {.weight = device.vector(norm),
                           .kind = NormKind::Rms,
                           .epsilon = 1e-3F,
                           .width = given.width,
                           .offset = 1},
                  .scale = 1 / static_cast<float>(given.streams)},
      .down = down.layer,
      .write = write.layer,
      .up = up.layer,
      .weights = given.gives_weights ? device.output(DType::Float32, given.rows, given.streams) : Rows{},
      .out = device.output(device.activations(), given.rows, given.width)};
  device.run(make_batch({{{0, given.rows}}}), [&](const Step&) { ASSERT_TRUE(device.backend().gate_streams(job)); });

  Expected streams(given.rows, all, [&](int row, int i) {
    return Bounded{from[row][i]} +
           Bounded{2} * sigmoid_of({logits[row][i / given.width]}) * Bounded{branch[row][i % given.width]};
  });
  expect_stored("the streams", device, job.streams.to, streams);
  for (int row = 0; row < given.rows; ++row) norm_streams(job.streams, norm, streams[row]);
  if (given.gives_weights)
    expect_stored("the weights", device, job.weights,
                  {given.rows, given.streams, [&](int row, int s) { return write.product(s, streams[row]); }});
  const Expected narrow(given.rows, given.rank, [&](int row, int i) {
    const Bounded sum = down.product(i, streams[row]);
    return sum * sigmoid_of(sum);
  });
  expect_stored("the input", device, job.out, {given.rows, given.width, [&](int row, int column) {
                                                 Sum sum;
                                                 for (int i = column; i < all; i += given.width)
                                                   sum.add(sigmoid_of(up.product(i, narrow[row])) * streams[row][i]);
                                                 return sum.total();
                                               }});
}

// Its blocks take slices of 2,048 columns. It has kernels for one row and for four, and for ranks up to 320 and beyond.
OP_TEST(a_gpu_gates_the_streams_of_few_rows_at_once) {
  if (!device.target().on_gpu || device.activations() == DType::Float32 || device.target().reproducible) return;
  check_gate(device, {.width = 2048, .rank = 320});
  check_gate(device, {.rows = 4, .streams = 3, .width = 48, .rank = 32});
  check_gate(device, {.rows = 3, .streams = 2, .width = 2064, .rank = 496});
  check_gate(device, {.rows = 2, .width = 256, .rank = 336, .gives_weights = false});
}

}  // namespace
}  // namespace shardwise::op_tests
