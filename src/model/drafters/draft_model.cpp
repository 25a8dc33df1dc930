#include "model/drafters/drafter.hpp"

namespace shardwise {
namespace {

/// A smaller model. Its first pass may catch up on tokens that it has not seen, and each of the others drafts one.
class DraftModel final : public Drafter {
 public:
  DraftModel(const DraftSpec& spec, Declarations& model) : Drafter(spec, model.shard) {
    Declarations out(model, spec.model, shard_, true);
    out.begin(std::nullopt);
    model_ = std::make_unique<Transformer>(out);
    work_.each = out.work;
  }

  void forward(const StepContext& step) override {
    const Drafting& drafting = step.batch.drafting;
    step.backend.accept_drafts(step, drafting.acceptance, {}, {});
    for (const DraftPass& planned : drafting.passes) {
      const StepContext pass = step.start_pass(planned);
      model_->forward(pass, {});
      model_->sample(pass);
    }
  }

 private:
  std::unique_ptr<Transformer> model_;
};

}  // namespace

std::unique_ptr<Drafter> make_draft_model(const DraftSpec& spec, Declarations& out) {
  return std::make_unique<DraftModel>(spec, out);
}

}  // namespace shardwise
