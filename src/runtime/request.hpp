#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "backend/batch.hpp"
#include "backend/sampling.hpp"
#include "core/checksum.hpp"
#include "core/counter.hpp"
#include "core/process.hpp"
#include "model/hidden_layout.hpp"
#include "model/spec.hpp"
#include "runtime/cancellations.hpp"
#include "runtime/images.hpp"
#include "runtime/notifier.hpp"
#include "runtime/pooler.hpp"
#include "runtime/stop_strings.hpp"
#include "runtime/token_rules.hpp"

namespace shardwise {

class Grammar;

/// Throws if an id is outside the vocabulary. `what` says which kind of token it is.
void validate_ids(const std::vector<int32_t>& ids, const char* what, int vocabulary);

/// One sequence to generate or to score.
struct RequestSpec {
  std::vector<int32_t> prompt;
  std::shared_ptr<Notifier> notifier;  // Rung whenever there is news. Steps stay short while such a request decodes.
  int32_t adapter = kNoAdapter;        // Its place among the model's.

  // A forward pass. A request that asks for logits, hidden states or a cache generates nothing.

  /// Rising indices into the prompt, whose logits are wanted. With `logprobs` it gets, in their place, the token that
  /// follows each in the prompt, as if that had been generated.
  std::vector<int32_t> scored_positions;
  HiddenStates hidden_states = HiddenStates::None;
  Pooling pooling = Pooling::None;  // Makes one row of the last hidden states.
  int pooled_from = 0;              // Tokens at the prompt's start that pooling leaves out.
  bool keeps_cache = false;         // Its keys and values stay, for later passes to go on from, until it is cancelled.
  uint64_t past = 0;                // The id of such a request. The prompt follows its first `past_length` tokens.
  int past_length = 0;
  std::vector<int32_t> position_ids;  // One a token; by default its place in the sequence.
  std::vector<int32_t> token_types;   // One a token; by default 0.
  int rotary_length = 0;              // The length that rotary scaling goes by; by default that of this sequence.

  /// The prompt's last tokens that are masked as keys: each attends to the tokens before the first of them. Windows
  /// count them, so there must be fewer than any window holds.
  int padding = 0;

  /// [tokens, embedding width], added to the table's rows. The id just past the vocabulary then has no row.
  std::vector<float> embeddings;

  // Generation.

  std::vector<PlacedImage> images;
  std::optional<int> max_new_tokens;  // Without it: up to an end token, or all that context and cache hold.
  int min_new_tokens = 0;             // End tokens are banned until then.
  std::vector<int32_t> end_tokens;
  std::vector<std::string> stop_strings;
  std::shared_ptr<const TokenBytes> token_bytes;  // Needed for stop strings.
  bool stops_span_prompt = true;                  // A stop string may begin in the prompt.
  bool drops_first_space = false;  // The new text lacks its first word mark, so no stop string matches that.

  SamplingOptions sampling;
  std::vector<int32_t> also_penalised;  // Ids that the repetition penalty treats as seen.
  std::map<int32_t, float> logit_bias;
  std::shared_ptr<const TokenRules> rules;  // Normalised, or null.
  uint64_t grammar_digest = 0;              // Unless it is 0, the new tokens follow a grammar.
  std::shared_ptr<const Grammar> grammar;   // That grammar, which only process 0 needs.
  uint64_t seed = 0;
  uint32_t draw = 0;        // Tells apart the completions that share a seed.
  std::string cache_scope;  // Only requests with the same one share cached prefixes.

  bool logprobs = false;
  int top_logprobs = 0;
  bool keep_logits = false;  // Return the logits behind every new token.
  int fixed_drafts = -1;     // For benchmarks: unless it is negative, it overrides that of Speculation, and 0 is none.

  bool is_pass() const { return !scored_positions.empty() || hidden_states != HiddenStates::None || keeps_cache; }

  /// Throws if the model cannot serve this request.
  void validate(const ModelSpec& model) const;

  /// Calls `visit` with the plain fields that ranks must agree on.
  template <class Self, class Visit>
  static void visit_fields(Self& spec, Visit& visit) {
    visit(spec.prompt, spec.adapter, spec.scored_positions, spec.hidden_states, spec.pooling, spec.pooled_from,
          spec.keeps_cache, spec.past, spec.past_length, spec.position_ids, spec.token_types, spec.rotary_length,
          spec.padding, spec.embeddings, spec.images, spec.max_new_tokens, spec.min_new_tokens, spec.end_tokens,
          spec.stop_strings, spec.stops_span_prompt, spec.drops_first_space, spec.sampling, spec.also_penalised,
          spec.logit_bias, spec.rules, spec.grammar_digest, spec.cache_scope, spec.logprobs, spec.top_logprobs,
          spec.keep_logits, spec.fixed_drafts);
  }

  /// Adds all that ranks must agree on. They take rank 0's seed, so that is left out.
  void add_to(Digest& digest) const;
};

enum class Finish : uint8_t { Running, Stop, Length, Cancelled };

struct TokenLogprob {
  int32_t token;
  float logprob;
};

/// One step's drafts. See Speculation::reports_drafts.
struct DraftReport {
  int position = 0;  // Of the first.
  std::vector<int32_t> tokens;
  std::vector<std::vector<TopLogit>> logits;  // By column of the drafter's head.
};

/// What a request has produced since it was last asked.
struct Progress {
  std::vector<int32_t> tokens;
  std::vector<float> logprobs;
  std::vector<std::vector<TokenLogprob>> top_logprobs;
  std::vector<float> logits;  // Whole rows, one after another.
  std::vector<float> hidden;  // As HiddenLayout describes, or pooled. They come with the finish.
  int cached_tokens = 0;      // Of the prompt, found in the prefix cache. It comes with every token.
  int drafted_tokens = 0;     // So far, as are those of them that were accepted. They come with every token too.
  int accepted_tokens = 0;
  std::vector<DraftReport> drafts;
  Finish finish = Finish::Running;
};

/// The meeting point of the engine, which produces, and one caller, who consumes.
class Request {
 public:
  /// Throws if the model cannot serve the request, or the host cannot hold its results.
  /// With `spins`, the first wait for a forward pass keeps its core for a moment.
  Request(RequestSpec spec, const ModelSpec& model, bool spins = false);

  const RequestSpec& spec() const { return spec_; }

  /// Given when the engine takes the request up, and the same in every process.
  uint64_t id() const { return id_; }

  /// The key of its random draws. The engine gives it that of rank 0's request before it takes it up.
  uint64_t seed() const { return seed_; }
  void set_seed(uint64_t seed) { seed_ = seed; }

  /// For the engine. If the request is cancelled, or has been, its id goes to `cancellations`.
  void take_up(uint64_t id, std::shared_ptr<Cancellations> cancellations);

  enum class Until : uint8_t { NextToken, End };

  /// Returns false if the time ran out first.
  bool wait(Until event, Seconds timeout);

  /// Hands over what is new. Throws the request's error, but only after all that came before it.
  Progress take();

  /// Once the request has ended: all that it has produced, or its error.
  Progress take_all();

  /// The engine drops a request before its next step once all processes, or the one that leads, have cancelled it.
  void cancel();

  /// For the engine: lets `add` append to the progress, then wakes the caller if it waits for that.
  template <class Add>
  void publish(Add add) {
    const std::scoped_lock lock(mutex_);
    add(progress_);
    if (progress_.finish != Finish::Running) spins_ = false;
    if (ready(awaited_)) changed_.notify_all();
    if (spec_.notifier) spec_.notifier->notify();
  }

  void fail(std::exception_ptr error);

 private:
  bool ready(Until event) const;

  const RequestSpec spec_;
  uint64_t seed_ = derive_key(mix_bits(spec_.seed), spec_.draw);
  OwningProcess owner_;
  std::atomic<uint64_t> id_{0};
  std::atomic<bool> spins_;
  std::mutex mutex_;
  std::condition_variable changed_;
  bool cancelled_ = false;
  std::shared_ptr<Cancellations> cancellations_;
  Until awaited_ = Until::End;
  Progress progress_;
  std::exception_ptr error_;
};

}  // namespace shardwise
