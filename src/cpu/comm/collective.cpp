#include "cpu/comm/collective.hpp"

#include <algorithm>
#include <utility>

namespace shardwise::cpu {
namespace {

size_t dense_bytes(int rows, int width) { return sizeof(float) * rows * width; }

/// The part of `update` that concerns some tokens.
ResidualUpdate for_tokens(ResidualUpdate update, Range tokens) {
  update.residual = update.residual.rows(tokens.begin, tokens.size());
  update.normed = update.normed.rows(tokens.begin, tokens.size());
  if (update.scales != nullptr) update.scales += ptrdiff_t{tokens.begin} * update.terms;
  return update;
}

/// An update without a norm is a copy, which all of the rank's threads share.
void copy_float_rows(CpuBackend& backend, Rows from, Rows to) {
  if (!from.empty()) backend.normalize({.residual = from, .normed = to});
}

}  // namespace

CpuCollective::CpuCollective(CollectivePlan plan, std::unique_ptr<Transport> transport, CpuBackend& backend)
    : plan_(std::move(plan)),
      transport_(std::move(transport)),
      backend_(backend),
      sizes_(plan_, {}, transport_->spans_hosts()),
      terms_(plan_.slots.size()) {}

void CpuCollective::reserve(const CollectiveSize& size) {
  sizes_ = {plan_, size, transport_->spans_hosts()};
  std::vector<size_t> outbox_bytes(ranks());
  for (int other = 0; other < ranks(); ++other) outbox_bytes[other] = sizes_.outbox_bytes(other);
  transport_->reserve(outbox_bytes, sizes_.inbox_bytes(rank()));
}

Partials CpuCollective::partials(int rows) {
  const CollectivePlan::Share& share = plan_.shares[rank()];
  std::byte* outbox = transport_->outbox_for(share.partials_bytes(rows, sizes_.hidden()));
  return {dense_rows(outbox, DType::Float32, rows, sizes_.hidden()), share.parts};
}

void CpuCollective::all_reduce_add_norm(Partials mine, const ResidualUpdate& update) {
  const int tokens = update.residual.count;
  if (!sizes_.is_two_shot(tokens)) {
    exchange_all_partials(mine);
    return backend_.sum_and_normalize(terms_, update);
  }
  scatter_partials(mine, update);
  backend_.sum_and_normalize(terms_, for_tokens(update, owned_rows(tokens, ranks(), rank())));
  all_gather_rows(update.normed);
}

void CpuCollective::exchange_all_partials(Partials mine) {
  const size_t part_bytes = dense_bytes(mine.first.count, mine.first.width);
  transport_->exchange(1, [&](int from, int, int) { return Extent{.bytes = part_bytes * plan_.shares[from].parts}; });
  std::ranges::transform(plan_.slots, terms_.begin(), [&](const SumSlot& slot) -> const float* {
    if (slot.rank < 0) return nullptr;
    return reinterpret_cast<const float*>(transport_->received(slot.rank, 0) + part_bytes * slot.part);
  });
}

void CpuCollective::scatter_partials(Partials mine, const ResidualUpdate& update) {
  const int tokens = update.residual.count;
  const size_t token_bytes = dense_bytes(update.terms, mine.first.width);
  const int most_parts = std::ranges::max(plan_.shares, {}, &CollectivePlan::Share::parts).parts;
  transport_->exchange(most_parts, [&](int from, int to, int part) {
    if (part >= plan_.shares[from].parts) return Extent{};
    const Range owned = owned_rows(tokens, ranks(), to);
    return Extent{.offset = token_bytes * (part * tokens + owned.begin), .bytes = token_bytes * owned.size()};
  });
  std::ranges::transform(plan_.slots, terms_.begin(), [&](const SumSlot& slot) {
    return slot.rank < 0 ? nullptr : reinterpret_cast<const float*>(transport_->received(slot.rank, slot.part));
  });
}

void CpuCollective::normalize(const ResidualUpdate& update) {
  const int tokens = update.residual.count;
  if (!sizes_.is_two_shot(tokens)) return backend_.normalize(update);
  backend_.normalize(for_tokens(update, owned_rows(tokens, ranks(), rank())));
  all_gather_rows(update.normed);
}

void CpuCollective::all_gather_rows(Rows rows) {
  if (ranks() == 1) return;
  const auto owned_by = [&](int owner) { return owned_rows(rows, ranks(), owner); };
  const auto bytes_of = [&](int owner) { return dense_bytes(owned_by(owner).count, rows.width); };
  const auto packed = [&](int owner, std::byte* data) {
    return dense_rows(data, DType::Float32, owned_by(owner).count, rows.width);
  };
  copy_float_rows(backend_, owned_by(rank()), packed(rank(), transport_->outbox_for(bytes_of(rank()))));
  transport_->exchange(1, [&](int from, int, int) { return Extent{.bytes = bytes_of(from)}; });
  for (int step = 1; step < ranks(); ++step) {  // Each starts at its neighbour, so that all outboxes are read at once.
    const int other = (rank() + step) % ranks();
    copy_float_rows(backend_, packed(other, transport_->received(other, 0)), owned_by(other));
  }
}

void CpuCollective::gather_logits(Rows logits) {
  if (ranks() == 1) return;
  const int most = sizes_.logit_rows_at_once();
  for (int row = 0; row < logits.count; row += most)
    gather_some_logits(logits.rows(row, std::min(most, logits.count - row)));
}

void CpuCollective::gather_some_logits(Rows logits) {
  const auto width_of = [&](int owner) { return plan_.shares[owner].vocabulary.size(); };
  const auto bytes_of = [&](int owner) { return dense_bytes(logits.count, width_of(owner)); };
  const auto packed = [&](int owner, std::byte* data) {
    return dense_rows(data, DType::Float32, logits.count, width_of(owner));
  };
  if (rank() != 0) {
    copy_float_rows(backend_, logits.columns(0, width_of(rank())),
                    packed(rank(), transport_->outbox_for(bytes_of(rank()))));
  }
  transport_->exchange(
      1, [&](int from, int to, int) { return Extent{.bytes = to == 0 && from != 0 ? bytes_of(from) : 0}; });
  for (int other = 1; rank() == 0 && other < ranks(); ++other) {
    copy_float_rows(backend_, packed(other, transport_->received(other, 0)),
                    logits.columns(plan_.shares[other].vocabulary.begin, width_of(other)));
  }
}

void CpuCollective::gather(Rows mine, Rows all) {
  if (ranks() == 1) return;
  const size_t bytes = dense_bytes(mine.count, mine.width);
  if (rank() != 0) std::copy_n(mine.data, bytes, transport_->outbox_for(bytes));
  transport_->exchange(1, [&](int from, int to, int) { return Extent{.bytes = to == 0 && from != 0 ? bytes : 0}; });
  for (int other = 1; rank() == 0 && other < ranks(); ++other) {
    std::copy_n(transport_->received(other, 0), bytes, all.data + other * bytes);
  }
}

void CpuCollective::broadcast(int32_t* words, int count) {
  if (ranks() == 1) return;
  for (auto left = std::as_writable_bytes(std::span(words, count)); !left.empty();) {
    // At least a word, so that outbox_for() throws if nothing is reserved.
    const size_t bytes = std::min(left.size(), std::max(sizes_.broadcast_bytes_at_once(), sizeof(int32_t)));
    if (rank() == 0) std::copy_n(left.data(), bytes, transport_->outbox_for(bytes));
    transport_->exchange(1, [&](int from, int, int) { return Extent{.bytes = from == 0 ? bytes : 0}; });
    if (rank() != 0) std::copy_n(transport_->received(0, 0), bytes, left.data());
    left = left.subspan(bytes);
  }
}

}  // namespace shardwise::cpu
