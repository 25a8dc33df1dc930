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
  collective().reserve({.rows = size.rows,
                        .hidden = padded(spec_.hidden),
                        .terms = arithmetic_ == Arithmetic::Reproducible ? requirements_.scratch.slots_each : 1,
                        .outputs = size.outputs,
                        .whole_rows = size.whole_rows});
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
  backend().start_step(batch, pages_, [&](const Step& step) { model_->forward(context(step, batch), hidden); });
  if (!hidden.empty()) model_->record_last_state(context(describe(batch), batch), hidden);
}

}  // namespace shardwise
