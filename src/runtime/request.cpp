#include "runtime/request.hpp"

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "core/errors.hpp"
#include "core/host.hpp"
#include "runtime/wire.hpp"

namespace shardwise {
namespace {

template <class... Parts>
void require_input(bool holds, const Parts&... parts) {
  if (!holds) fail(ErrorKind::Input, parts...);
}

void require_shift(const char* what, float value) {
  constexpr float kLargest = 100;
  require_input(std::abs(value) <= kLargest, what, value, " is out of range; use ", -kLargest, " to ", kLargest);
}

void validate_sampling(const SamplingOptions& options) {
  require_input(options.temperature == 0 || (options.temperature > 0 && std::isnormal(options.temperature)),
                "temperature=", options.temperature, " is out of range; use a positive number");
  require_input(options.top_k >= 0, "top_k=", options.top_k, " is negative; use 0 to keep every token");
  require_input(options.top_p >= 0 && options.top_p <= 1, "top_p=", options.top_p, " is out of range; use 0 to 1");
  require_input(options.min_p >= 0 && options.min_p <= 1, "min_p=", options.min_p, " is out of range; use 0 to 1");
  require_input(options.repetition_penalty > 0 && std::isnormal(options.repetition_penalty),
                "repetition_penalty=", options.repetition_penalty,
                " is out of range; use a positive number, or 1 for none");
  require_shift("frequency_penalty=", options.frequency_penalty);
  require_shift("presence_penalty=", options.presence_penalty);
}

void validate_pass(const RequestSpec& pass, const ModelSpec& model) {
  const auto length = std::ssize(pass.prompt);
  const std::vector<int32_t>& scored = pass.scored_positions;
  require_input(scored.empty() || (scored.front() >= 0 && scored.back() < length &&
                                   std::ranges::adjacent_find(scored, std::greater_equal{}) == scored.end()),
                "scored positions must rise, from 0 to at most ", length - 1);
  require_input(!pass.logprobs || scored.empty() || (scored.back() < length - 1 && pass.embeddings.empty()),
                "a position has a logprob only if a token follows it");
  require_input(pass.pooling == Pooling::None ||
                    (pass.hidden_states == HiddenStates::Last && pass.pooled_from >= 0 && pass.pooled_from < length),
                "pooling needs the last hidden state of at least one token");
  require_input(pass.past_length >= 0 && (pass.past != 0 || pass.past_length == 0), "a past length needs a past");
  const auto outlasts = [&](const AttentionSpec* block) {
    return block->window > 0 && (block->chunked || pass.padding >= block->window);
  };
  require_input(pass.padding >= 0 && pass.padding <= length && pass.padding < pass.past_length + length &&
                    (pass.padding == 0 || std::ranges::none_of(model.all<AttentionSpec>(), outlasts)),
                "padding=", pass.padding, " leaves a token with nothing to attend to; send less of it");
  require_input(pass.padding == 0 || !model.is_recurrent(), "padding=", pass.padding,
                " would enter a recurrent model's state; leave it out");
  require_input(pass.embeddings.empty() || model.takes_embeddings(),
                "this model does more with a token than look its embedding up; give token ids");
  require_input(pass.position_ids.empty() || std::ssize(pass.position_ids) == length, "there are ",
                pass.position_ids.size(), " position ids for ", length, " tokens; give one each");
  for (const int32_t id : pass.position_ids) {
    require_input(id >= 0 && id < model.context, "position id ", id, " is outside the model's context; use 0 to ",
                  model.context - 1);
  }
  require_input(pass.token_types.empty() || std::ssize(pass.token_types) == length, "there are ",
                pass.token_types.size(), " token types for ", length, " tokens; give one each");
  for (const int32_t type : pass.token_types)
    require_input(type >= 0 && type < model.token_types, "token type ", type, " is unknown; the model has ",
                  model.token_types, ", counted from 0");
  require_input(pass.embeddings.empty() || std::ssize(pass.embeddings) == length * model.embedding,
                "the embeddings do not have the model's width of ", model.embedding);
}

void validate_constrained(const RequestSpec& spec) {
  require_input(!spec.end_tokens.empty(), "a constrained reply needs an end token; give an eos_token_id");
  require_input(spec.min_new_tokens == 0, "min_new_tokens=", spec.min_new_tokens,
                " could outlast a constrained reply; put the least length in the constraint");
  const TokenRules* rules = spec.rules.get();
  require_input(
      rules == nullptr || (rules->forced_first.empty() && rules->forced_last.empty()),
      "a forced token could break the constraint; pass forced_bos_token_id=None and forced_eos_token_id=None");
}

}  // namespace

void validate_ids(const std::vector<int32_t>& ids, const char* what, int vocabulary) {
  for (const int32_t id : ids) {
    require_input(id >= 0 && id < vocabulary, what, " id ", id, " is outside the vocabulary; use ids from 0 to ",
                  vocabulary - 1);
  }
}

void RequestSpec::validate(const ModelSpec& model) const {
  const auto length = std::ssize(prompt);
  require_input(length > 0, "the prompt is empty; give at least one token");
  require_input(past_length + length <= model.context, "the prompt has ", past_length + length,
                " tokens, but the model's context holds ", model.context, "; shorten it");
  validate_ids(prompt, "token", model.vocabulary + (embeddings.empty() ? 0 : 1));
  require_input(model.causal || (hidden_states != HiddenStates::None && scored_positions.empty() && past == 0),
                "the model is an encoder, and gives only hidden states; use embed or rerank");
  require_input(top_logprobs >= 0 && top_logprobs <= model.vocabulary, "top_logprobs=", top_logprobs,
                " is out of range; use 0 to ", model.vocabulary);
  require_input(adapter >= kNoAdapter && adapter < std::ssize(model.adapters), "adapter ", adapter,
                " is unknown; the model has ", model.adapters.size(), ", counted from 0");
  require_input(!is_pass() || images.empty(), "images are for generation alone; send only text");
  if (is_pass()) return validate_pass(*this, model);

  require_input(past == 0 && past_length == 0 && position_ids.empty() && token_types.empty() && embeddings.empty(),
                "a past, position ids, token types and embeddings are for forward passes alone");
  require_input(rotary_length == 0 && padding == 0, "a rotary length and padding are for forward passes alone");
  validate_images(images, static_cast<int>(length), model);
  validate_ids(also_penalised, "token", model.vocabulary);
  require_input(length < model.context, "the prompt fills the model's context of ", model.context,
                " tokens and leaves no room for a new one; shorten it");
  require_input(max_new_tokens.value_or(1) >= 1, "max_new_tokens=", max_new_tokens.value_or(1),
                " is too few; use 1 or more");
  require_input(min_new_tokens >= 0, "min_new_tokens=", min_new_tokens, " is negative; use 0 or more");
  require_input(std::min(min_new_tokens, max_new_tokens.value_or(INT32_MAX)) <= model.context - length,
                "min_new_tokens=", min_new_tokens, " cannot be met, since the model's context has room for ",
                model.context - length, " more; lower it or shorten the prompt");
  for (const auto& [token, bias] : logit_bias) {
    validate_ids({token}, "logit_bias token", model.vocabulary);
    require_shift("a logit_bias of ", bias);
  }
  if (rules) rules->validate(model.vocabulary);
  validate_ids(end_tokens, "end token", model.vocabulary);
  require_input(min_new_tokens == 0 || std::ssize(std::set(end_tokens.begin(), end_tokens.end())) < model.vocabulary,
                "every token is an end token, so min_new_tokens=", min_new_tokens, " cannot be met; drop one of them");
  for (const std::string& stop : stop_strings) {
    require_input(!stop.empty(), "a stop string is empty; remove it");
    require_input(token_bytes != nullptr, "stop strings need a tokenizer; use end tokens instead");
  }
  validate_sampling(sampling);
  if (grammar_digest != 0) validate_constrained(*this);
}

void RequestSpec::add_to(Digest& digest) const {
  WireWriter wire;
  visit_fields(*this, wire);
  digest.add(wire.text, notifier != nullptr);
}

Request::Request(RequestSpec spec, const ModelSpec& model, bool spins)
    : spec_(std::move(spec)), spins_(spins && spec_.is_pass()) {
  spec_.validate(model);
  const size_t logits = spec_.logprobs ? 0 : spec_.scored_positions.size() * model.vocabulary;
  const int hidden_rows = spec_.pooling == Pooling::None ? static_cast<int>(spec_.prompt.size()) : 1;
  const size_t hidden = HiddenLayout(model, spec_.hidden_states).floats(hidden_rows);
  try {
    if (!Host().has_room_for(sizeof(float) * (logits + hidden))) throw std::bad_alloc();
    progress_.logits.reserve(logits);
  } catch (const std::bad_alloc&) {
    shardwise::fail(ErrorKind::OutOfMemory, "the logits of ", spec_.scored_positions.size(), " positions",
                    hidden > 0 ? " and the hidden states" : "", " take ",
                    format_bytes(sizeof(float) * (logits + hidden)),
                    ", more memory than the host has free; ask for fewer positions at a time");
  }
}

void Request::take_up(uint64_t id, std::shared_ptr<Cancellations> cancellations) {
  const std::scoped_lock lock(mutex_);
  id_ = id;
  cancellations_ = std::move(cancellations);
  if (cancelled_) cancellations_->add(id);
}

void Request::cancel() {
  if (!owner_.is_current()) return;  // A forked child may have copied the locks while they were held.
  const std::scoped_lock lock(mutex_);
  if (!std::exchange(cancelled_, true) && cancellations_) cancellations_->add(id_);
}

bool Request::ready(Until event) const {
  return error_ || progress_.finish != Finish::Running || (event == Until::NextToken && !progress_.tokens.empty());
}

bool Request::wait(Until event, Seconds timeout) {
  owner_.require_current();
  yield_until([&] { return !spins_; });
  spins_ = false;
  std::unique_lock lock(mutex_);
  awaited_ = event;
  return changed_.wait_for(lock, timeout, [&] { return ready(event); });
}

Progress Request::take() {
  const std::scoped_lock lock(mutex_);
  if (error_ && progress_.tokens.empty()) std::rethrow_exception(error_);
  if (error_ && spec_.notifier) spec_.notifier->notify();  // The error is still to be taken.
  Progress next;
  next.finish = progress_.finish;
  return std::exchange(progress_, std::move(next));
}

Progress Request::take_all() {
  Progress progress = take();
  if (progress.finish == Finish::Running) take();
  return progress;
}

void Request::fail(std::exception_ptr error) {
  const std::scoped_lock lock(mutex_);
  if (progress_.finish == Finish::Running && !error_) error_ = std::move(error);
  changed_.notify_all();
  if (spec_.notifier) spec_.notifier->notify();
}

}  // namespace shardwise
