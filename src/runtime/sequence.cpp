#include "runtime/sequence.hpp"

#include <algorithm>
#include <utility>

#include "core/errors.hpp"

namespace shardwise {
namespace {

/// The context shortens any request. The cache's cap shortens only one that set no limit of its own; the others
/// get an error when they reach it. The last token is never run, so it needs no room in the cache.
int max_length(const RequestSpec& spec, int context, int64_t cache_tokens) {
  const auto prompt = std::ssize(spec.prompt);
  const int64_t wanted = spec.max_new_tokens ? prompt + *spec.max_new_tokens : std::max(cache_tokens, prompt) + 1;
  return static_cast<int>(std::min<int64_t>(wanted, context));
}

}  // namespace

Sequence::Sequence(std::shared_ptr<Request> request, const ModelSpec& model, const RotarySpec& scaling,
                   int cache_tokens, ImageIds& image_ids)
    : request_(std::move(request)),
      spec_(request_->spec()),
      model_(model),
      scaling_(scaling),
      stop_strings_(spec_.stop_strings, spec_.token_bytes.get(),
                    std::span(spec_.prompt).first(spec_.stops_span_prompt ? spec_.prompt.size() : 0),
                    spec_.drops_first_space),
      logit_rules_(spec_),
      pooler_(spec_.pooling, spec_.pooled_from),
      images_(spec_.images, model),
      tokens_(spec_.prompt),
      max_length_(max_length(spec_, model.context, cache_tokens)),
      first_length_(spec_.position_ids.empty() ? spec_.past_length + static_cast<int>(spec_.prompt.size())
                                               : std::ranges::max(spec_.position_ids) + 1),
      start_(spec_.past_length),
      computed_(start_) {
  if (!images_.empty()) named_ = images_.named(tokens_, image_ids);
  if (spec_.is_pass() && !spec_.keeps_cache && spec_.hidden_states == HiddenStates::None) {
    tokens_.resize(spec_.scored_positions.back() + 1);
  }
}

int Sequence::runnable() const {
  return finished_ || (!spec_.is_pass() && length() >= max_length_) ? 0 : length() - computed_;
}

int Sequence::outputs_within(int count) const {
  if (!spec_.is_pass()) return computed_ + count == length() ? 1 : 0;
  const auto first = spec_.scored_positions.begin() + scores_started_;
  const int end = computed_ - spec_.past_length + count;
  return static_cast<int>(std::lower_bound(first, spec_.scored_positions.end(), end) - first);
}

void Sequence::schedule(int count, int checked, int lookahead, const CacheManager& cache, Batch& batch) {
  const auto first_row = static_cast<int>(batch.rows.size());
  const int first_token = computed_ - spec_.past_length;
  batch.sequences.push_back({first_row, first_row + count + checked});
  if (spec_.adapter != kNoAdapter) batch.adapted.push_back({batch.sequences.back(), spec_.adapter});
  const BatchRow pages =
      cache.describe(table, {computed_, latest_position() + count + checked + lookahead}, is_at_start(), batch);
  batch.hidden_states = std::max(batch.hidden_states, spec_.hidden_states);
  if (!spec_.embeddings.empty()) add_embeddings(count, batch);
  const int key_limit =
      spec_.padding > 0 ? spec_.past_length + static_cast<int>(spec_.prompt.size()) - spec_.padding : kNoKeyLimit;
  for (int index = first_token; index < first_token + count; ++index) {
    const int position = spec_.past_length + index;
    const RowToken token =
        index < std::ssize(tokens_)
            ? RowToken{tokens_[index], position, spec_.position_ids.empty() ? position : spec_.position_ids[index],
                       rotary_length(position)}
            : RowToken{.token = ~next_slot, .position = position + unsettled_drafts(), .rotary_length = first_length_};
    batch.rows.push_back({token, pages.page_table, spec_.token_types.empty() ? 0 : spec_.token_types[index], key_limit,
                          pages.state_pages});
  }

  images_.add_to(batch, {computed_, computed_ + count});
  for (int left = outputs_within(count); left > 0; --left) {
    if (spec_.is_pass()) {
      const int position = spec_.scored_positions[scores_started_++];
      batch.outputs.push_back(scoring_output(position, batch));
      batch.outputs.back().row = first_row + position - first_token;
    } else {
      next_slot = static_cast<int>(batch.outputs.size());
      batch.outputs.push_back(sampling_output(batch, logit_rules_, tokens().first(length() - 1), in_flight_ > 0));
      schedule_drafts(checked, batch);
      ++in_flight_;
    }
  }
  computed_ += count;
  open_steps_.push_back({checked});
  drafts.pending = {};
}

// Each row has the rules that it would have in a step of its own. Drafts in slots are for sequences whose rules do not
// depend on their tokens.
void Sequence::schedule_drafts(int count, Batch& batch) {
  if (count == 0) return;
  const bool are_known = in_flight_ == 0;
  const size_t known = tokens_.size();
  LogitRules rules = logit_rules_;
  for (int draft = 0; draft < count; ++draft) {
    BatchRow row = batch.rows.back();
    row.token = are_known ? drafts.tokens[draft] : ~drafts.pending.at(draft);
    row.position_id = ++row.position;
    row.rotary_length = are_known ? rotary_length(row.position) : first_length_;
    batch.rows.push_back(row);
    if (are_known) rules.add_generated(row.token);
    batch.outputs.push_back(sampling_output(batch, rules, tokens_, false));
    if (are_known) tokens_.push_back(row.token);
  }
  tokens_.resize(known);
}

// One that is run again after a preemption may have a single token left while a chunk is in flight.
bool Sequence::decodes() const {
  return !spec_.is_pass() && runnable() == 1 && has_left_prompt() && !is_at_start() &&
         awaits_result() == awaits_token();
}

int32_t Sequence::next_token() const {
  const int index = computed_ - spec_.past_length;
  return index < std::ssize(tokens_) ? tokens_[index] : 0;
}

int Sequence::run_limit() const {
  int limit = max_length_ - 1;
  if (takes_snapshots) limit = std::min(limit, next_snapshot(computed_ + 1));
  if (scaling_.scaling == RotaryScaling::Switched && first_length_ <= scaling_.threshold)
    limit = std::min(limit, scaling_.threshold);
  return limit;
}

void Sequence::restart() {
  computed_ = start_ = spec_.past_length;
  drafts.pending = {};
  drafts.drafter_computed = 0;
}

// As in transformers, where the prompt is one pass and each new token another.
int Sequence::rotary_length(int position) const {
  return std::max(first_length_, spec_.is_pass() ? spec_.rotary_length : position + 1);
}

bool Sequence::switches_rotary() {
  const int threshold = scaling_.threshold;
  if (scaling_.scaling != RotaryScaling::Switched || spec_.is_pass()) return false;
  if (first_length_ > threshold || length() <= threshold) return false;
  first_length_ = length();
  return true;
}

// Beyond the threshold, rotary scaling makes a key depend on how long the prompt was.
PrefixIndex::Name Sequence::root() const {
  const bool is_scaled = scaling_.scaling != RotaryScaling::Fixed && first_length_ > scaling_.threshold;
  const int scaled = scaling_.scaling == RotaryScaling::Switched ? -1 : -first_length_;
  return {.number = is_scaled ? scaled : 0, .scope = spec_.cache_scope, .adapter = spec_.adapter};
}

int Sequence::next_snapshot(int from) const {
  const int prompt = static_cast<int>(spec_.prompt.size());
  const int settled = std::max(prompt - kUnsettledTokens, 0) / kPageTokens * kPageTokens;
  from = std::max(from, start_ + 1);
  int next = std::max(round_up(std::max(from, prompt), kPageTokens), (length() - 1) / kPageTokens * kPageTokens);
  const int images_end = spec_.images.empty() ? 0 : spec_.images.back().span().end;
  for (const int edge : {settled, images_end / kPageTokens * kPageTokens, table.known * kPageTokens}) {
    if (edge >= from) next = std::min(next, edge);
  }
  return next;
}

int Sequence::skip_indexed(int part) {
  computed_ = start_ = table.indexed * kPageTokens + part;
  return cached_tokens_ ? 0 : cached_tokens_.emplace(computed_);
}

void Sequence::add_embeddings(int count, Batch& batch) const {
  const size_t width = model_.embedding;
  const size_t stride = padded(model_.embedding);
  batch.embeddings.resize(stride * (batch.rows.size() + count));
  for (int row = 0; row < count; ++row) {
    std::copy_n(&spec_.embeddings[width * (computed_ - spec_.past_length + row)], width,
                &batch.embeddings[stride * (batch.rows.size() + row)]);
  }
}

void Sequence::unschedule(int rows) {
  computed_ -= rows - unsettled_drafts();
  in_flight_ = 0;
  open_steps_.clear();
  drafts.pending = {};
  drafts.drafter_computed = 0;
  scores_started_ = scores_done_;
}

bool Sequence::has_bulky_outputs() const {
  constexpr int kFewTopLogprobs = 256;
  return spec_.is_pass() || spec_.keep_logits || spec_.top_logprobs > kFewTopLogprobs;
}

Output Sequence::sampling_output(Batch& batch, const LogitRules& rules, std::span<const int32_t> before,
                                 bool lacks_own) const {
  Output output{.row = static_cast<int>(batch.rows.size()) - 1,
                .copy_to = spec_.keep_logits ? batch.copies++ : -1,
                .top = batch.add_top_logits(spec_.top_logprobs),
                .wants_logprob = spec_.logprobs || spec_.top_logprobs > 0,
                .options = spec_.sampling,
                .seed = request_->seed(),
                .counts_own_token = lacks_own && spec_.sampling.counts_tokens()};
  rules.append_to(output, batch.rule_words, before, std::ssize(before) + 2 == max_length_);
  if (spec_.grammar_digest != 0) output.mask = std::exchange(batch.mask_words, batch.mask_words + mask_words());
  return output;
}

void Sequence::write_masks(int outputs, std::span<uint32_t> masks) {
  if (finished_) return;
  grammar_.write_masks(*spec_.grammar, spec_.end_tokens, tokens().subspan(spec_.prompt.size()),
                       std::span(drafts.tokens).first(outputs - 1), masks.first(size_t{1} * outputs * mask_words()));
}

std::string Sequence::why_all_are_banned() const {
  const std::string where = str_cat(" after ", tokens_.size(), " tokens");
  if (const std::string reason = grammar_.failure(); !reason.empty())
    return str_cat("the constraint cannot be enforced", where, ": ", reason, "; simplify it");
  return str_cat("every token", spec_.grammar_digest != 0 ? " that the constraint allows" : "", " is banned", where,
                 "; ban fewer with suppress_tokens, bad_words_ids or no_repeat_ngram_size");
}

Output Sequence::scoring_output(int position, Batch& batch) const {
  if (!spec_.logprobs) return {.copy_to = batch.copies++};
  return {.top = batch.add_top_logits(spec_.top_logprobs),
          .wants_logprob = true,
          .given_token = spec_.prompt[position + 1]};
}

void Sequence::accept(const OutputResult& result) {
  const Sampled& sampled = result.sampled;
  if (finished_) return;  // The step was queued before the end was known.
  if (open_steps_.front().is_over) return;
  if (sampled.token == kNoToken) {
    fail(std::make_exception_ptr(Error(ErrorKind::NonFinite,
                                       "the logits hold NaN or infinity; unless the weights are damaged, the model "
                                       "overflows its type: load it with dtype=\"bfloat16\" or \"float32\"")));
  } else if (sampled.token == kAllBanned) {
    fail(std::make_exception_ptr(Error(ErrorKind::Input, why_all_are_banned())));
  } else if (spec_.is_pass()) {
    ++scores_done_;
    if (spec_.logprobs) return publish_token(result, Finish::Running);
    request_->publish([&](Progress& progress) {
      progress.logits.insert(progress.logits.end(), result.logits.begin(), result.logits.end());
    });
  } else {
    accept_token(result);
  }
}

/// Compares a token with the draft for its position, if the step has one.
void Sequence::count_draft(OpenStep& step, int32_t token) {
  constexpr float kKept = 0.96F;
  if (step.taken == 0 && step.checked > 0) {
    drafts.drafted += step.checked;
    drafts.acceptance.age(kKept);
  }
  step.is_over = step.taken == step.checked || token != drafts.tokens[step.taken];
  if (step.taken < step.checked) drafts.acceptance.add(step.is_over ? 0 : 1, 1);
  drafts.accepted += step.is_over ? 0 : 1;
  ++step.taken;
}

void Sequence::accept_token(const OutputResult& result) {
  const Sampled& sampled = result.sampled;
  OpenStep& step = open_steps_.front();
  if (step.taken == 0) --in_flight_;
  if (step.taken > 0 && !is_at_start()) ++computed_;  // An accepted draft, unless it has been preempted since.
  count_draft(step, sampled.token);
  tokens_.push_back(sampled.token);
  if (!images_.empty()) named_.push_back(sampled.token);
  logit_rules_.add_generated(sampled.token);
  Finish finish = std::ssize(tokens_) >= max_length_ ? Finish::Length : Finish::Running;
  if (stop_strings_.push(sampled.token) || std::ranges::count(spec_.end_tokens, sampled.token) > 0) {
    finish = Finish::Stop;
  }
  finished_ = finish != Finish::Running;
  publish_token(result, finish);
}

void Sequence::publish_token(const OutputResult& result, Finish finish) {
  const Sampled& sampled = result.sampled;
  const std::span<const float> logits = result.logits;
  std::vector<TopLogit> sorted(result.top.begin(), result.top.end());
  std::ranges::sort(sorted, &TopLogit::precedes);
  std::vector<TokenLogprob> top;
  top.reserve(sorted.size());
  for (const TopLogit& entry : sorted) top.push_back({entry.token, entry.logit - sampled.log_sum});
  request_->publish([&](Progress& progress) {
    progress.tokens.push_back(sampled.token);
    if (spec_.logprobs) progress.logprobs.push_back(sampled.logit - sampled.log_sum);
    if (!top.empty()) progress.top_logprobs.push_back(std::move(top));
    if (spec_.keep_logits) progress.logits.insert(progress.logits.end(), logits.begin(), logits.end());
    progress.cached_tokens = cached_tokens_.value_or(0);
    progress.drafted_tokens = drafts.drafted;
    progress.accepted_tokens = drafts.accepted;
    progress.finish = finish;
  });
}

void Sequence::collect_hidden(const Batch& batch, Range rows, std::vector<float>& hidden) {
  const HiddenLayout given(model_, batch.hidden_states);
  const HiddenLayout wanted(model_, spec_.hidden_states);
  const auto tokens = static_cast<int>(tokens_.size());
  if (spec_.pooling != Pooling::None) {
    for (int row = rows.begin; row < rows.end; ++row) {
      const size_t from = given.offset(given.states - 1, row, static_cast<int>(batch.rows.size()));
      pooler_.add(batch.rows[row].position - spec_.past_length, std::span(hidden).subspan(from, model_.embedding));
    }
    return;
  }
  if (batch.sequences.size() == 1 && rows.size() == tokens) return hidden_.swap(hidden);
  hidden_.resize(wanted.floats(tokens));
  for (int state = 0; state < wanted.states; ++state) {
    const size_t from =
        given.offset(given.states - wanted.states + state, rows.begin, static_cast<int>(batch.rows.size()));
    const size_t to = wanted.offset(state, batch.rows[rows.begin].position - spec_.past_length, tokens);
    std::copy_n(&hidden[from], static_cast<size_t>(rows.size()) * wanted.width, &hidden_[to]);
  }
}

void Sequence::end_step(const Batch& batch, Range rows, std::vector<float>& hidden) {
  open_steps_.erase(open_steps_.begin());
  drafts.tokens.clear();
  if (finished_ || !spec_.is_pass()) return;
  collect_hidden(batch, rows, hidden);
  if (awaits_result() || computed_ < length()) return;
  finished_ = completed_ = true;
  request_->publish([&](Progress& progress) {
    progress.hidden = spec_.pooling == Pooling::None ? std::move(hidden_) : pooler_.result();
    progress.finish = Finish::Length;
  });
}

void Sequence::cancel() {
  if (finished_) return;
  finished_ = true;
  request_->publish([](Progress& progress) { progress.finish = Finish::Cancelled; });
}

void Sequence::fail(std::exception_ptr error) {
  finished_ = true;
  request_->fail(std::move(error));
}

}  // namespace shardwise
