#include <algorithm>
#include <cstring>
#include <map>
#include <numeric>

#include "harness.hpp"

namespace shardwise::op_tests {
namespace {

/// Where each sequence's steps end. A sequence with fewer steps stops early.
using Schedule = std::vector<std::vector<int>>;

// Runs that start, end and follow each other on both sides of a chunk of 64 and of a convolution's taps.
const Schedule kMixedSteps{{1, 2, 3, 4, 5, 6}, {2, 3, 5, 70, 71, 135}, {64, 65, 66, 195}, {1, 18}};
const Schedule kWholeRuns{{6}, {135}, {195}, {18}};

/// Multiples of 1/16 from -2 to 2, which every type holds.
Values coarse_values(int seed, int rows, int width) {
  return {rows, width, [&](int row, int i) { return pick(65, seed, row, i) / 16.0F - 2; }};
}

double silu(double x) { return x / (1 + std::exp(-x)); }

struct ConvolutionValues {
  Values weights;
  Values bias;

  explicit ConvolutionValues(int channels)
      : weights(channels, kTaps, [](int channel, int tap) { return pick(17, 31, channel, tap) / 16.0F - 0.5F; }),
        bias(1, channels, [](int, int channel) { return pick(9, 32, 0, channel) / 8.0F - 0.5F; }) {}

  Convolution upload(Device& device) const { return {device.array(weights.cells), device.array(bias.cells)}; }

  double at(int position, int channel, FunctionRef<double(int position)> input) const {
    double sum = bias[0][channel];
    for (int back = 0; back < kTaps && back <= position; ++back)
      sum += weights[channel][kTaps - 1 - back] * input(position - back);
    return sum;
  }
};

/// Runs sequences through an operation, step by step, from state that is full of NaN as a new page may be.
class Stepper {
 public:
  using Operation = FunctionRef<void(const Step&, Rows in, Rows out)>;

  /// The block's slots come after another's, and two fill a page.
  static StatePlace place(size_t slot_bytes, int logged) {
    return {.first_slot = 1, .slots_per_page = 2, .slot_bytes = round_up<size_t>(slot_bytes, 256), .logged = logged};
  }

  Stepper(Device& device, const std::vector<Values>& inputs, const StatePlace& place, int slots, int width,
          bool spares_lone_tokens = false)
      : device_(device),
        inputs_(inputs),
        width_(width),
        logged_(place.logged),
        spares_lone_tokens_(spares_lone_tokens),
        pages_each_(ceil_div(1 + slots, 2)) {
    const int count = pages_each_ * static_cast<int>(inputs.size());
    const Rows memory = device.output(DType::Float32, count, static_cast<int>(2 * place.slot_bytes / sizeof(float)), 0);
    for (int page = count - 1; page >= 0; --page) pages_.push_back(memory.at(page, 0));
  }

  /// Each sequence's outputs. A step of decode rows alone first runs on wrong inputs, as a stuck launch does.
  /// Every run that the log can hold decodes, and is followed by wrong drafts until it fills that.
  std::vector<Values> run(const Schedule& schedule, Operation operation) const {
    std::vector<Values> outputs(schedule.size(), Values(0, width_));
    for (size_t step = 0; step < std::ranges::max(schedule, {}, &std::vector<int>::size).size(); ++step) {
      std::vector<int> members;
      for (int index = 0; index < std::ssize(schedule); ++index) {
        if (step < schedule[index].size()) members.push_back(index);
      }
      const auto positions = [&](int index) {
        return Range{step > 0 ? schedule[index][step - 1] : 0, schedule[index][step]};
      };
      const auto prompts = std::ranges::stable_partition(members, [&](int index) { return decodes(positions(index)); });
      launch({members.begin(), prompts.begin()}, positions, operation, true);
      const Values found = launch(members, positions, operation, false);
      const float* next = found.cells.data();
      for (const int index : members) {
        const ptrdiff_t count = ptrdiff_t{positions(index).size()} * width_;
        outputs[index].rows += positions(index).size();
        outputs[index].cells.insert(outputs[index].cells.end(), next, next + count);
        next += ptrdiff_t{rows_of(positions(index))} * width_;
      }
    }
    return outputs;
  }

 private:
  bool decodes(Range positions) const { return positions.size() <= logged_; }
  int rows_of(Range positions) const {
    return spares_lone_tokens_ && positions.size() == 1 ? 1 : std::max(positions.size(), logged_);
  }

  Values launch(std::span<const int> members, FunctionRef<Range(int)> positions, Operation operation,
                bool is_spoilt) const {
    if (members.empty()) return {};
    std::vector<Run> runs;
    Values in(0, inputs_.front().columns);
    for (const int index : members) {
      Run& run = runs.emplace_back(Run{.positions = positions(index), .pages = std::vector<int32_t>(pages_each_)});
      std::iota(run.pages.begin(), run.pages.end(), index * pages_each_);
      in.cells.insert(in.cells.end(), inputs_[index][run.positions.begin], inputs_[index][run.positions.end]);
      run.has_drafts = decodes(run.positions);
      run.positions.end = run.positions.begin + rows_of(run.positions);
      in.rows += run.positions.size();
      in.cells.resize(size_t{1} * in.rows * in.columns, NAN);
    }
    if (is_spoilt) std::ranges::fill(in.cells, NAN);
    const Device::Scope scope(device_);
    const Rows given = device_.input(device_.activations(), in);
    const Rows out = device_.output(device_.activations(), in.rows, width_);
    device_.run(make_batch(runs), [&](const Step& step) { operation(step, given, out); }, pages_);
    return device_.read(out);
  }

  Device& device_;
  const std::vector<Values>& inputs_;
  int width_;
  int logged_;
  bool spares_lone_tokens_;  // They get no drafts.
  int pages_each_;
  std::vector<std::byte*> pages_;
};

void check_short_convolution(Device& device, int logged) {
  constexpr int kChannels = 144;  // Three slots, and two blocks of a GPU.
  const ConvolutionValues convolution(kChannels);
  const DType dtype = device.activations();
  std::vector<Values> inputs;
  for (const auto& ends : kMixedSteps) inputs.push_back(coarse_values(ends.back(), ends.back(), 3 * kChannels));
  const ShortConv layer{convolution.upload(device),
                        Stepper::place(size_of(dtype) * (kTaps - 1 + logged) * kConvChannels, logged)};
  const auto found =
      Stepper(device, inputs, layer.state, 3, kChannels).run(kMixedSteps, [&](const Step& step, Rows in, Rows out) {
        device.backend().short_conv(step, layer, in, out);
      });
  for (size_t index = 0; index < inputs.size(); ++index) {
    const Values& x = inputs[index];
    expect_close("convolution", found[index], [&](int row, int i) {  // Float32 holds all of these sums.
      const auto gated = [&](int position) { return round_to(dtype, x[position][i] * x[position][kChannels + i]); };
      return stored_as(dtype, {convolution.at(row, i, gated) * x[row][2 * kChannels + i]});
    });
  }
}

OP_TEST(a_short_convolution_goes_on_from_step_to_step_and_forgets_rejected_drafts) {
  for (const int logged : {1, kMaxLoggedTokens}) check_short_convolution(device, logged);
}

/// A scan's inputs and answers, which all targets share.
class ScanProblem {
 public:
  explicit ScanProblem(const Scan& shape)
      : layer_(shape), convolution_(shape.gate_column(0)), norm_weights_(coarse_values(33, 1, width())) {
    layer_.norm = {.kind = NormKind::Rms, .epsilon = 1e-3F, .width = layer_.normed_together() * layer_.value_stride};
    for (int head = 0; head < layer_.heads.size(); ++head) {  // From memories of hundreds of tokens to none.
      log_rates_.push_back(static_cast<float>(head % 4 * 3 - 6));
      for (int i = 0; i < layer_.steps_each(); ++i) by_head_.push_back(static_cast<float>((head + i) % 3) / 2 - 0.75F);
    }
    for (const auto& ends : kWholeRuns) {
      const Values& in = inputs_.emplace_back(
          coarse_values(ends.back(), ends.back(), padded(layer_.strength_column(layer_.heads.size()))));
      Grid<double> out(in.rows, width());
      for (int head = 0; head < layer_.heads.size(); ++head) scan(in, head, out);
      finish(in, out);
    }
  }

  void check(Device& device, int logged) const {
    const Device::Scope scope(device);
    const Scan layer = upload(device, logged);
    const Stepper stepper(device, inputs_, layer.state, layer.heads.size(), width());
    const auto operation = [&](const Step& step, Rows in, Rows out) { device.backend().scan(step, layer, in, out); };
    const std::vector<Values> mixed = stepper.run(kMixedSteps, operation);
    const std::vector<Values> whole = stepper.run(kWholeRuns, operation);

    // A worst-case bound would grow with each token, though the recurrence forgets. So this one is statistical. Chunks
    // round six operands on the way to an output: queries, keys, values, the state, and two products of those. In
    // float32, a state that remembers 200 tokens gathers about the root of 200 times six roundings instead. The
    // largest of 100,000 errors lies within five deviations.
    const bool takes_chunks =
        device.activations() != DType::Float32 && !device.target().reproducible && !layer.decays_by_channel;
    const double rounding =
        5 * (std::sqrt(200 * 6) * kUlp + std::sqrt(takes_chunks ? 6 : 1) * unit_roundoff(device.activations()));
    for (size_t index = 0; index < inputs_.size(); ++index) {
      const auto answer = [&](int row, int column) {
        const Answer& own = answers_[index][row][column];
        return stored_as(device.activations(), {own.value, rounding * own.scale});
      };
      expect_close("mixed steps", mixed[index], answer);
      expect_close("one run", whole[index], answer);
      if (!takes_chunks) expect_equal("the bits of one run", mixed[index], whole[index]);
    }
  }

  /// With more heads in a step than a GPU's multiprocessors hold at once, those stream the state.
  void check_many_sequences(Device& device, int logged) const {
    const Device::Scope scope(device);
    const Scan layer = upload(device, logged);
    const std::vector<Values> inputs(ceil_div(300, layer.heads.size()), inputs_.front());
    const Stepper stepper(device, inputs, layer.state, layer.heads.size(), width(), true);
    const auto operation = [&](const Step& step, Rows in, Rows out) { device.backend().scan(step, layer, in, out); };
    const std::vector<int> ends{1, 4, 5, 6};
    const Values alone = stepper.run({ends}, operation).front();
    for (const Values& found : stepper.run(Schedule(inputs.size(), ends), operation))
      expect_equal("the bits of a lone sequence", found, alone);
  }

 private:
  Scan upload(Device& device, int logged) const {
    Scan layer = layer_;
    layer.convolution = convolution_.upload(device);
    layer.log_rates = device.array(log_rates_);
    layer.step_biases = layer.skips = device.array(by_head_);
    layer.norm.weight = device.vector(norm_weights_);
    layer.state.logged = logged;
    layer.state = Stepper::place(layer.slot_bytes(device.activations()), logged);
    return layer;
  }

  struct Answer {
    double value;
    double scale;  // How far it moves if the scan's result is off by its own size, or by its head's usual one.
  };

  int width() const { return layer_.heads.size() * layer_.value_stride; }

  std::vector<double> convolved(const Values& in, int position, int column, int count, double length) const {
    std::vector<double> values(count);
    for (int i = 0; i < count; ++i)
      values[i] = silu(convolution_.at(position, column + i, [&](int own) { return in[own][column + i]; }));
    const double scale = length / std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 1e-6));
    for (double& value : values) value *= length > 0 ? scale : 1;
    return values;
  }

  void scan(const Values& in, int head, Grid<double>& out) const {
    const bool is_delta = layer_.is_delta();
    const int key_head = (layer_.heads.begin + head) / layer_.group - layer_.key_heads.begin;
    const int keys = layer_.key_stride;
    Grid<double> state(layer_.value_stride, keys);
    for (int row = 0; row < in.rows; ++row) {
      const auto query = convolved(in, row, layer_.query_column(key_head), keys, is_delta ? layer_.query_scale : 0);
      const auto key = convolved(in, row, layer_.key_column(key_head), keys, is_delta ? 1 : 0);
      const auto value = convolved(in, row, layer_.value_column(head), layer_.value_stride, 0);
      const auto step = [&](int k) {
        const int each = layer_.steps_each();
        const double input = 1.0 * in[row][layer_.step_column(head) + k % each] + by_head_[head * each + k % each];
        return std::clamp<double>(std::log1p(std::exp(input)), layer_.min_step, layer_.max_step);
      };
      for (int k = 0; k < keys; ++k) {
        const double decay = std::exp(-std::exp(1.0 * log_rates_[head]) * step(k));
        for (int v = 0; v < layer_.value_stride; ++v) state[v][k] *= decay;
      }
      const double strength = 1 / (1 + std::exp(-1.0 * in[row][layer_.strength_column(head)]));
      for (int v = 0; v < layer_.value_stride; ++v) {
        const double known = std::inner_product(key.begin(), key.end(), state[v], 0.0);
        const double delta = is_delta ? strength * (value[v] - known) : step(0) * value[v];
        for (int k = 0; k < keys; ++k) state[v][k] += key[k] * delta;
        out[row][head * layer_.value_stride + v] =
            std::inner_product(query.begin(), query.end(), state[v], is_delta ? 0 : by_head_[head] * value[v]);
      }
    }
  }

  void finish(const Values& in, const Grid<double>& out) {
    const int together = layer_.norm.width;
    std::vector<double> usual(layer_.heads.size());
    for (size_t i = 0; i < out.cells.size(); ++i)
      usual[i % width() / layer_.value_stride] += out.cells[i] * out.cells[i];
    for (double& size : usual) size = std::sqrt(size / out.rows / layer_.value_stride);
    Grid<Answer>& answers = answers_.emplace_back(in.rows, width());
    for (int group = 0; group < in.rows * width() / together; ++group) {
      const int row = group * together / width();
      const int first = group * together % width();
      const auto gate = [&](int i) {
        const double input = in[row][layer_.gate_column(0) + i];
        return layer_.sigmoid_gate ? 1 / (1 + std::exp(-input)) : silu(input);
      };
      double squares = 0;
      for (int i = first; i < first + together; ++i)
        squares += std::pow(out[row][i] * (layer_.is_delta() ? 1 : gate(i)), 2);
      for (int i = first; i < first + together; ++i) {
        const double factor = gate(i) * norm_weights_[0][layer_.is_delta() ? i - first : i] /
                              std::sqrt(squares / together + layer_.norm.epsilon);
        answers[row][i] = {out[row][i] * factor,
                           (std::abs(out[row][i]) + usual[i / layer_.value_stride]) * std::abs(factor)};
      }
    }
  }

  Scan layer_;
  ConvolutionValues convolution_;
  Values norm_weights_;
  std::vector<float> log_rates_;
  std::vector<float> by_head_;
  std::vector<Values> inputs_;
  std::vector<Grid<Answer>> answers_;
};

void check_scan(Device& device, Scan shape) {
  static std::map<std::string, ScanProblem> solved;
  const std::string name = str_cat(shape.is_delta() ? "delta rule, " : "Mamba2, ", shape.key_stride, " x ",
                                   shape.value_stride, shape.decays_by_channel ? ", by channel" : "");
  SCOPED_TRACE(name);
  shape.key_heads = {shape.heads.begin / shape.group, ceil_div(shape.heads.end, shape.group)};
  const ScanProblem& problem = solved.try_emplace(name, shape).first->second;
  for (const int logged : {1, kMaxLoggedTokens}) {
    problem.check(device, logged);
    if (device.target().on_gpu) problem.check_many_sequences(device, logged);
  }
}

// A GPU thread holds 8 or 16 rows of the state. Chunks take keys of up to 128 or 256, and values in slices of 64.
OP_TEST(the_delta_rule_is_right_in_steps_and_in_chunks) {
  check_scan(device, {.heads = {1, 6}, .group = 2, .key_stride = 16, .value_stride = 48, .query_scale = 0.25F});
  check_scan(device, {.heads = {0, 2}, .group = 2, .key_stride = 128, .value_stride = 128});
  check_scan(device, {.heads = {0, 1}, .key_stride = 48, .value_stride = 208});
}

OP_TEST(each_channel_of_a_key_may_decay_at_its_own_rate) {
  for (const int size : {16, 128})
    check_scan(
        device,
        {.heads = {1, 3}, .key_stride = size, .value_stride = size, .decays_by_channel = true, .sigmoid_gate = true});
}

OP_TEST(mamba2_is_right_in_steps_and_in_chunks) {
  constexpr ScanRule kRule = ScanRule::Mamba2;
  check_scan(device, {.rule = kRule,
                      .heads = {3, 9},
                      .group = 3,
                      .key_stride = 32,
                      .value_stride = 16,
                      .min_step = 0.25F,
                      .max_step = 1.5F});
  check_scan(device, {.rule = kRule, .heads = {0, 2}, .group = 2, .key_stride = 128, .value_stride = 64});
  check_scan(device, {.rule = kRule, .heads = {0, 1}, .key_stride = 256, .value_stride = 64});
}

}  // namespace
}  // namespace shardwise::op_tests
