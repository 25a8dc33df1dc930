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
  /// `cache_tokens` is the most that the KV cache can ever hold. `model` must outlive the sequence.
  Sequence(std::shared_ptr<Request> request, const ModelSpec& model, int64_t cache_tokens);

  const std::shared_ptr<Request>& request() const { return request_; }

  /// Tokens so far, counting its past and those that steps in flight will sample.
  int length() const { return spec_.past_length + static_cast<int>(tokens_.size()) + in_flight_; }

  /// Tokens that wait to be run. Zero while nothing more can be asked of the model.
  int runnable() const;

  /// Outputs that running `count` more tokens would produce.
  int outputs_within(int count) const;

  bool awaits_result() const { return open_steps_ > 0; }
  bool finished() const { return finished_; }

  /// Whether it is a pass that has succeeded, and whose pages are to stay.
  bool leaves_cache() const { return finished_ && completed_ && spec_.keeps_cache; }

  /// Adds the next `count` tokens, and their outputs, to `batch`.
  void schedule(int count, Batch& batch);

  /// Takes back the last schedule(). Every earlier output must have been accepted.
  void unschedule(int count);

  /// Receives the oldest scheduled output. `logits` is empty unless the output asked for a copy.
  void accept(const Sampled& sampled, std::span<const float> logits);

  /// Ends the oldest step that it is in, after accept(). Its rows there are `rows`.
  void end_step(const Batch& batch, Range rows, std::span<const float> hidden);

  /// Forgets its own keys and values, so that its tokens will be run again.
  void restart() { computed_ = spec_.past_length; }

  /// Restarts it when it first needs the long rotary frequencies, which its cached keys lack.
  void follow_rotary_switch();

  void cancel();
  void fail(std::exception_ptr error);

  std::vector<int32_t> pages;          // Empty while it waits.
  std::vector<int32_t> past_pages;     // Held from the start.
  bool copies_last_past_page = false;  // Somebody else may fill the rest of that page.

 private:
  void add_embeddings(int count, Batch& batch) const;
  int rotary_length(int position) const;
  int new_tokens() const { return length() - static_cast<int>(spec_.prompt.size()); }
  Output sampling_output(Batch& batch) const;
  void accept_token(const Sampled& sampled, std::span<const float> logits);
  void remember(int32_t token);
  void penalise_from_now(int32_t token);

  std::shared_ptr<Request> request_;
  const RequestSpec& spec_;
  const ModelSpec& model_;
  StopStrings stop_strings_;
  std::vector<int32_t> tokens_;    // After the past.
  std::vector<int32_t> distinct_;  // Sorted; kept only for the repetition penalty.
  int max_length_;
  int first_length_;     // What rotary scaling takes for the length of the prompt.
  int computed_;         // Tokens whose keys and values are in the cache, or on their way.
  int in_flight_ = 0;    // Tokens that are being sampled.
  int last_output_ = 0;  // Where the latest of those stands among its step's outputs.
  int scores_started_ = 0;
  int scores_done_ = 0;
  int open_steps_ = 0;
  std::vector<float> hidden_;
  bool completed_ = false;
  bool finished_ = false;
};

}  // namespace shardwise
