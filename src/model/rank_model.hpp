#pragma once

#include <memory>

#include "model/drafters/drafter.hpp"

namespace shardwise {

/// All that a rank runs: its part of the model, and of the drafter if there is one. The specs and the shard must
/// outlive it.
class RankModel {
 public:
  /// Without `loaded`, it only finds out what it needs.
  RankModel(const ModelSpec& spec, const Speculation& speculation, const Shard& shard, DType dtype,
            const BackendTraits& traits, CacheFormat cache_format, const Requirements* loaded = nullptr);

  Transformer& transformer() { return transformer_; }
  const Transformer& transformer() const { return transformer_; }

  /// Transformer::forward, and then sample_and_draft(), unless that must wait for the step's masks.
  void forward(const StepContext& step, std::span<float> hidden);
  void sample_and_draft(const StepContext& step);

  const Declarations& declared() const { return declared_; }
  Requirements finish(CacheLayout cache);

 private:
  const Speculation& speculation_;
  Declarations declared_;
  Transformer transformer_;
  std::unique_ptr<Drafter> drafter_;
};

/// What a rank's model declares.
Requirements requirements_of(const ModelSpec& spec, const Shard& shard, DType dtype, const BackendTraits& traits,
                             CacheFormat cache_format = CacheFormat::Dense, const Speculation& speculation = {});

}  // namespace shardwise
