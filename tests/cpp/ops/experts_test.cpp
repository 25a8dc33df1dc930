#include <algorithm>
#include <numeric>

#include "products.hpp"

namespace shardwise::op_tests {
namespace {

struct RoutingCase {
  int tokens;
  int experts;
  int top_k;
  bool normalizes;
};

// A GPU gives these tiles of 1, 7, 8, 16, 8, 32, 64 and 128 rows. In the last, one expert fills two tiles of the CPU's.
constexpr RoutingCase kRoutingCases[] = {{1, 8, 2, true},    {7, 40, 3, false}, {12, 64, 8, true},  {16, 4, 2, false},
                                         {40, 40, 3, false}, {70, 8, 2, true},  {100, 5, 2, false}, {270, 4, 2, true}};

/// Tokens that were routed, and the device's choices for them, by pick.
class Routed {
 public:
  /// The logits are full of ties. Every token chooses expert 2, and none chooses expert 1.
  Routed(Device& device, const RoutingCase& routing, const Values& tokens)
      : device_(device),
        case_(routing),
        picks_(routing.tokens * routing.top_k),
        logits_(routing.tokens, routing.experts,
                [](int token, int expert) {
                  return expert == 1 ? -9 : expert == 2 ? 2.0F : pick(13, 9, token, expert) / 2.0F - 4.5F;
                }),
        choices_{.top_k = routing.top_k,
                 .experts = device.array(std::vector(picks_, -1)),
                 .slots = device.array(std::vector(picks_, -1)),
                 .weights = device.array(std::vector(picks_, NAN))},
        sorted_(device.output(device.activations(), picks_, tokens.columns)),
        tiles_(device.backend().route({.logits = device.input(DType::Float32, logits_),
                                       .normalizes = routing.normalizes,
                                       .choices = choices_,
                                       .tiles = device.array(std::vector<ExpertTile>(picks_))},
                                      device.input(device.activations(), tokens), sorted_)),
        experts_(device.read(choices_.experts, picks_)),
        slots_(device.read(choices_.slots, picks_)),
        weights_(device.read(choices_.weights, picks_)),
        pick_in_(picks_, -1) {
    for (int index = 0; index < picks_; ++index) pick_in_.at(slots_[index]) = index;
  }

  bool fills_every_slot() const { return std::ranges::count(pick_in_, -1) == 0; }

  void check_choices(const Values& tokens) const {
    for (int token = 0; token < case_.tokens; ++token) {
      std::vector<int> order(case_.experts);
      std::iota(order.begin(), order.end(), 0);
      const float* logits = logits_[token];
      std::ranges::stable_sort(order, [&](int a, int b) { return logits[a] > logits[b]; });
      double total = 0;
      for (int i = 0; i < (case_.normalizes ? case_.top_k : case_.experts); ++i)
        total += std::exp(logits[order[i]] + 0.0);
      for (int i = 0; i < case_.top_k; ++i) {
        ASSERT_EQ(experts_[token * case_.top_k + i], order[i]) << "token " << token;
        // The differences of logits are exact. That leaves two exponentials of 2 ulp, the additions and a division.
        const double weight = std::exp(logits[order[i]] + 0.0) / total;
        ASSERT_NEAR(weights_[token * case_.top_k + i], weight, (case_.experts + 5) * kUlp * weight)
            << "token " << token;
      }
    }
    expect_close("sorted rows", device_.read(sorted_),
                 [&](int slot, int column) { return Bounded{tokens[token_in(slot)][column]}; });
  }

  void check_product(const Product& product, int outputs) const {
    const Rows out = device_.output(device_.activations(), picks_, outputs);
    device_.backend().linear(sorted_, with_tiles(product), out);
    const Expected answers = product.answers(out.dtype);
    expect_close("product", device_.read(out), [&](int slot, int column) { return answer(answers, slot, column); });
  }

  /// Returns the parts, one below the other.
  Rows check_partials(const Product& product, const SumOrder& order) const {
    const Rows out = device_.output(DType::Float32, order.part_count * picks_, product.layer().outputs());
    device_.backend().linear_partials(sorted_, with_tiles(product), order, {out.rows(0, picks_), order.part_count});
    std::vector<Expected> answers(order.part_count);
    for (int part = 0; part < order.part_count; ++part) answers[part] = product.answers(order, part);
    expect_close("partial sums", device_.read(out),
                 [&](int row, int column) { return answer(answers[row / picks_], row % picks_, column); });
    return out;
  }

  void check_combination(Rows parts, bool weighs) const {
    const int count = parts.count / picks_;
    const int rows = weighs ? case_.tokens : picks_;
    const Values from = device_.read(parts);
    const Rows out = device_.output(DType::Float32, count * rows, parts.width);
    device_.backend().combine_experts(weighs ? choices_ : choices_.one_by_one(), {parts.rows(0, picks_), count},
                                      {out.rows(0, rows), count});
    expect_close(weighs ? "weighted sum" : "each choice", device_.read(out), [&](int row, int column) {
      const int first = row % rows * (weighs ? case_.top_k : 1);
      const auto result = [&](int i) { return Bounded{from[row / rows * picks_ + slots_[first + i]][column]}; };
      if (!weighs) return result(0);
      Sum sum;
      for (int i = 0; i < case_.top_k; ++i) sum.add(result(i) * Bounded{weights_[first + i]});
      return sum.total();
    });
  }

 private:
  int token_in(int slot) const { return pick_in_[slot] / case_.top_k; }

  Bounded answer(const Expected& answers, int slot, int column) const {
    return Product::answer(answers, token_in(slot), column, experts_[pick_in_[slot]]);
  }

  Linear with_tiles(const Product& product) const {
    Linear layer = product.layer();
    layer.tiles = tiles_;
    return layer;
  }

  Device& device_;
  RoutingCase case_;
  int picks_;
  Values logits_;
  Choices choices_;
  Rows sorted_;
  ExpertTiles tiles_;
  std::vector<int32_t> experts_;
  std::vector<int32_t> slots_;
  std::vector<float> weights_;
  std::vector<int> pick_in_;  // By slot.
};

void check_experts(Device& device, const RoutingCase& routing, WeightFormat format) {
  SCOPED_TRACE(str_cat(name_of(format), ", ", routing.tokens, " tokens, ", routing.experts, " experts"));
  constexpr int kInputs = 80;
  // Wide enough for blocked_gemm, and for several blocks of combine_experts.
  const int outputs = device.target().on_gpu && routing.experts <= 8 ? 1040 : 48;
  const Device::Scope scope(device);
  const Product up(device, format, Grain::Coarse, kInputs,
                   {.outputs = outputs, .activation = Activation::Silu, .gated = true, .experts = routing.experts});
  const Product down(device, format, Grain::Coarse, kInputs, {.outputs = outputs, .experts = routing.experts});
  const Values tokens = up.inputs(routing.tokens);
  const Routed routed(device, routing, tokens);
  ASSERT_TRUE(routed.fills_every_slot());
  routed.check_product(up, outputs);
  const std::vector<int> parts = takes_parts(device.target()) ? std::vector{2, 1} : std::vector{4};
  const Rows sums = routed.check_partials(down, make_order(kInputs, parts, false));
  if (format != WeightFormat::Dense) return;
  routed.check_choices(tokens);
  routed.check_combination(sums, true);
  routed.check_combination(sums, false);
}

OP_TEST(tokens_reach_their_experts_and_come_back_weighted) {
  for (const RoutingCase& routing : kRoutingCases) {
    for (const WeightFormat format : kFormats) check_experts(device, routing, format);
  }
}

}  // namespace
}  // namespace shardwise::op_tests
