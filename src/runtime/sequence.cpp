#include "runtime/sequence.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/errors.hpp"

namespace shardwise {
namespace {

std::vector<TokenLogprob> likeliest(std::span<const float> logits, float log_sum, int count) {
  std::vector<int32_t> ids(logits.size());
  std::iota(ids.begin(), ids.end(), 0);
  std::partial_sort(ids.begin(), ids.begin() + count, ids.end(),
                    [&](int32_t a, int32_t b) { return logits[a] > logits[b] || (logits[a] == logits[b] && a < b); });
  std::vector<TokenLogprob> best(count);
  for (int i = 0; i < count; ++i) best[i] = {ids[i], logits[ids[i]] - log_sum};
  return best;
}

/// The context shortens any request. The cache's cap shortens only one that set no limit of its own; the others
/// get an error when they reach it. The last token is never run, so it needs no room in the cache.
int max_length(const RequestSpec& spec, int context, int64_t cache_tokens) {
  const auto prompt = std::ssize(spec.prompt);
  const int64_t wanted = spec.max_new_tokens ? prompt + *spec.max_new_tokens : std::max(cache_tokens, prompt) + 1;
  return static_cast<int>(std::min<int64_t>(wanted, context));
}

}  // namespace

Sequence::Sequence(std::shared_ptr<Request> request, int context, int64_t cache_tokens)
    : request_(std::move(request)),
      spec_(request_->spec()),
      stop_strings_(spec_.stop_strings, spec_.token_bytes.get(), spec_.prompt),
      max_length_(max_length(spec_, context, cache_tokens)) {
  for (const int32_t token : spec_.prompt) remember(token);
  if (scores()) tokens_.resize(spec_.scored_positions.back() + 1);
}

void Sequence::remember(int32_t token) {
  tokens_.push_back(token);
  if (spec_.sampling.repetition_penalty == 1) return;
  const auto place = std::ranges::lower_bound(distinct_, token);
  if (place == distinct_.end() || *place != token) distinct_.insert(place, token);
}

int Sequence::runnable() const {
  const bool all_started = scores() ? scores_started_ == std::ssize(spec_.scored_positions) : length() >= max_length_;
  return finished_ || all_started ? 0 : length() - computed_;
}

int Sequence::outputs_within(int count) const {
  if (!scores()) return computed_ + count == length() ? 1 : 0;
  const auto first = spec_.scored_positions.begin() + scores_started_;
  return static_cast<int>(std::lower_bound(first, spec_.scored_positions.end(), computed_ + count) - first);
}

void Sequence::schedule(int count, Batch& batch) {
  const auto first_row = static_cast<int>(batch.rows.size());
  const auto page_table = static_cast<int32_t>(batch.pages.size());
  batch.sequences.push_back({first_row, first_row + count});
  batch.pages.insert(batch.pages.end(), pages.begin(), pages.begin() + ceil_div(computed_ + count, kPageTokens));
  for (int position = computed_; position < computed_ + count; ++position) {
    batch.rows.push_back({position < std::ssize(tokens_) ? tokens_[position] : ~last_output_, position, page_table});
  }

  for (int left = outputs_within(count); left > 0; --left) {
    if (scores()) {
      Output& output = batch.outputs.emplace_back();
      output.row = first_row + spec_.scored_positions[scores_started_++] - computed_;
      output.copy_to = batch.copies++;
    } else {
      last_output_ = static_cast<int>(batch.outputs.size());
      batch.outputs.push_back(sampling_output(batch));
      ++in_flight_;
    }
  }
  computed_ += count;
}

void Sequence::unschedule(int count) {
  computed_ -= count;
  in_flight_ = 0;
  scores_started_ = scores_done_;
}

Output Sequence::sampling_output(Batch& batch) const {
  const auto mark = [&](std::span<const int32_t> ids) {
    const auto begin = static_cast<int>(batch.marked.size());
    batch.marked.insert(batch.marked.end(), ids.begin(), ids.end());
    return Range{begin, static_cast<int>(batch.marked.size())};
  };
  return {.row = static_cast<int>(batch.rows.size()) - 1,
          .copy_to = spec_.keep_logits || spec_.top_logprobs > 0 ? batch.copies++ : -1,
          .wants_logprob = spec_.logprobs || spec_.top_logprobs > 0,
          .options = spec_.sampling,
          .noise_key = derive_key(derive_key(mix_bits(spec_.seed), spec_.draw), length()),
          .penalised = mark(distinct_),
          .banned = new_tokens() < spec_.min_new_tokens ? mark(spec_.end_tokens) : Range{}};
}

void Sequence::accept(const Sampled& sampled, std::span<const float> logits) {
  if (finished_) return;  // The step was queued before the end was known.
  if (sampled.token == kNoToken) {
    fail(std::make_exception_ptr(Error(ErrorKind::Device,
                                       "the logits hold NaN or infinity; unless the weights are damaged, the model "
                                       "overflows its type: load it with dtype=\"bfloat16\" or \"float32\"")));
  } else if (scores()) {
    finished_ = ++scores_done_ == std::ssize(spec_.scored_positions);
    request_->publish([&](Progress& progress) {
      progress.logits.insert(progress.logits.end(), logits.begin(), logits.end());
      if (finished_) progress.finish = Finish::Length;
    });
  } else {
    accept_token(sampled, logits);
  }
}

void Sequence::accept_token(const Sampled& sampled, std::span<const float> logits) {
  --in_flight_;
  remember(sampled.token);
  Finish finish = std::ssize(tokens_) >= max_length_ ? Finish::Length : Finish::Running;
  if (stop_strings_.push(sampled.token) || std::ranges::count(spec_.end_tokens, sampled.token) > 0) {
    finish = Finish::Stop;
  }
  finished_ = finish != Finish::Running;

  std::vector<TokenLogprob> top;
  if (spec_.top_logprobs > 0) top = likeliest(logits, sampled.log_sum, spec_.top_logprobs);
  request_->publish([&](Progress& progress) {
    progress.tokens.push_back(sampled.token);
    if (spec_.logprobs) progress.logprobs.push_back(sampled.logit - sampled.log_sum);
    if (!top.empty()) progress.top_logprobs.push_back(std::move(top));
    if (spec_.keep_logits) progress.logits.insert(progress.logits.end(), logits.begin(), logits.end());
    progress.finish = finish;
  });
}

void Sequence::finish_if_cancelled() {
  if (finished_ || !request_->cancelled()) return;
  finished_ = true;
  request_->publish([](Progress& progress) { progress.finish = Finish::Cancelled; });
}

void Sequence::fail(std::exception_ptr error) {
  finished_ = true;
  request_->fail(std::move(error));
}

}  // namespace shardwise
