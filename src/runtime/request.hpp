#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "core/counter.hpp"
#include "core/process.hpp"
#include "model/sampling.hpp"
#include "model/spec.hpp"
#include "runtime/stop_strings.hpp"

namespace shardwise {

/// One sequence to generate or to score.
struct RequestSpec {
  std::vector<int32_t> prompt;

  /// Rising prompt positions whose logits are wanted. A request that names any generates nothing.
  std::vector<int32_t> scored_positions;

  std::optional<int> max_new_tokens;  // Without it: up to an end token, or all that context and cache hold.
  int min_new_tokens = 0;             // End tokens are banned until then.
  std::vector<int32_t> end_tokens;
  std::vector<std::string> stop_strings;
  std::shared_ptr<const TokenBytes> token_bytes;  // Needed for stop strings.

  SamplingOptions sampling;
  uint64_t seed = 0;
  uint32_t draw = 0;  // Tells apart the completions of one prompt and seed.

  bool logprobs = false;
  int top_logprobs = 0;
  bool keep_logits = false;  // Return the logits behind every new token.

  /// Throws if the model cannot serve this request.
  void validate(const ModelSpec& model) const;
};

enum class Finish : uint8_t { Running, Stop, Length, Cancelled };

struct TokenLogprob {
  int32_t token;
  float logprob;
};

/// What a request has produced since it was last asked.
struct Progress {
  std::vector<int32_t> tokens;
  std::vector<float> logprobs;
  std::vector<std::vector<TokenLogprob>> top_logprobs;
  std::vector<float> logits;  // Whole rows, one after another.
  Finish finish = Finish::Running;
};

/// The meeting point of the engine, which produces, and one caller, who consumes.
class Request {
 public:
  /// Throws if the model cannot serve the request, or the host cannot hold its logits.
  Request(RequestSpec spec, const ModelSpec& model);

  const RequestSpec& spec() const { return spec_; }

  enum class Until : uint8_t { NextToken, End };

  /// Returns false if the time ran out first.
  bool wait(Until event, Seconds timeout);

  /// Hands over what is new. Throws the request's error, but only after all that came before it.
  Progress take();

  /// The engine drops the request before its next step.
  void cancel() { cancelled_ = true; }
  bool cancelled() const { return cancelled_; }

  /// For the engine: lets `add` append to the progress, then wakes the caller if it waits for that.
  template <class Add>
  void publish(Add add) {
    const std::scoped_lock lock(mutex_);
    add(progress_);
    if (ready(awaited_)) changed_.notify_all();
  }

  void fail(std::exception_ptr error);

 private:
  bool ready(Until event) const;

  const RequestSpec spec_;
  OwningProcess owner_;
  std::atomic<bool> cancelled_{false};
  std::mutex mutex_;
  std::condition_variable changed_;
  Until awaited_ = Until::End;
  Progress progress_;
  std::exception_ptr error_;
};

}  // namespace shardwise
