#include "runtime/scheduler.hpp"

#include <algorithm>
#include <utility>

#include "core/errors.hpp"

namespace shardwise {
namespace {

constexpr int kMaxBulkyOutputs = 256;  // In a step. Their logits take 131 MB for a vocabulary of 128,000.

/// So many sequences may start in the hope that they end early. More start only while the cache could hold all to their
/// ends, since running the preempted ones again would cost more than a larger batch gains.
constexpr int kHopefulSequences = 256;

/// A cache that is kept may be cropped, and the pages of a past stay held whether or not they have left a window.
bool slides(const RequestSpec& spec) { return !spec.keeps_cache && spec.past_length == 0; }

}  // namespace

Scheduler::Scheduler(const ModelSpec& spec, CacheManager cache, bool prefix_cache, int stages,
                     std::optional<Speculator> speculator)
    : spec_(spec),
      cache_(std::move(cache)),
      decoding_groups_(cache_.groups()),
      token_capacity_(cache_.groups().tokens_in(cache_.pool().capacity(), spec.context)),
      row_limit_(cache_.groups().step_tokens),
      prefix_cache_(prefix_cache),
      has_experts_(!spec.all<MoeSpec>().empty()),
      stages_(stages),
      speculator_(std::move(speculator)) {
  decoding_groups_.step_tokens = 1;
  for (const RotarySpec* rotary : spec.all<RotarySpec>()) {
    if (rotary->scaling != RotaryScaling::Fixed) scaling_ = *rotary;
  }
}

void Scheduler::add(std::shared_ptr<Request> request) {
  retire_finished();
  if (idle()) row_limit_ = cache_.groups().step_tokens;
  request->take_up(++last_id_, cancellations_);
  const auto sequence = std::make_shared<Sequence>(std::move(request), spec_, scaling_, token_capacity_, image_ids_);
  sequence->takes_snapshots = cache_.groups().state_pages > 0 && shares_prefixes(*sequence);
  waiting_.emplace_hint(waiting_.end(), last_id_, sequence);
  if (sequence->request()->spec().past_length > 0) attach_past(*sequence);
  retire_if_waiting(*sequence);
}

// Kept pages are shared, and never changed below their length. So the first pass to go on from the very end may fill
// the last page in place, and any other takes a copy of it.
void Scheduler::attach_past(Sequence& sequence) {
  const RequestSpec& spec = sequence.request()->spec();
  const auto found = kept_.find(spec.past);
  if (found == kept_.end() || spec.past_length > found->second.length) {
    return sequence.fail(std::make_exception_ptr(
        Error(ErrorKind::Input, "the cache to go on from has been released; run the whole sequence again")));
  }
  KeptCache& past = found->second;
  if (cache_.groups().state_pages > 0 && spec.past_length != past.length) {
    return sequence.fail(std::make_exception_ptr(
        Error(ErrorKind::Input, str_cat("a recurrent model's cache of ", past.length, " tokens cannot go back to ",
                                        spec.past_length, "; run the whole sequence again"))));
  }
  sequence.past = cache_.share(past.table, ceil_div(spec.past_length, kPageTokens));
  const bool in_place = spec.past_length == past.length && !std::exchange(past.continued, true);
  sequence.copies_last_past_page = !in_place && spec.past_length % kPageTokens != 0;
}

Sequence* Scheduler::find(uint64_t id) const {
  if (const auto found = waiting_.find(id); found != waiting_.end()) return found->second.get();
  const auto found = std::ranges::lower_bound(running_, id, {}, &Sequence::id);
  return found != running_.end() && (*found)->id() == id ? found->get() : nullptr;
}

std::vector<uint64_t> Scheduler::cancelled() {
  for (const uint64_t id : cancellations_->take()) cancelled_.insert(id);
  std::erase_if(cancelled_, [&](uint64_t id) { return find(id) == nullptr && !kept_.contains(id); });
  return {cancelled_.begin(), cancelled_.end()};
}

void Scheduler::drop(std::span<const uint64_t> ids) {
  if (ids.empty()) return;
  for (const uint64_t id : ids) {
    if (Sequence* sequence = find(id)) {
      sequence->cancel();
      retire_if_waiting(*sequence);
    }
  }
  retire_finished();
  for (const uint64_t id : ids) {
    if (auto cache = kept_.extract(id)) cache_.release(cache.mapped().table);
  }
}

/// The step ends before an image that it cannot hold. If it starts there, the image waits or is its only part of a
/// prompt.
static int rows_around(Range image, int computed, std::span<const Turn> chosen) {
  const bool is_first = std::ranges::all_of(chosen, [](const Turn& turn) { return turn.rows == 1; });
  return std::max((image.begin > computed || !is_first ? image.begin : image.end) - computed, 0);
}

std::vector<Turn> Scheduler::choose_rows() {
  std::vector<Turn> chosen;
  int rows_left = rows_of_next_step();
  int bulky_left = kMaxBulkyOutputs;
  const auto choose = [&](const std::shared_ptr<Sequence>& sequence) {
    int count = std::min(sequence->runnable(), rows_left);
    if (!spec_.causal && count < sequence->runnable()) {  // It cannot be cut, so it waits or has the step to itself.
      count = chosen.empty() ? sequence->runnable() : 0;
      rows_left = count;
    }
    if (const Range image = sequence->images().uncut_at(sequence->computed() + count); count > 0 && image.size() > 0) {
      rows_left = count = rows_around(image, sequence->computed(), chosen);
    }
    const bool is_bulky = sequence->has_bulky_outputs();
    if (is_bulky && sequence->outputs_within(count) > bulky_left) count = std::min(count - 1, bulky_left);
    if (count <= 0) return;
    if (sequence->takes_snapshots) count = rows_up_to_snapshot(*sequence, count);
    rows_left -= count;
    if (is_bulky) bulky_left -= sequence->outputs_within(count);
    chosen.push_back({sequence, count});
  };
  const int decode_rows = decode_rows_of_next_step();
  for (const auto& sequence : running_) {
    if (runnable(*sequence) == 1 && std::ssize(chosen) < decode_rows) choose(sequence);
  }
  rows_left = std::min(rows_left, prompt_rows_of_next_step(static_cast<int>(chosen.size())));
  for (const auto& sequence : running_) {
    if (runnable(*sequence) > 1) choose(sequence);
  }
  while (rows_left > 0 && bulky_left > 0 && admit_next()) choose(running_.back());
  const bool lacks_memory = row_limit_ < cache_.groups().step_tokens;
  if (speculator_) speculator_->choose(chosen, {lacks_memory ? 0 : std::max(rows_left, 0), bulky_left}, cache_);
  return chosen;
}

PlannedStep Scheduler::plan() {
  retire_finished();
  for (const auto& sequence : running_) {
    index_written_pages(*sequence);
    if (!sequence->is_at_start()) cache_.commit(sequence->table, sequence->computed());
  }
  make_room_for_running();

  std::vector<Turn> turns = choose_rows();
  std::ranges::stable_sort(turns, {}, [](const Turn& turn) { return turn.checked > 0 ? 0 : std::min(turn.rows, 2); });
  PlannedStep step;
  for (const Turn& turn : turns) {
    turn.sequence->schedule(turn.rows, turn.checked, turn.lookahead, cache_, step.batch);
    step.batch.checking += turn.checked > 0 ? 1 : 0;
    step.output_owners.resize(step.batch.outputs.size(), turn.sequence.get());
    step.members.push_back(turn.sequence);
  }
  if (speculator_) speculator_->add_passes(turns, step);
  Batch& batch = step.batch;
  if (!batch.embeddings.empty()) batch.embeddings.resize(batch.rows.size() * padded(spec_.embedding));
  step.hidden.resize(HiddenLayout(spec_, batch.hidden_states).floats(static_cast<int>(batch.rows.size())));
  return step;
}

void Scheduler::commit(PlannedStep& step, const StepResult& result) {
  constexpr int kStepsBetweenTries = 256;
  if (++counts_.steps % kStepsBetweenTries == 0) row_limit_ = std::min(2 * row_limit_, cache_.groups().step_tokens);
  const auto vocabulary = static_cast<size_t>(spec_.vocabulary);
  for (size_t index = 0; index < step.output_owners.size(); ++index) {
    const Output& output = step.batch.outputs[index];
    OutputResult own{result.sampled[index], result.top_logits.subspan(output.top.begin, output.top.size())};
    if (output.copy_to >= 0) own.logits = {result.logits + output.copy_to * vocabulary, vocabulary};
    Sequence& owner = *step.output_owners[index];
    counts_.drafted_tokens -= owner.drafts.drafted;
    counts_.accepted_tokens -= owner.drafts.accepted;
    try {
      owner.accept(own);
    } catch (const std::bad_alloc&) {
      owner.fail(std::current_exception());
    }
    counts_.drafted_tokens += owner.drafts.drafted;
    counts_.accepted_tokens += owner.drafts.accepted;
  }
  for (size_t index = 0; index < step.members.size(); ++index) {
    step.members[index]->end_step(step.batch, step.batch.sequences[index], step.hidden);
    retire_if_waiting(*step.members[index]);  // It may have been pre-empted while the step ran.
  }
  if (speculator_) speculator_->commit(step, result);
}

void Scheduler::withdraw(const PlannedStep& step, const std::exception_ptr& error) {
  const int rows = step.batch.size().rows;
  for (size_t index = 0; index < step.members.size(); ++index) {
    step.members[index]->unschedule(step.batch.sequences[index].size());
  }
  const bool is_smallest = (rows == 1 || (row_limit_ == 1 && step.members.size() == 1)) && step.draft_owners.empty();
  if (is_smallest || (!spec_.causal && step.members.size() == 1)) return step.members.front()->fail(error);
  row_limit_ = std::max(std::min(rows, row_limit_) / 2, 1);
}

void Scheduler::fail_all(const std::exception_ptr& error) {
  for (const auto& sequence : running_) sequence->fail(error);
  for (const auto& [id, sequence] : std::exchange(waiting_, {})) {
    sequence->fail(error);
    retire(*sequence);
  }
  retire_finished();
}

void Scheduler::clear_cache(bool forgets_pages) {
  for (auto& [id, kept] : std::exchange(kept_, {})) cache_.release(kept.table);
  cache_.clear(forgets_pages);
}

SchedulerStats Scheduler::stats() const {
  SchedulerStats stats = counts_;
  stats.running = static_cast<int>(running_.size());
  stats.waiting = static_cast<int>(waiting_.size());
  stats.pages_in_use = cache_.pool().in_use();
  stats.pages_cached = cache_.pool().cached();
  stats.page_capacity = cache_.pool().capacity();
  stats.token_capacity = token_capacity_;
  return stats;
}

void Scheduler::retire(Sequence& sequence) {
  if (sequence.leaves_cache())
    kept_[sequence.id()] = {cache_.share(sequence.table, ceil_div(sequence.length(), kPageTokens)), sequence.length()};
  index_written_pages(sequence);
  cache_.release(sequence.table);
  cache_.release(sequence.past);
}

void Scheduler::retire_finished() {
  std::erase_if(running_, [&](const std::shared_ptr<Sequence>& sequence) {
    if (!sequence->finished()) return false;
    eventual_pages_ -= eventual_pages(*sequence);
    retire(*sequence);
    return true;
  });
}

/// Must follow whatever can finish a sequence that waits.
void Scheduler::retire_if_waiting(Sequence& sequence) {
  if (!sequence.finished()) return;
  if (const auto entry = waiting_.extract(sequence.id())) retire(sequence);
}

// Decoding waits for memory and prompts for arithmetic, and so for power. Both gain if prompts are spread over the
// steps that decoding needs anyway. But an expert gets only a few of a step's rows, and waits for memory in any case.
int Scheduler::rows_of_next_step() const {
  constexpr int kLeastPromptRowsWhileDecoding = 1536;
  constexpr int kRoundRows = 1024;  // Four tiles of a large product. A few rows more would add a round of tiles.
  constexpr int kLeastPromptRows = 256;
  if (pace_.is_flat) return row_limit_;
  int decoding = 0;
  bool streams = false;
  for (const auto& sequence : running_) {
    if (!decodes(*sequence)) continue;
    ++decoding;
    streams = streams || sequence->request()->spec().notifier;
  }
  if (streams)
    return std::min(row_limit_,
                    std::max(pace_.rows_while_streaming, static_cast<int>(running_.size()) + kLeastPromptRows));
  if (decoding == 0 || has_experts_) return row_limit_;
  return std::min(row_limit_, round_up(decoding + kLeastPromptRowsWhileDecoding, kRoundRows));
}

int Scheduler::decode_rows_of_next_step() const {
  if (stages_ == 1) return INT32_MAX;
  const auto decoding = std::ranges::count_if(running_, [&](const auto& sequence) { return decodes(*sequence); });
  return ceil_div(static_cast<int>(decoding), stages_);
}

// Stages idle while a pipeline fills and drains, for a time that grows with the step. But small steps multiply slowly.
// So steps are large while much is left to do, and shrink towards the end.
int Scheduler::rows_in_pipeline(int64_t pending, int decode_rows, int step_tokens, int stages) {
  constexpr int kStepsForEachStage = 2;
  constexpr int kSmallestShare = 4;  // Of a whole step, as is the next.
  constexpr int kRoundedToShare = 16;
  if (stages == 1) return step_tokens;
  const int least = ceil_div(step_tokens, kSmallestShare);
  const auto rows =
      round_up<int64_t>(pending / (int64_t{kStepsForEachStage} * stages), ceil_div(step_tokens, kRoundedToShare));
  return static_cast<int>(
      std::min<int64_t>(std::max<int64_t>({rows, least, decode_rows + ceil_div(least, 2)}), step_tokens));
}

int Scheduler::prompt_rows_of_next_step(int decode_rows) const {
  constexpr int kCountedWaiting = 256;
  if (stages_ == 1) return INT32_MAX;
  int64_t pending = 0;
  for (const auto& sequence : running_) pending += decodes(*sequence) ? 0 : sequence->runnable();
  auto next = waiting_.begin();
  for (int counted = 0; counted < kCountedWaiting && next != waiting_.end(); ++counted, ++next)
    pending += next->second->runnable();
  return rows_in_pipeline(pending, decode_rows, cache_.groups().step_tokens, stages_) - decode_rows;
}

void Scheduler::restart(Sequence& sequence) {
  cache_.release(sequence.table);
  sequence.restart();
}

void Scheduler::make_room_for_running() {
  for (size_t index = 0; index < running_.size();) {
    Sequence& sequence = *running_[index];
    if (sequence.switches_rotary()) restart(sequence);
    if (runnable(sequence) == 0 || give_pages(sequence)) {
      ++index;
      continue;
    }
    restart(*running_.back());
    ++counts_.preemptions;
    eventual_pages_ -= eventual_pages(*running_.back());
    waiting_.emplace(running_.back()->id(), running_.back());
    running_.pop_back();
  }
}

// Beside its window, a prompt holds its rows of a step. All prompts together hold those of two.
bool Scheduler::could_hold_all_with(const Sequence& next) const {
  const CacheGroups& groups = cache_.groups();
  const int64_t windowed = groups.size() - std::ranges::count(groups.windows, 0);
  const int64_t of_prompts = 2 * windowed * ceil_div(groups.step_tokens, kPageTokens);
  return eventual_pages_ + eventual_pages(next) + of_prompts <= cache_.pool().capacity();
}

bool Scheduler::admit_next() {
  if (waiting_.empty()) return false;
  Sequence& next = *waiting_.begin()->second;
  if (next.awaits_result()) return false;
  if (std::ssize(running_) >= kHopefulSequences && !could_hold_all_with(next)) return false;
  next.switches_rotary();
  share_start(next);
  if (shares_prefixes(next) && (is_being_written(next) || awaits_snapshot(next))) {
    cache_.release(next.table);
    return false;
  }
  if (!start(next)) {
    if (running_.empty()) fail_for_lack_of_pages(next);
    retire_if_waiting(next);
    return false;
  }
  eventual_pages_ += eventual_pages(next);
  running_.push_back(std::move(waiting_.extract(waiting_.begin()).mapped()));
  return true;
}

bool Scheduler::give_pages(Sequence& sequence) {
  if (!sequence.table.held.empty())
    return cache_.reserve(sequence.table, sequence.computed(), sequence.length(), sequence.images().longest_uncut());
  share_start(sequence);
  return start(sequence);
}

/// Takes the whole pages that others have written for it.
void Scheduler::share_start(Sequence& sequence) {
  const RequestSpec& spec = sequence.request()->spec();
  if (shares_prefixes(sequence)) {
    sequence.table = cache_.match_prefix(sequence.root(), sequence.skippable());
    return;
  }
  const int shared = ceil_div(spec.past_length, kPageTokens) - (sequence.copies_last_past_page ? 1 : 0);
  sequence.table = cache_.share(sequence.past, shared);
  sequence.table.slides = slides(spec);
  if (sequence.copies_last_past_page) cache_.borrow(sequence.table, sequence.past, shared);
}

/// Adds its own pages, or else gives back the shared ones. It borrows last, so that this cannot keep it from starting.
bool Scheduler::start(Sequence& sequence) {
  PageTable& table = sequence.table;
  while (!cache_.reserve(table, std::max(sequence.computed(), table.indexed * kPageTokens), sequence.length(),
                         sequence.images().longest_uncut())) {
    // A snapshot is held beside its copy. If no other sequence will make room for both, it does without.
    const bool does_without = sequence.takes_snapshots && table.indexed > 0 && running_.empty();
    cache_.release(table);
    if (!does_without) return false;
    table = cache_.match_prefix(sequence.root(), {});
  }
  if (shares_prefixes(sequence))
    counts_.prefix_hit_tokens += sequence.skip_indexed(cache_.match_part(table, sequence.skippable()));
  return true;
}

// Only between steps, when none can be withdrawn any more. A later step finds the pages written, as steps run in order.
void Scheduler::index_written_pages(Sequence& sequence) {
  if (shares_prefixes(sequence) && !sequence.is_at_start())
    cache_.index(sequence.table, sequence.written(), sequence.finished());
}

/// Has a snapshot taken now if one is due, and cuts `rows` at the next.
int Scheduler::rows_up_to_snapshot(Sequence& sequence, int rows) {
  const int computed = sequence.computed();
  if (sequence.next_snapshot(computed) == computed)
    cache_.take_snapshot(sequence.table, computed, sequence.has_left_prompt());
  return std::min(rows, sequence.next_snapshot(computed + 1) - computed);
}

/// Whether a running prompt is on its way to a snapshot that `wanting` could go on from, or has yet to show where the
/// two part.
bool Scheduler::awaits_snapshot(const Sequence& wanting) const {
  if (!wanting.takes_snapshots) return false;
  return std::ranges::any_of(running_, [&](const auto& other) {
    const Snapshot& taken = other->table.snapshot;
    const bool has_taken = !taken.pages.empty() && !taken.is_passing;
    if (!shares_prefixes(*other) || (other->has_left_prompt() && !has_taken) || other->root() != wanting.root())
      return false;
    const CacheManager::Tokens tokens = wanting.skippable();
    const auto common = (std::ranges::mismatch(tokens, other->skippable()).in1 - tokens.begin()) / kPageTokens;
    const int next = has_taken ? taken.page : other->next_snapshot(other->computed()) / kPageTokens;
    return (next > wanting.table.indexed && next <= common) ||
           (other->table.indexed < common && wanting.table.known < common);
  });
}

/// Whether a running prompt has yet to write the first page that `wanting` did not find.
bool Scheduler::is_being_written(const Sequence& wanting) const {
  const auto next_page = [&](const Sequence& sequence) {
    const size_t first = size_t{kPageTokens} * wanting.table.indexed;
    const CacheManager::Tokens tokens = sequence.skippable();
    return first + kPageTokens <= tokens.size() ? tokens.subspan(first, kPageTokens) : tokens.first(0);
  };
  return !next_page(wanting).empty() && std::ranges::any_of(running_, [&](const auto& other) {
    return shares_prefixes(*other) && other->table.prefix == wanting.table.prefix &&
           std::ranges::equal(next_page(*other), next_page(wanting));
  });
}

void Scheduler::fail_for_lack_of_pages(Sequence& sequence) {
  const int64_t capacity =
      slides(sequence.request()->spec())
          ? token_capacity_
          : int64_t{kPageTokens} * ((cache_.pool().capacity() - cache_.groups().state_pages) / cache_.groups().size());
  std::string reason = "the device has no memory left for it to grow; free some";
  if (!kept_.empty()) reason = "the caches of earlier calls fill it; drop some";
  if (sequence.length() > capacity) reason = str_cat("it is capped at ", capacity, " tokens; raise kv_cache_bytes");
  sequence.fail(std::make_exception_ptr(Error(
      ErrorKind::OutOfMemory,
      str_cat("the KV cache cannot hold a sequence of ", sequence.length(), " tokens: ", reason, ", use more ranks, ",
              speculator_ ? "do without speculation (--no-speculate), " : "", "or shorten the request"))));
}

}  // namespace shardwise
