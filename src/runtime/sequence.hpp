#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "backend/batch.hpp"
#include "cache/cache_manager.hpp"
#include "runtime/decoding/draft_state.hpp"
#include "runtime/decoding/grammar_cursor.hpp"
#include "runtime/logit_rules.hpp"
#include "runtime/request.hpp"
#include "runtime/stop_strings.hpp"

namespace shardwise {

/// What a step has found for one output. The spans are empty unless it asked for them.
struct OutputResult {
  Sampled sampled;
  std::span<const TopLogit> top;
  std::span<const float> logits;
};

/// The engine's side of a request: its tokens, how far they have been run, and when it stops.
class Sequence {
 public:
  /// `cache_tokens` is the most that the KV cache can ever hold. `scaling` is the model's rotary that follows a
  /// sequence's length, or else a fixed one. Both must outlive the sequence.
  Sequence(std::shared_ptr<Request> request, const ModelSpec& model, const RotarySpec& scaling, int cache_tokens,
           ImageIds& image_ids);

  const std::shared_ptr<Request>& request() const { return request_; }
  uint64_t id() const { return request_->id(); }

  /// Tokens so far, counting its past and one for each step in flight that samples. Accepted drafts add to that.
  int length() const { return spec_.past_length + static_cast<int>(tokens_.size()) + in_flight_; }

  /// Tokens whose keys and values are in the cache, or on their way.
  int computed() const { return computed_; }

  bool has_left_prompt() const { return computed_ >= std::ssize(spec_.prompt); }

  /// Tokens that wait to be run. Zero while nothing more can be asked of the model.
  int runnable() const;

  const PromptImages& images() const { return images_; }

  /// Outputs that running `count` more tokens would produce.
  int outputs_within(int count) const;

  /// Whether it may have many outputs in a step, or ones that send much to the host.
  bool has_bulky_outputs() const;

  /// The most tokens that it can come to have.
  int longest() const { return spec_.is_pass() ? length() : max_length_; }

  bool awaits_token() const { return in_flight_ > 0; }
  bool awaits_result() const { return !open_steps_.empty(); }
  bool finished() const { return finished_; }

  /// Whether it is a pass that has succeeded, and whose pages are to stay.
  bool leaves_cache() const { return finished_ && completed_ && spec_.keeps_cache; }

  /// Adds the next `count` tokens, `checked` drafts after them, and their outputs to `batch`. Its pages there reach
  /// `lookahead` positions further.
  void schedule(int count, int checked, int lookahead, const CacheManager& cache, Batch& batch);

  /// Takes back the last schedule(), which added `rows`. Every earlier output must have been accepted.
  void unschedule(int rows);

  /// Writes the masks of its `outputs` at the start of `masks`. Their step must be the only one that it is in.
  void write_masks(int outputs, std::span<uint32_t> masks);

  /// Receives the oldest scheduled output.
  void accept(const OutputResult& result);

  /// Ends the oldest step that it is in, after accept(). Its rows there are `rows`. It takes `hidden` if all
  /// of that is its own.
  void end_step(const Batch& batch, Range rows, std::vector<float>& hidden);

  /// Forgets its own keys and values, so that its tokens will be run again.
  void restart();

  /// True once, when it first needs the long rotary frequencies. Its keys lack them, so it must be restarted.
  bool switches_rotary();

  // For speculation.

  /// Those that the host knows.
  std::span<const int32_t> tokens() const { return tokens_; }

  /// The first that waits to be run, or 0 if the host does not know it.
  int32_t next_token() const;

  /// Whether it has generated a token, or is about to, and has only that to run.
  bool decodes() const;

  /// The drafts that the step in flight checks.
  int unsettled_drafts() const { return open_steps_.empty() ? 0 : open_steps_.back().checked; }

  /// Where its next row lies if all of those are accepted.
  int latest_position() const { return computed_ + unsettled_drafts(); }

  /// The position before which a run of drafts must end: its limit, a snapshot, or a change of rotary frequencies.
  int run_limit() const;

  bool rules_need_tokens() const { return logit_rules_.need_tokens(length()); }

  // For the prefix cache.

  /// The name of its empty prefix. Sequences with the same one give the same tokens the same keys and values, and may
  /// know of each other's.
  PrefixIndex::Name root() const;

  /// Its first tokens that are written, or will be by steps in flight.
  CacheManager::Tokens written() const { return named().first(std::min<size_t>(computed_, tokens_.size())); }

  /// Its first tokens that need not be run. The last token always is, for its logits.
  CacheManager::Tokens skippable() const { return named().first(tokens_.size() - 1); }

  /// The first position from `from` on at which its recurrent state is worth keeping: where it parts from a known
  /// prompt, near the end of its last image and of its own prompt, and then at each page's edge.
  int next_snapshot(int from) const;

  /// Starts after the pages that it has found in the index, and after `part` of the next. Returns the tokens that this
  /// spares its prompt, which count only the first time.
  int skip_indexed(int part);

  /// Whether it has yet to run a step since it started.
  bool is_at_start() const { return computed_ == start_; }

  void cancel();
  void fail(std::exception_ptr error);

  PageTable table;                     // Empty while it waits.
  PageTable past;                      // Held from the start.
  bool copies_last_past_page = false;  // Somebody else may fill the rest of that page.
  bool takes_snapshots = false;
  DraftState drafts;
  int next_slot = 0;  // Where its latest step leaves the token to go on from.

 private:
  struct OpenStep {
    int checked = 0;
    int taken = 0;         // Of its outputs.
    bool is_over = false;  // Its other outputs follow a rejected draft.
  };

  CacheManager::Tokens named() const { return images_.empty() ? tokens_ : named_; }
  void schedule_drafts(int count, Batch& batch);
  void count_draft(OpenStep& step, int32_t token);
  void add_embeddings(int count, Batch& batch) const;
  void collect_hidden(const Batch& batch, Range rows, std::vector<float>& hidden);
  int rotary_length(int position) const;
  int mask_words() const { return ceil_div(model_.vocabulary, kMaskBits); }
  std::string why_all_are_banned() const;

  /// For the batch's last row. `before` holds the tokens before its own, and `rules` may lack that one.
  Output sampling_output(Batch& batch, const LogitRules& rules, std::span<const int32_t> before, bool lacks_own) const;
  Output scoring_output(int position, Batch& batch) const;
  void accept_token(const OutputResult& result);
  void publish_token(const OutputResult& result, Finish finish);

  std::shared_ptr<Request> request_;
  const RequestSpec& spec_;
  const ModelSpec& model_;
  const RotarySpec& scaling_;
  StopStrings stop_strings_;
  LogitRules logit_rules_;
  GrammarCursor grammar_;
  Pooler pooler_;
  PromptImages images_;
  std::vector<int32_t> tokens_;  // After the past.
  std::vector<int32_t> named_;   // The same with ImageIds, if it has images.
  std::optional<int> cached_tokens_;
  int max_length_;
  int first_length_;  // What rotary scaling takes for the length of the prompt.
  int start_;         // Tokens that it did not have to run itself.
  int computed_;
  int in_flight_ = 0;  // Tokens that are being sampled.
  int scores_started_ = 0;
  int scores_done_ = 0;
  std::vector<OpenStep> open_steps_;  // Oldest first.
  std::vector<float> hidden_;
  bool completed_ = false;
  bool finished_ = false;
};

}  // namespace shardwise
