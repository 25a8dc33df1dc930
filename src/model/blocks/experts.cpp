#include "model/blocks/experts.hpp"

#include <cmath>

namespace shardwise {

RouterLogits::RouterLogits(const MoeSpec& spec, Declarations& out) : spec_(spec) {
  const RouterSpec& router = spec.router;
  const int hidden = out.spec.hidden;
  Assembly matrix = whole_matrix(out.name("router"), spec.experts, hidden);
  if (spec.gates_shared) matrix.outputs = padded(spec.experts + 1);
  layer_.bias = out.bias(matrix, router.bias);
  if (spec.gates_shared)
    matrix.pieces.push_back({out.name("shared_router"), select_all(1, spec.experts), all_inputs(hidden)});
  layer_.weight = out.matrix(matrix);
  out.product(layer_);
  logits_ = out.scratch(DType::Float32, matrix.outputs);
  const auto by_expert = [&](const char* module, bool is_present) {
    return is_present ? out.parameter(module, select_all(spec.experts)) : nullptr;
  };
  router_ = {.score = router.score,
             .logit_scale = spec.norms_apart ? 1 / std::sqrt(static_cast<float>(hidden)) : 1,
             .choice_bias = by_expert("choice_bias", router.choice_bias),
             .groups = router.groups,
             .top_groups = router.top_groups,
             .epsilon = router.epsilon,
             .scale = router.scale,
             .expert_scales = by_expert("expert_scales", router.expert_scales),
             .weighs_inputs = router.weighs_inputs,
             .gates_shared = spec.gates_shared};
  if (!router.by_token) return;
  const int tokens = out.spec.vocabulary;
  router_.token_experts =
      out.parameter({.outputs = tokens,
                     .inputs = spec.top_k,
                     .pieces = {{out.name("token_experts"), select_all(tokens), all_inputs(spec.top_k)}}});
}

Routing RouterLogits::forward(const StepContext& step, Rows in) const {
  const Rows logits = step.scratch(logits_);
  step.backend.linear(in, layer_, logits);
  step.agree_on(logits);
  return {
      .logits = logits.columns(0, spec_.experts), .normalizes = spec_.normalizes, .router = router_, .rows = step.rows};
}

RoutedExperts::RoutedExperts(const MoeSpec& spec, Declarations& out, bool joins_shared)
    : choices_{.top_k = spec.top_k, .has_extra = joins_shared || spec.expert.bias},
      columns_(spec.expert, out, {.experts = spec.experts, .rows_each = spec.top_k, .outer = spec.latent}) {
  const Split& split = columns_.split();
  const Assembly down = columns_.down_matrix(out);
  const int outer = down.outputs / spec.experts;
  columns_.declare_down(out, down, down_, choices_.terms());
  biases_ = {.biases = out.bias(out.shard.rank == 0 ? down : Assembly{}, spec.expert.bias), .dtype = out.activations};

  experts_ = out.scratch(DType::Float32, spec.top_k);
  slots_ = out.scratch(DType::Float32, spec.top_k);
  weights_ = out.scratch(DType::Float32, choices_.terms());
  tiles_ = out.scratch(DType::Float32, sizeof(ExpertTile) / sizeof(float), spec.top_k);
  sorted_ = out.scratch(outer, spec.top_k);
  inner_ = out.inner({&split}, spec.top_k);
  outputs_ = out.scratch(DType::Float32, outer, split.order.part_count * spec.top_k);
}

// Weighing a rank's part rounds otherwise than weighing the whole, so for the same bits each term goes through the
// all-reduce apart.
Choices RoutedExperts::choices(const StepContext& step) const {
  Choices choices = choices_;
  choices.experts = step.scratch(experts_).row<int32_t>(0);
  choices.slots = step.scratch(slots_).row<int32_t>(0);
  choices.weights = step.scratch(weights_).row<float>(0);
  choices.apart = step.arithmetic == Arithmetic::Reproducible;
  return choices;
}

Partials RoutedExperts::outputs(const StepContext& step) const {
  return {step.scratch(outputs_).rows(0, step.row_count * choices_.top_k), columns_.split().order.part_count};
}

ExpertResults RoutedExperts::results(const StepContext& step, Partials shared) const {
  ExpertResults results = biases_;
  results.routed = outputs(step);
  results.shared = shared;
  return results;
}

void RoutedExperts::forward(const StepContext& step, Routing routing, Rows in, FunctionRef<void()> beside) const {
  if (!down_.weight.is_offloaded) beside();
  routing.choices = choices(step);
  routing.tiles = reinterpret_cast<ExpertTile*>(step.scratch(tiles_).data);
  Linear down = down_;
  down.tiles = step.backend.route(routing, in, step.scratch(sorted_));
  if (columns_.run_on_host(step, step.scratch(sorted_), down, {}, outputs(step), beside)) return;
  if (down_.weight.is_offloaded) beside();
  columns_.forward(step, step.scratch(sorted_), step.scratch(inner_), down.tiles);
  down.tiles.are_used = columns_.split().width > 0;
  step.backend.linear_partials(step.scratch(inner_), down, columns_.split().order, outputs(step));
}

BlockOutput RoutedExperts::combine(const StepContext& step, Partials shared) const {
  const Choices chosen = choices(step);
  const int terms = chosen.apart ? chosen.terms() : 1;
  const Partials partials = step.collective.partials(step.row_count * terms).narrowed(down_.outputs_each);
  step.backend.combine_experts(chosen, results(step, shared), partials);
  return {.partials = partials, .terms = terms, .scales = chosen.apart ? chosen.weights : nullptr};
}

BlockOutput RoutedExperts::conclude(const StepContext& step, Partials shared) const {
  if (step.plain_bias == Vector{} && step.backend.add_experts(choices(step), results(step, shared), step.residual))
    return {.partials = {.count = 0}};
  return combine(step, shared);
}

MlpColumns shared_expert(const MoeSpec& spec, Declarations& out) {
  MlpSpec shared = spec.expert;
  shared.width = spec.shared_width;
  return {shared, out, {.prefix = "shared_"}};
}

}  // namespace shardwise
