#include "runtime/decoding/speculator.hpp"

#include <algorithm>

#include "runtime/decoding/draft_passes.hpp"

namespace shardwise {
namespace {

bool reserve_beyond(const Turn& turn, int positions, CacheManager& cache) {
  Sequence& sequence = *turn.sequence;
  return cache.reserve(sequence.table, sequence.computed(), sequence.latest_position() + 1 + positions);
}

/// The output of a step's drafter that fills a slot.
const Output& output_for(const Drafting& drafting, int slot) {
  const auto fills = [&](const DraftPass& pass) { return pass.shape.first_slot <= slot; };
  const DraftPass& pass = *std::find_if(drafting.passes.rbegin(), drafting.passes.rend(), fills);
  return drafting.outputs[pass.first_output + slot - pass.shape.first_slot];
}

DraftReport report(const Sequence& sequence, const DraftSlots& slots, const Batch& batch, const StepResult& result) {
  DraftReport round{static_cast<int>(sequence.tokens().size()), sequence.drafts.tokens};
  for (int draft = 0; draft < slots.count; ++draft) {
    const Range top = output_for(batch.drafting, slots.at(draft)).top;
    std::vector<TopLogit>& logits =
        round.logits.emplace_back(result.top_logits.begin() + top.begin, result.top_logits.begin() + top.end);
    std::ranges::sort(logits, &TopLogit::precedes);
  }
  return round;
}

}  // namespace

Speculator::Speculator(const ModelSpec& model, const Speculation& options, const DraftPolicy& policy)
    : options_(options), policy_(policy), most_drafts_(options.most_drafts(model)) {}

/// Negative if the length adapts.
int Speculator::fixed_drafts(const Sequence& sequence) const {
  const int own = sequence.request()->spec().fixed_drafts;
  return own >= 0 || options_.fixed_drafts == 0 ? own : options_.fixed_drafts;
}

int Speculator::longest_draft(const Sequence& sequence) const {
  const int fixed = fixed_drafts(sequence);
  return fixed >= 0 ? std::min(fixed, most_drafts_) : most_drafts_;
}

int Speculator::most_checked(const Sequence& sequence) const {
  return std::clamp(sequence.run_limit() - 1 - sequence.latest_position(), 0, longest_draft(sequence));
}

/// The tokens that a draft model must run before it can draft.
int Speculator::lag(const Sequence& sequence) const {
  if (options_.drafter->kind != DraftKind::Model || sequence.drafts.pending.count > 0) return 0;
  return sequence.computed() - sequence.drafts.drafter_computed;
}

bool Speculator::needs_results(std::span<const std::shared_ptr<Sequence>> running) const {
  const auto is_unknown = [&](const std::shared_ptr<Sequence>& sequence) {
    if (sequence->finished() || !sequence->awaits_token()) return false;
    const int drafts = sequence->drafts.pending.count;
    if (drafts == 0) return sequence->unsettled_drafts() > 0;
    return sequence->rules_need_tokens() || sequence->latest_position() + drafts >= sequence->run_limit();
  };
  return std::ranges::any_of(running, is_unknown) || (options_.lookup && expects_lookup(running));
}

// Waiting is worth it if drafts would be, given that the token in flight has yet to continue the match.
bool Speculator::expects_lookup(std::span<const std::shared_ptr<Sequence>> running) const {
  if (load_.spare_rows == 0) return false;
  std::vector<DraftCandidate> candidates;
  for (const auto& sequence : running) {
    if (!sequence->decodes() || !sequence->awaits_token()) continue;
    const int most = most_checked(*sequence);
    if (most > 0 && fixed_drafts(*sequence) > 0) return true;
    sequence->drafts.lookup.follow(sequence->tokens());
    candidates.push_back({sequence->drafts.lookup.chances(1), most, sequence->length()});
  }
  return std::ranges::any_of(policy_.choose(candidates, load_), [](int length) { return length > 0; });
}

std::vector<int> Speculator::lengths_for(std::span<Turn* const> turns, std::span<const DraftCandidate> candidates,
                                         const DraftPolicy::Load& load) const {
  std::vector<int> lengths = policy_.choose(candidates, load);
  for (size_t index = 0; index < turns.size(); ++index) {
    if (fixed_drafts(*turns[index]->sequence) >= 0) lengths[index] = candidates[index].most;
  }
  return lengths;
}

void Speculator::look_up(std::span<Turn* const> turns, DraftPolicy::Load load) const {
  std::vector<DraftCandidate> candidates;
  for (const Turn* turn : turns) {
    Sequence& sequence = *turn->sequence;
    SuffixLookup& lookup = sequence.drafts.lookup;
    lookup.follow(sequence.tokens());
    candidates.push_back({lookup.chances(), sequence.awaits_token() ? 0 : most_checked(sequence), sequence.length()});
  }
  load.waits_for_host = false;  // That is done.
  const std::vector<int> lengths = lengths_for(turns, candidates, load);
  for (size_t index = 0; index < turns.size(); ++index) {
    Sequence& sequence = *turns[index]->sequence;
    DraftState& state = sequence.drafts;
    if (sequence.awaits_token()) continue;
    state.tokens = state.lookup.matched() > 0 ? state.lookup.draft(sequence.tokens(), lengths[index])
                                              : std::vector<int32_t>(lengths[index]);
  }
}

// A drafter that has backed off learns nothing, so what is known of it fades until it is worth another try. Catching up
// is expected to pay for as many steps as the answer has had, since answers that are long tend to go on.
DraftCandidate Speculator::drafter_candidate(const Turn& turn) const {
  constexpr float kKept = 0.99F;
  constexpr int kLeastHorizon = 64;
  Sequence& sequence = *turn.sequence;
  sequence.drafts.acceptance.age(kKept);
  const int left = sequence.longest() - sequence.length();
  const int generated = sequence.length() - static_cast<int>(sequence.request()->spec().prompt.size());
  DraftCandidate candidate{.most = std::clamp(left - 2, 0, longest_draft(sequence)),
                           .context = sequence.length(),
                           .catching_up = static_cast<float>(lag(sequence)) /
                                          static_cast<float>(std::min(left, std::max(generated, kLeastHorizon)))};
  float chance = 1;
  for (float& each : candidate.chances) each = chance *= sequence.drafts.acceptance.rate();
  return candidate;
}

void Speculator::order_drafts(std::span<Turn* const> turns, const DraftPolicy::Load& load, CacheManager& cache) const {
  std::vector<DraftCandidate> candidates(turns.size());
  std::ranges::transform(turns, candidates.begin(), [&](const Turn* turn) { return drafter_candidate(*turn); });
  const std::vector<int> lengths = lengths_for(turns, candidates, load);
  const bool has_block = options_.drafter->kind == DraftKind::Block;
  const int lookahead = has_block ? options_.drafter->block_rows() : std::ranges::max(lengths);
  int catch_up_rows = cache.groups().step_tokens;
  int pass_rows = std::max(cache.groups().step_tokens, kMaxDecodeRun);
  for (size_t index = 0; index < turns.size(); ++index) {
    Turn& turn = *turns[index];
    if (lengths[index] == 0) continue;
    const int behind = lag(*turn.sequence);
    catch_up_rows -= turn.catch_up = std::min(behind, catch_up_rows);
    pass_rows -= has_block ? lookahead : 1;
    if (turn.catch_up < behind || pass_rows < 0 || !reserve_beyond(turn, turn.checked + lookahead, cache)) continue;
    turn.drafts = lengths[index];
    turn.lookahead = lookahead;
  }
}

void Speculator::choose(std::span<Turn> turns, Room room, CacheManager& cache) {
  load_ = {.spare_rows = room.rows, .waits_for_host = options_.lookup};
  std::vector<Turn*> decoding;
  for (Turn& turn : turns) {
    load_.rows += turn.rows;
    if (!turn.sequence->decodes()) continue;
    load_.context += turn.sequence->length();
    load_.waits_for_host = load_.waits_for_host || turn.sequence->rules_need_tokens();
    decoding.push_back(&turn);
  }
  if (decoding.empty() || room.rows == 0) return;
  if (options_.lookup) look_up(decoding, load_);
  for (Turn* turn : decoding) {
    const Sequence& sequence = *turn->sequence;
    const int made =
        sequence.awaits_token() ? sequence.drafts.pending.count : static_cast<int>(sequence.drafts.tokens.size());
    const bool is_bulky = sequence.has_bulky_outputs();
    const int checked = std::min({made, most_checked(sequence), room.rows, is_bulky ? room.bulky_outputs : made});
    if (checked == 0 || !reserve_beyond(*turn, checked, cache)) continue;
    turn->checked = checked;
    room = {room.rows - checked, room.bulky_outputs - (is_bulky ? checked : 0)};
  }
  if (options_.drafter) order_drafts(decoding, load_, cache);
}

void Speculator::add_passes(std::span<const Turn> turns, PlannedStep& step) const {
  const auto generates = [](const Turn& turn) { return !turn.sequence->request()->spec().is_pass(); };
  if (!options_.drafter || std::ranges::none_of(turns, generates)) return;
  Batch& batch = step.batch;
  DraftPasses passes(*options_.drafter, options_.reported_logits, batch);
  std::vector<int32_t> next_tokens;
  std::vector<DraftPasses::Member> members;
  for (size_t index = 0; index < turns.size(); ++index) {
    const Turn& turn = turns[index];
    Sequence& sequence = *turn.sequence;
    next_tokens.push_back(sequence.next_token());
    if (int& computed = sequence.drafts.drafter_computed; turn.catch_up > 0) {
      passes.catch_up(batch.rows[batch.sequences[index].begin], computed,
                      sequence.tokens().subspan(computed, turn.catch_up));
      computed += turn.catch_up;
    }
    if (turn.drafts == 0) continue;
    members.push_back({{sequence.next_slot, sequence.next_slot + 1 + turn.checked},
                       batch.rows[batch.sequences[index].end - 1].position + 1 + turn.lookahead});
    step.draft_owners.emplace_back(&sequence, DraftSlots{.count = turn.drafts});
  }
  if (options_.drafter->kind != DraftKind::Model) passes.follow_rows(next_tokens);
  if (members.empty()) return;

  const DraftSlots first = passes.draft(members, std::ranges::max(turns, {}, &Turn::drafts).drafts);
  for (int index = 0; index < std::ssize(members); ++index) {
    auto& [sequence, slots] = step.draft_owners[index];
    sequence->drafts.pending = slots = {first.first + index, first.pitch, slots.count};
    sequence->next_slot = batch.drafting.acceptance.token_slot + index;
  }
}

void Speculator::commit(const PlannedStep& step, const StepResult& result) const {
  for (const auto& [sequence, slots] : step.draft_owners) {
    if (sequence->finished() || sequence->is_at_start()) continue;
    DraftState& state = sequence->drafts;
    for (int draft = 0; draft < slots.count; ++draft)
      state.tokens.push_back(std::max(result.sampled[slots.at(draft)].token, 0));
    state.drafter_computed = static_cast<int>(sequence->tokens().size()) - 1;
    if (!options_.reports_drafts) continue;
    const DraftReport round = report(*sequence, slots, step.batch, result);
    sequence->request()->publish([&](Progress& progress) { progress.drafts.push_back(round); });
  }
}

}  // namespace shardwise
