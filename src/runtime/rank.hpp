#pragma once

#include <optional>
#include <span>
#include <vector>

#include "backend/device.hpp"
#include "load/rank_weights.hpp"
#include "model/rank_model.hpp"
#include "runtime/card_budget.hpp"

namespace shardwise {

/// One rank of a model: its device, and all that it holds there. The specs and the shard must outlive it.
class Rank {
 public:
  Rank(const ModelSpec& spec, const Speculation& speculation, const Shard& shard, DType dtype, CacheFormat cache_format,
       RankDevice device);

  const Shard& shard() const { return shard_; }
  int number() const { return shard_.number(); }
  Backend& backend() const { return *device_.backend; }
  Collective& collective() const { return *device_.collective; }
  TransportInfo transport() const;
  const Requirements& requirements() const { return requirements_; }
  RankWeights& weights() { return weights_; }

  /// Before any weight is loaded: decides which stay on a GPU that has `free` bytes for this rank.
  void place_weights(const ShardPlan& plan, const Setup& setup, size_t free);
  const std::optional<CardBudget>& card_budget() const { return card_budget_; }

  /// Once every weight is loaded.
  void finish_loading(Arithmetic arithmetic);

  /// Sizes the workspace and the back end's scratch for steps up to `size`.
  void reserve(const StepSize& size);

  /// Frees the KV cache and all but the least workspace. reserve() and connect() must come before the next step.
  void free_working_memory();

  /// As RankWeights::restore, if the weights are parked.
  void restore_weights(RankWeights::Choice skipped);

  /// Finds the other ranks' buffers, once reserve() has succeeded on all.
  void connect() const;

  /// Adds `count` pages of the KV cache, which lie in `slab`.
  void add_pages(Buffer slab, int count);

  /// Queues a step: propose, forward, sample and draft. `hidden` is as Transformer::forward takes it.
  void start_step(const Batch& batch, std::span<float> hidden);

  /// Queues the last two for a step that has masks, once those are filled in. start_step() has left them out.
  void resume_step(const Batch& batch);

  /// Ends a tick of the pipeline: passes on its step of `sent_rows` tokens, and takes in the next one's. Either may be
  /// 0.
  void shift(int sent_rows, int received_rows) const;

  /// As those of Collective, for all of the rank's links.
  void check() const;
  void abort() const noexcept;

 private:
  void reserve_links(const StepSize& size);
  StepContext context(const Step& step, const Batch& batch) const;

  const ModelSpec& spec_;
  const Speculation& speculation_;
  const Shard& shard_;
  DType dtype_;
  CacheFormat cache_format_;
  RankDevice device_;  // Before the buffers below, because it must outlive them.
  Requirements requirements_;
  std::optional<CardBudget> card_budget_;
  RankWeights weights_;
  std::optional<RankModel> model_;
  Arithmetic arithmetic_ = Arithmetic::Alike;
  Workspace workspace_;
  std::vector<Buffer> cache_slabs_;  // They never move, so growing disturbs no step or graph.
  std::vector<std::byte*> pages_;
};

}  // namespace shardwise
