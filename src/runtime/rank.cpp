#include "runtime/rank.hpp"

#include <utility>

#include "core/errors.hpp"
#include "runtime/footprint.hpp"

namespace shardwise {

Rank::Rank(const ModelSpec& spec, const Speculation& speculation, const Shard& shard, DType dtype,
           CacheFormat cache_format, RankDevice device)
    : spec_(spec),
      speculation_(speculation),
      shard_(shard),
      dtype_(dtype),
      cache_format_(cache_format),
      device_(std::move(device)),
      requirements_(requirements_of(spec, shard, dtype, backend().traits(), cache_format, speculation)),
      weights_(requirements_.weights, dtype, backend()) {}

void Rank::place_weights(const ShardPlan& plan, const Setup& setup, size_t free) {
  card_budget_ = budget_card(spec_, plan, number(), requirements_, setup, free);
}

void Rank::finish_loading(Arithmetic arithmetic) {
  backend().finish_loading();
  arithmetic_ = arithmetic;
  model_.emplace(spec_, speculation_, shard_, dtype_, backend().traits(), cache_format_, &requirements_);
  if (requirements_.offloads()) backend().plan_offloading(model_->declared().offloaded_products());
}

void Rank::reserve(const StepSize& size) {
  workspace_ = {};  // So that the old buffers never count together with the new.
  workspace_ = {requirements_.arenas, size, backend()};
  backend().reserve(size, requirements_.scratch);
  reserve_links(size);
}

void Rank::reserve_links(const StepSize& size) {
  collective().reserve(collective_size(shard_, requirements_, size, arithmetic_ == Arithmetic::Reproducible));
  if (device_.stage_link) device_.stage_link->reserve(stage_message_bytes(shard_, requirements_, size));
}

void Rank::free_working_memory() {
  backend().finish_loading();  // An earlier stage's last step may still be running.
  pages_.clear();
  cache_slabs_.clear();
  workspace_ = {};
  backend().reserve({}, {});
  reserve_links(covering({}, {.rows = 1, .outputs = 1}));
}

void Rank::restore_weights(RankWeights::Choice skipped) {
  if (!weights_.is_parked()) return;
  weights_.restore(skipped);
  finish_loading(arithmetic_);
}

void Rank::connect() const {
  collective().connect();
  if (device_.stage_link) device_.stage_link->connect();
}

TransportInfo Rank::transport() const {
  if (!device_.stage_link) return collective().transport();
  if (shard_.ranks == 1) return device_.stage_link->transport();
  TransportInfo info = collective().transport();
  info.name += str_cat(" within stages and ", device_.stage_link->transport().name, " between them");
  return info;
}

void Rank::add_pages(Buffer slab, int count) {
  std::byte* first = cache_slabs_.emplace_back(std::move(slab)).data();
  for (int page = 0; page < count; ++page) pages_.push_back(first + page * requirements_.cache.page_bytes);
}

StepContext Rank::context(const Step& step, const Batch& batch) const {
  return {step, batch, backend(), collective(), workspace_, arithmetic_};
}

void Rank::start_step(const Batch& batch, std::span<float> hidden) {
  if (const size_t page_bytes = requirements_.cache.page_bytes; page_bytes > 0 && !batch.page_copies.empty())
    backend().copy_pages(batch.page_copies, pages_, page_bytes);
  backend().start_step(batch, pages_, [&](const Step& step) { model_->forward(context(step, batch), hidden); });
  if (!hidden.empty()) model_->transformer().record_last_state(context({describe(batch)}, batch), hidden);
}

void Rank::resume_step(const Batch& batch) {
  backend().resume_step(batch.masks, [&](const Step& step) { model_->sample_and_draft(context(step, batch)); });
}

void Rank::shift(int sent_rows, int received_rows) const {
  const auto bytes_of = [](Rows dense) { return std::span(dense.data, sizeof(float) * dense.count * dense.width); };
  device_.stage_link->shift(bytes_of(model_->transformer().sent(workspace_, sent_rows)),
                            bytes_of(model_->transformer().received(workspace_, received_rows)));
}

void Rank::check() const {
  collective().check();
  if (device_.stage_link) device_.stage_link->check();
}

void Rank::abort() const noexcept { device_.abort(); }

}  // namespace shardwise
