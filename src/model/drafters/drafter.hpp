#pragma once

#include <memory>

#include "model/draft_spec.hpp"
#include "model/transformer.hpp"

namespace shardwise {

/// A rank's part of a drafter. It lives in the last pipeline stage, and is split over that stage's ranks as the model
/// is. Its cache lies in the model's pages.
class Drafter {
 public:
  Drafter(const Drafter&) = delete;
  Drafter& operator=(const Drafter&) = delete;
  virtual ~Drafter() = default;

  /// Runs the passes of the step's Drafting, once the model has sampled. It only queues work.
  virtual void forward(const StepContext& step) = 0;

  const DraftWork& work() const { return work_; }

 protected:
  /// `model` is the rank's share of the model.
  Drafter(const DraftSpec& spec, const Shard& model) : spec_(spec), shard_(model) {
    shard_.stage = 0;
    shard_.stages = 1;
    shard_.take_tables(spec.model);
  }

  const DraftSpec& spec_;
  Shard shard_;
  DraftWork work_;
};

/// Each must follow the declaration of `model` in `out`. The spec and the model must outlive the drafter.
std::unique_ptr<Drafter> make_draft_model(const DraftSpec& spec, Declarations& out);
std::unique_ptr<Drafter> make_chain_heads(const DraftSpec& spec, Declarations& out, const Transformer& model);
std::unique_ptr<Drafter> make_stream_heads(const DraftSpec& spec, Declarations& out, const Transformer& model);
std::unique_ptr<Drafter> make_block_heads(const DraftSpec& spec, Declarations& out, const Transformer& model);

}  // namespace shardwise
