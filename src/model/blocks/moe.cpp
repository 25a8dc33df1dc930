#include "model/blocks/moe.hpp"

#include "model/blocks/experts.hpp"
#include "model/products.hpp"

namespace shardwise {
namespace {

/// The shared expert with its own output product.
class SharedExpert {
 public:
  SharedExpert(const MoeSpec& spec, Declarations& out)
      : columns_(shared_expert(spec, out)), inner_(out.inner({&columns_.split()})) {
    const Assembly matrix = columns_.down_matrix(out);
    columns_.declare_down(out, matrix, down_);
    adapters_ = {out, matrix};
  }

  int parts() const { return columns_.split().order.part_count; }

  void forward(const StepContext& step, Partials out) const {
    if (columns_.run_on_host(step, step.normed, down_, adapters_, out)) return;
    columns_.forward(step, step.normed, step.scratch(inner_));
    adapters_.linear_partials(step, step.scratch(inner_), down_, columns_.split().order, out);
  }

 private:
  MlpColumns columns_;
  Scratch inner_;
  Linear down_;
  AdapterTerm adapters_;
};

/// A shared expert is one more term of the routed ones' sum.
class MoeBlock final : public Block {
 public:
  MoeBlock(const MoeSpec& spec, Declarations& out) : router_(spec, out) {
    edges_ = {.norm = out.block_norm("mlp_norm")};
    if (spec.shared_width > 0)
      shared_sums_ = out.scratch(DType::Float32, out.hidden, shared_.emplace(spec, out).parts());
    routed_.emplace(spec, out, shared_.has_value());
  }

  BlockOutput forward(const StepContext& step) const override {
    const Routing routing = router_.forward(step, step.normed);
    const Partials shared{step.scratch(shared_sums_).rows(0, step.row_count), shared_ ? shared_->parts() : 0};
    routed_->forward(step, routing, step.normed, [&] {
      if (shared_) shared_->forward(step, shared);
    });
    return routed_->conclude(step, shared);
  }

  bool starts_with_linear() const override { return true; }

 private:
  RouterLogits router_;
  std::optional<SharedExpert> shared_;
  std::optional<RoutedExperts> routed_;  // Declared after the shared expert, as it runs.
  Scratch shared_sums_;
};

/// The routed experts' sum is reduced in their narrow width. Its projection out shares a product with the shared
/// expert.
class LatentMoeBlock final : public Block {
 public:
  LatentMoeBlock(const MoeSpec& spec, Declarations& out)
      : router_(spec, out),
        shared_(shared_expert(spec, out)),
        split_(out.split_columns("experts_out", spec.expert.down_format, spec.latent)),
        inner_(out.inner({&shared_.split(), &split_})) {
    edges_ = {.norm = out.block_norm("mlp_norm")};
    const Assembly narrowing =
        whole_matrix(out.name("experts_in"), spec.latent, out.spec.hidden, out.format("experts_in"));
    in_.weight = out.matrix(narrowing);
    out.product(in_);
    in_adapters_ = {out, narrowing, in_};
    routed_.emplace(spec, out, false);
    output_.declare(out, shared_.split(), shared_.down_matrix(out), split_,
                    split_.output_matrix(out.name("experts_out"), out.spec.hidden));
    narrow_ = out.scratch(padded(spec.latent));
    for (Scratch& sums : sums_) sums = out.scratch(DType::Float32, padded(spec.latent));
  }

  BlockOutput forward(const StepContext& step) const override {
    const Rows inner = step.scratch(inner_);
    const Rows sums = step.scratch(sums_[1]);
    const Routing routing = router_.forward(step, step.normed);
    shared_.forward(step, step.normed, inner);
    in_adapters_.linear(step, step.normed, in_, step.scratch(narrow_));
    routed_->forward(step, routing, step.scratch(narrow_));
    const BlockOutput routed = routed_->combine(step);
    step.collective.all_reduce_add_norm(routed.partials, {.residual = step.scratch(sums_[0]),
                                                          .normed = sums,
                                                          .starts_residual = true,
                                                          .terms = routed.terms,
                                                          .scales = routed.scales});
    if (split_.width > 0) {  // Without a norm, this copies.
      step.backend.normalize({.residual = sums.columns(split_.own.begin, split_.width),
                              .normed = inner.columns(shared_.split().held + split_.lead, split_.width)});
    }
    return output_.forward(step, inner);
  }

 private:
  RouterLogits router_;
  MlpColumns shared_;
  Split split_;
  Scratch inner_;
  Linear in_;
  AdapterTerm in_adapters_;
  std::optional<RoutedExperts> routed_;
  JointOutput output_;
  Scratch narrow_;
  Scratch sums_[2];  // As the all-reduce adds them, and as it gives them.
};

/// The two branches are normed apart, and so are reduced apart. They meet in a residual of the block's own.
class NormedApartBlock final : public Block {
 public:
  NormedApartBlock(const MoeSpec& spec, Declarations& out)
      : router_(spec, out),
        routed_(spec, out, false),
        shared_(spec, out),
        router_norm_(out.norm("router_norm", out.spec.hidden)),
        experts_norm_(out.norm("experts_norm", out.spec.hidden)),
        experts_out_norm_(out.norm("experts_out_norm", out.spec.hidden, true)),
        shared_out_norm_(out.norm("shared_out_norm", out.spec.hidden)),
        normed_(out.scratch(out.hidden)),
        sum_(out.scratch(DType::Float32, out.hidden)) {
    edges_ = {.norm = out.block_norm("mlp_norm"), .output_norm = out.output_norm("down_norm")};
  }

  BlockOutput forward(const StepContext& step) const override {
    Collective& collective = step.collective;
    const Rows normed = step.scratch(normed_);
    const Rows sum = step.scratch(sum_);
    collective.normalize({.residual = step.residual, .normed = normed, .norm = router_norm_});
    const Routing routing = router_.forward(step, normed);
    collective.normalize({.residual = step.residual, .normed = normed, .norm = experts_norm_});
    routed_.forward(step, routing, normed);
    const BlockOutput routed = routed_.combine(step);
    collective.all_reduce_add_norm(routed.partials, {.residual = sum,
                                                     .normed = normed,
                                                     .norm = experts_out_norm_,
                                                     .starts_residual = true,
                                                     .terms = routed.terms,
                                                     .scales = routed.scales});
    const Partials shared = step.partials();
    shared_.forward(step, shared);
    collective.all_reduce_add_norm(shared, {.residual = sum, .normed = normed, .sum_norm = shared_out_norm_});
    return step.from_owners(owned_rows(sum, collective.ranks(), collective.rank()));
  }

 private:
  RouterLogits router_;
  RoutedExperts routed_;
  SharedExpert shared_;
  Norm router_norm_;
  Norm experts_norm_;
  Norm experts_out_norm_;
  Norm shared_out_norm_;
  Scratch normed_;
  Scratch sum_;
};

}  // namespace

std::unique_ptr<Block> make_block(const MoeSpec& spec, Declarations& out) {
  if (spec.latent > 0) return std::make_unique<LatentMoeBlock>(spec, out);
  if (spec.norms_apart) return std::make_unique<NormedApartBlock>(spec, out);
  return std::make_unique<MoeBlock>(spec, out);
}

}  // namespace shardwise
