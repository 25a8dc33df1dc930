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
  Router router;  // Any pointer stands for values that the test makes.
  enum class Extra : uint8_t { None, Shared, Biases } extra = Extra::None;
};

// A GPU gives these tiles of 1, 7, 8, 16, 8, 32, 64 and 128 rows. In the last, one expert fills two tiles of the CPU's.
constexpr RoutingCase kRoutingCases[] = {{1, 8, 2, true},    {7, 40, 3, false}, {12, 64, 8, true},  {16, 4, 2, false},
                                         {40, 40, 3, false}, {70, 8, 2, true},  {100, 5, 2, false}, {270, 4, 2, true}};

constexpr float kMade[1] = {};
constexpr RouterScore kSigmoid = RouterScore::Sigmoid;

// A GPU routes up to 8 tokens in one launch, and holds 4, 8, 16 or 128 experts a lane.
constexpr RoutingCase kRouterCases[] = {
    {1,
     256,
     8,
     true,
     {.score = kSigmoid, .choice_bias = kMade, .groups = 8, .top_groups = 4, .scale = 2.5F},
     RoutingCase::Extra::Shared},
    {9, 60, 5, false, {.score = kSigmoid, .choice_bias = kMade, .groups = 6, .top_groups = 2}},
    {8, 512, 22, true, {.score = kSigmoid, .choice_bias = kMade, .epsilon = 0.5F}},
    {3, 600, 40, true, {.logit_scale = 0.25F, .expert_scales = kMade}},
    {5, 16, 1, false, {.score = kSigmoid, .weighs_inputs = true}, RoutingCase::Extra::Shared},
    {20, 16, 2, false, {.score = kSigmoid, .weighs_inputs = true}},
    {2, 40, 3, false, {.gates_shared = true}, RoutingCase::Extra::Shared},
    {30, 40, 3, true, {.gates_shared = true}, RoutingCase::Extra::Shared},
    {4, 6, 4, true, {}, RoutingCase::Extra::Biases},
    {70, 6, 4, true, {}, RoutingCase::Extra::Biases}};

/// Tokens that were routed, and the device's choices for them, by pick.
class Routed {
 public:
  /// The logits are full of ties. Every token chooses expert 2, and none chooses expert 1.
  Routed(Device& device, const RoutingCase& routing, const Values& tokens)
      : device_(device),
        case_(routing),
        picks_(routing.tokens * routing.top_k),
        logits_(routing.tokens, routing.experts + 1,
                [](int token, int expert) {
                  return expert == 1 ? -9 : expert == 2 ? 2.0F : pick(13, 9, token, expert) / 2.0F - 4.5F;
                }),
        // Irrational steps, so that no two different preferences, or sums of two, lie within a rounding.
        by_expert_(1, routing.experts, [](int, int expert) { return std::sin(1.0F + static_cast<float>(expert)) / 4; }),
        choices_{.top_k = routing.top_k,
                 .experts = device.array(std::vector(picks_, -1)),
                 .slots = device.array(std::vector(picks_, -1)),
                 .weights = device.array(std::vector(picks_ + routing.tokens, NAN)),
                 .has_extra = routing.extra != RoutingCase::Extra::None},
        sorted_(device.output(device.activations(), picks_, tokens.columns)),
        tiles_(device.backend().route({.logits = device.input(DType::Float32, logits_).columns(0, routing.experts),
                                       .normalizes = routing.normalizes,
                                       .router = make_router(),
                                       .choices = choices_,
                                       .tiles = device.array(std::vector<ExpertTile>(picks_))},
                                      device.input(device.activations(), tokens), sorted_)),
        experts_(device.read(choices_.experts, picks_)),
        slots_(device.read(choices_.slots, picks_)),
        weights_(device.read(choices_.weights, routing.tokens * choices_.terms())),
        pick_in_(picks_, -1) {
    for (int index = 0; index < picks_; ++index) pick_in_.at(slots_[index]) = index;
  }

  bool fills_every_slot() const { return std::ranges::count(pick_in_, -1) == 0; }

  void check_choices(const Values& tokens) const {
    std::vector<Bounded> weights;
    for (int token = 0; token < case_.tokens; ++token) {
      const std::vector<int> order = favourites(token);
      for (int i = 0; i < case_.top_k; ++i) {
        ASSERT_EQ(experts_[token * case_.top_k + i], order[i]) << "token " << token;
        weights.push_back(weight_of(token, order, i));
        const Bounded weight = case_.router.weighs_inputs ? Bounded{1} : weights.back();
        ASSERT_NEAR(weights_[token * choices_.terms() + i], weight.value, weight.error) << "token " << token;
      }
      if (!choices_.has_extra) continue;
      const double gate = case_.router.gates_shared ? sigmoid(logits_[token][case_.experts]) : 1;
      ASSERT_NEAR(weights_[token * choices_.terms() + case_.top_k], gate, 4 * kUlp);
    }
    expect_close("sorted rows", device_.read(sorted_), [&](int slot, int column) {
      const Bounded own{tokens[token_in(slot)][column]};
      return case_.router.weighs_inputs ? stored_as(sorted_.dtype, own * weights[pick_in_[slot]]) : own;
    });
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

  void check_combination(Rows parts, bool apart) const {
    const int count = parts.count / picks_;
    const int terms = choices_.terms();
    const int rows = case_.tokens * (apart ? terms : 1);
    const Values from = device_.read(parts);
    const Values shared = random_values(DType::Float32, 21, count * case_.tokens, parts.width);
    const Values biases = random_values(device_.activations(), 22, case_.experts, parts.width);
    ExpertResults results{.routed = {parts.rows(0, picks_), count}, .dtype = device_.activations()};
    if (case_.extra == RoutingCase::Extra::Shared)
      results.shared = {device_.input(DType::Float32, shared).rows(0, case_.tokens), count};
    if (case_.extra == RoutingCase::Extra::Biases) results.biases = device_.vector(biases);
    Choices choices = choices_;
    choices.apart = apart;
    const Rows out = device_.output(DType::Float32, count * rows, parts.width);
    device_.backend().combine_experts(choices, results, {out.rows(0, rows), count});

    const auto term = [&](int part, int token, int i, int column) {
      if (i < case_.top_k) return Bounded{from[part * picks_ + slots_[token * case_.top_k + i]][column]};
      if (results.biases == nullptr) return Bounded{shared[part * case_.tokens + token][column]};
      Sum sum;
      for (int j = 0; part == 0 && j < case_.top_k; ++j)
        sum.add(Bounded{biases[experts_[token * case_.top_k + j]][column]} * Bounded{weights_[token * terms + j]});
      return sum.total(2 * terms);  // They may be added to the other terms one by one.
    };
    expect_close(apart ? "each term" : "weighted sum", device_.read(out), [&](int row, int column) {
      if (apart) return term(row / rows, row % rows / terms, row % terms, column);
      Sum sum;
      for (int i = 0; i < terms; ++i)
        sum.add(term(row / rows, row % rows, i, column) * Bounded{weights_[row % rows * terms + i]});
      return sum.total(terms + (results.biases != nullptr ? case_.top_k : 0));
    });
    if (apart || count > 1) return;
    const Values before = random_values(DType::Float32, 23, rows, parts.width);
    const Values added = device_.read(out);
    const Rows sums = device_.input(DType::Float32, before);
    EXPECT_TRUE(device_.backend().add_experts(choices, results, sums));
    expect_equal("residual", device_.read(sums),
                 {rows, parts.width, [&](int row, int column) { return before[row][column] + added[row][column]; }});
  }

 private:
  static double sigmoid(double logit) { return 1 / (1 + std::exp(-logit)); }

  Router make_router() const {
    Router router = case_.router;
    for (const float** values : {&router.choice_bias, &router.expert_scales}) {
      if (*values != nullptr) *values = device_.array(by_expert_.cells);
    }
    return router;
  }

  /// All experts, the favourite first.
  std::vector<int> favourites(int token) const {
    const Router& router = case_.router;
    std::vector<double> liking(logits_[token], logits_[token] + case_.experts);
    for (int expert = 0; router.choice_bias != nullptr && expert < case_.experts; ++expert)
      liking[expert] = sigmoid(liking[expert]) + by_expert_[0][expert];
    const ptrdiff_t size = case_.experts / router.groups;
    std::vector<std::pair<double, int>> groups;
    for (int group = 0; group < router.groups; ++group) {
      double best[2];
      std::partial_sort_copy(&liking[group * size], &liking[group * size] + size, best, best + 2, std::greater{});
      groups.emplace_back(-best[0] - best[1], group);
    }
    std::ranges::sort(groups);
    for (int place = router.top_groups; place < router.groups; ++place)
      std::fill_n(&liking[groups[place].second * size], size, -INFINITY);
    std::vector<int> order(case_.experts);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, [&](int a, int b) { return liking[a] > liking[b]; });
    return order;
  }

  Bounded weight_of(int token, const std::vector<int>& order, int place) const {
    const Router& router = case_.router;
    const auto score = [&](int i) {
      const double logit = logits_[token][order[i]];
      return router.score == kSigmoid ? sigmoid(logit) : std::exp(logit * router.logit_scale);
    };
    double total = router.epsilon;
    for (int i = 0; i < (case_.normalizes ? case_.top_k : case_.experts); ++i) total += score(i);
    if (router.score == kSigmoid && !case_.normalizes) total = 1;
    const double weight =
        score(place) / total * router.scale * (router.expert_scales != nullptr ? by_expert_[0][order[place]] : 1);
    // The differences of logits are exact. That leaves two exponentials of 2 ulp, the additions and a division.
    return {weight, (case_.experts + 5) * kUlp * std::abs(weight)};
  }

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
  Values by_expert_;
  Choices choices_;
  Rows sorted_;
  ExpertTiles tiles_;
  std::vector<int32_t> experts_;
  std::vector<int32_t> slots_;
  std::vector<float> weights_;
  std::vector<int> pick_in_;  // By slot.
};

void check_experts(Device& device, const RoutingCase& routing, PartFormat format, int inputs = 80) {
  SCOPED_TRACE(str_cat(format.name(), ", ", routing.tokens, " tokens, ", routing.experts, " experts"));
  // Wide enough for blocked_gemm, and for several blocks of combine_experts.
  const int outputs = device.target().on_gpu && routing.experts <= 8 ? 1040 : 48;
  const bool is_clamped = routing.top_k % 2 == 0;
  const Device::Scope scope(device);
  const Product up(device, format, Grain::Coarse, inputs,
                   {.outputs = outputs,
                    .biased = is_clamped,
                    .activation = Activation::Silu,
                    .gated = true,
                    .gate_limit = is_clamped ? 0.25F : 0,
                    .experts = routing.experts});
  const Product down(device, format, Grain::Coarse, inputs, {.outputs = outputs, .experts = routing.experts});
  const Values tokens = up.inputs(routing.tokens);
  const Routed routed(device, routing, tokens);
  ASSERT_TRUE(routed.fills_every_slot());
  if (format.codes == WeightFormat::Dense) routed.check_choices(tokens);
  if (routing.router.weighs_inputs) return;  // The products' answers are for the tokens as they came.
  routed.check_product(up, outputs);
  const std::vector<int> parts = takes_parts(device.target()) ? std::vector{2, 1} : std::vector{4};
  const Rows sums = routed.check_partials(down, make_order(inputs, parts, false));
  if (format.codes != WeightFormat::Dense) return;
  routed.check_combination(sums, true);
  routed.check_combination(sums, false);
}

OP_TEST(tokens_reach_their_experts_and_come_back_weighted) {
  for (const RoutingCase& routing : kRoutingCases) {
    for (const PartFormat format : formats_for_coarse_inputs()) check_experts(device, routing, format);
  }
}

OP_TEST(experts_with_many_inputs_take_them_in_slabs) {
  if (!takes_slabs(device.target())) return;
  for (const PartFormat format : formats_for_coarse_inputs()) check_experts(device, {256, 2, 2, true}, format, 4112);
}

OP_TEST(every_kind_of_router_chooses_and_weighs) {
  for (const RoutingCase& routing : kRouterCases) check_experts(device, routing, WeightFormat::Dense);
}

}  // namespace
}  // namespace shardwise::op_tests
