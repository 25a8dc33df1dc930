#include "runtime/decoding/draft_passes.hpp"

#include <algorithm>

namespace shardwise {
namespace {

constexpr int kSlotsTogether = 2;  // Ranks exchange slots 16 bytes at a time.

}  // namespace

DraftPass& DraftPasses::begin_pass() {
  return out_.passes.emplace_back(DraftPass{.first_row = static_cast<int>(out_.rows.size()),
                                            .first_sequence = static_cast<int>(out_.sequences.size()),
                                            .first_output = static_cast<int>(out_.outputs.size())});
}

void DraftPasses::follow_rows(std::span<const int32_t> next_tokens) {
  StepShape& shape = begin_pass().shape = describe(batch_);
  shape.output_count = shape.whole_rows = 0;
  shape.lists_top_k = false;
  out_.sequences = batch_.sequences;
  for (size_t sequence = 0; sequence < batch_.sequences.size(); ++sequence) {
    const Range rows = batch_.sequences[sequence];
    for (int index = rows.begin; index < rows.end; ++index) {
      const BatchRow& row = batch_.rows[index];
      const int32_t next = index + 1 < rows.end ? batch_.rows[index + 1].token : next_tokens[sequence];
      out_.rows.push_back({next, DraftRow::Base::Row, index, 0, row.page_table, row.state_pages});
    }
  }
  for (int slot = 0; slot < std::ssize(batch_.outputs); ++slot) out_.rows[batch_.outputs[slot].row].token = ~slot;
}

void DraftPasses::catch_up(const BatchRow& own, int position, std::span<const int32_t> tokens) {
  if (out_.passes.empty()) begin_pass();
  StepShape& shape = out_.passes.back().shape;
  const auto count = static_cast<int>(tokens.size());
  for (const int32_t token : tokens)
    out_.rows.push_back({token, DraftRow::Base::Start, 0, position++, own.page_table, own.state_pages});
  out_.sequences.push_back({shape.row_count, shape.row_count + count});
  shape.row_count += count;
  ++shape.sequence_count;
  shape.max_query_len = std::max(shape.max_query_len, count);
  shape.max_context = std::max(shape.max_context, position);
}

DraftRow DraftPasses::row_of(const Member& member, int32_t token, int slot, int offset) const {
  const BatchRow& own = batch_.rows[batch_.outputs[member.outputs.begin].row];
  return {token, DraftRow::Base::Slot, slot, offset, own.page_table, own.state_pages};
}

void DraftPasses::add_run(std::span<const DraftRow> rows, const Member& member) {
  StepShape& shape = out_.passes.back().shape;
  const auto count = static_cast<int>(rows.size());
  out_.rows.insert(out_.rows.end(), rows.begin(), rows.end());
  out_.sequences.push_back({shape.row_count, shape.row_count + count});
  shape.decode_rows = shape.row_count += count;
  shape.decode_sequences = ++shape.sequence_count;
  shape.max_query_len = shape.max_decode_run = count;
  shape.max_context = shape.max_decode_context = std::max(shape.max_decode_context, member.context);
  shape.mean_decode_context = shape.max_decode_context;
}

// A draft is drawn as its token will be, as far as that is cheap: from a shortlist, and with the penalties of the
// tokens that the host knows.
void DraftPasses::add_output(int row, const Member& member) {
  const Output& own = batch_.outputs[member.outputs.begin];
  Output output{.row = row, .options = own.options, .seed = own.seed};
  if (spec_.token_ids.empty()) {
    output.penalised = own.penalised;
    output.additive = own.additive;
  } else {
    output.options.repetition_penalty = 1;
  }
  if (output.needs_whole_row()) output.options.top_k = kMaxShortlistTopK;
  output.top = batch_.add_top_logits(reported_logits_);
  out_.outputs.push_back(output);
  StepShape& shape = out_.passes.back().shape;
  ++shape.output_count;
  shape.lists_top_k = shape.lists_top_k || output.options.has_top_k();
}

void DraftPasses::add_next(std::span<const Member> members, const DraftSlots& slots, int draft) {
  const bool reads_state = spec_.kind == DraftKind::Mtp || spec_.kind == DraftKind::Eagle;
  const bool reads_two = spec_.kind == DraftKind::Model && draft == 0;  // No pass has run the last of the old drafts.
  StepShape& shape = begin_pass().shape;
  shape.first_slot = slots.at(draft);
  shape.lead = reads_state ? 2 : 1;
  shape.unsettled = draft == 0 ? 0 : draft + 1;
  for (int index = 0; index < std::ssize(members); ++index) {
    const Member& member = members[index];
    const int before = out_.acceptance.last_row_slot + index;
    const int slot = slots.at(draft - 1) + index;
    const DraftRow rows[] = {row_of(member, ~before, before, 0),
                             row_of(member, ~slot, before, draft + (reads_state ? 0 : 1))};
    add_run(std::span(rows).last(reads_two ? 2 : 1), member);
    add_output(shape.row_count - 1, member);
  }
}

void DraftPasses::draft_block(std::span<const Member> members, const DraftSlots& slots) {
  const int size = spec_.block_rows();
  const int first = spec_.anchor_drafts ? 0 : 1;
  StepShape& shape = begin_pass().shape;
  shape.first_slot = slots.first;
  shape.lead = 1 - first;
  std::vector<DraftRow> rows(size);
  for (int index = 0; index < std::ssize(members); ++index) {
    const int slot = out_.acceptance.token_slot + index;
    for (int row = 0; row < size; ++row)
      rows[row] = row_of(members[index], row == 0 ? ~slot : spec_.mask_token, slot, row);
    add_run(rows, members[index]);
  }
  for (int draft = 0; draft < slots.count; ++draft) {
    for (int index = 0; index < std::ssize(members); ++index) add_output(index * size + first + draft, members[index]);
  }
}

DraftSlots DraftPasses::draft(std::span<const Member> members, int count) {
  const auto sequences = static_cast<int>(members.size());
  const int pitch = round_up(sequences, kSlotsTogether);
  const int first = round_up(static_cast<int>(batch_.outputs.size()), kSlotsTogether);
  const bool in_turn = spec_.kind != DraftKind::Block || spec_.markov_rank > 0;
  const DraftSlots slots{first + 2 * pitch, in_turn ? pitch : sequences, count};
  out_.acceptance = {.sequences = sequences, .last_row_slot = first, .token_slot = first + pitch};
  out_.slots = round_up(slots.at(count), kSlotsTogether);
  for (const Member& member : members) out_.checked.push_back(member.outputs);
  if (spec_.kind == DraftKind::Block) draft_block(members, slots);
  for (int draft = 0; in_turn && draft < count; ++draft) add_next(members, slots, draft);
  return slots;
}

}  // namespace shardwise
