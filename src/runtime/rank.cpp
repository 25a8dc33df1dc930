#include "runtime/rank.hpp"

#include <utility>

namespace shardwise {

Rank::Rank(const ModelSpec& spec, const Shard& shard, DType dtype, RankDevice device)
    : spec_(spec),
      shard_(shard),
      dtype_(dtype),
      device_(std::move(device)),
      requirements_(requirements_of(spec, shard, dtype, backend().traits())),
      weights_(requirements_.weights, dtype, backend()) {}

void Rank::finish_loading(Arithmetic arithmetic) {
  backend().finish_loading();
  arithmetic_ = arithmetic;
  Declarations loaded(spec_, shard_, dtype_, backend().traits(), &requirements_);
  model_.emplace(loaded);
}

void Rank::reserve(const StepSize& size) {
  workspace_ = {};  // So that the old buffers never count together with the new.
  workspace_ = {requirements_.arenas, size, backend()};
  backend().reserve(size, requirements_.scratch);
  collective().reserve(size, padded(spec_.hidden));
}

void Rank::add_pages(Buffer slab, int count) {
  std::byte* first = cache_slabs_.emplace_back(std::move(slab)).data();
  for (int page = 0; page < count; ++page) pages_.push_back(first + page * requirements_.cache.page_bytes);
}

StepContext Rank::context(const Step& step, const Batch& batch) const {
  return {step, batch, backend(), collective(), workspace_, arithmetic_};
}

void Rank::start_step(const Batch& batch, std::span<float> hidden) {
  for (const auto& [from, to] : batch.page_copies)
    backend().copy(pages_[from], pages_[to], requirements_.cache.page_bytes);
  backend().start_step(batch, pages_, [&](const Step& step) {
    const Rows logits = model_->forward(context(step, batch), hidden);
    if (step.output_count > 0) sample(step, logits);
  });
  if (!hidden.empty()) model_->record_last_state(context(describe(batch), batch), hidden);
}

// Rank 0 alone samples and tells the others, so ranks cannot disagree about a token.
void Rank::sample(const Step& step, Rows logits) const {
  if (number() == 0) backend().sample(step, logits);
  collective().broadcast(reinterpret_cast<int32_t*>(step.slots),
                         step.output_count * int{sizeof(SequenceSlot) / sizeof(int32_t)});
}

}  // namespace shardwise
