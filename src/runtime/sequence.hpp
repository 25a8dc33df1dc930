#pragma once

#include <memory>
#include <span>
#include <vector>

#include "model/batch.hpp"
#include "runtime/request.hpp"
#include "runtime/stop_strings.hpp"

namespace shardwise {

/// The engine's side of a request: its tokens, how far they have been run, and when it stops.
class Sequence {
 public:
  /// `context` is the model's; `cache_tokens` is the most that the KV cache can ever hold.
  Sequence(std::shared_ptr<Request> request, int context, int64_t cache_tokens);

  /// Tokens so far, counting those that steps in flight will sample.
  int length() const { return static_cast<int>(tokens_.size()) + in_flight_; }

  /// Tokens that wait to be run. Zero while nothing more can be asked of the model.
  int runnable() const;

  /// Outputs that running `count` more tokens would produce.
  int outputs_within(int count) const;

  bool awaits_result() const { return in_flight_ > 0; }
  bool finished() const { return finished_; }

  /// Adds the next `count` tokens, and their outputs, to `batch`.
  void schedule(int count, Batch& batch);

  /// Takes back the last schedule(). Every earlier output must have been accepted.
  void unschedule(int count);

  /// Receives the oldest scheduled output. `logits` is empty unless the output asked for a copy.
  void accept(const Sampled& sampled, std::span<const float> logits);

  /// Forgets the KV cache, so that every token will be run again.
  void restart() { computed_ = 0; }

  void finish_if_cancelled();
  void fail(std::exception_ptr error);

  std::vector<int32_t> pages;

 private:
  bool scores() const { return !spec_.scored_positions.empty(); }
  int new_tokens() const { return length() - static_cast<int>(spec_.prompt.size()); }
  Output sampling_output(Batch& batch) const;
  void accept_token(const Sampled& sampled, std::span<const float> logits);
  void remember(int32_t token);

  std::shared_ptr<Request> request_;
  const RequestSpec& spec_;
  StopStrings stop_strings_;
  std::vector<int32_t> tokens_;
  std::vector<int32_t> distinct_;  // Sorted; kept only for the repetition penalty.
  int max_length_;
  int computed_ = 0;     // Tokens whose keys and values are in the cache, or on their way.
  int in_flight_ = 0;    // Tokens that are being sampled.
  int last_output_ = 0;  // Where the latest of those stands among its step's outputs.
  int scores_started_ = 0;
  int scores_done_ = 0;
  bool finished_ = false;
};

}  // namespace shardwise
