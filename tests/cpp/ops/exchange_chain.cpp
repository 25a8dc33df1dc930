#include "exchange_chain.hpp"

#include <numeric>

namespace shardwise::op_tests {
namespace {

/// Whole numbers, so that every sum is exact.
float chain_input(int rank, int row, int column) { return static_cast<float>(pick(1 << 16, 60 + rank, row, column)); }

}  // namespace

ExchangeChain::ExchangeChain(Ranks& ranks, int all_reduces) : ranks_(ranks), scopes_(ranks.scopes()) {
  // Room for many terms lowers the one-shot's limit.
  const int limit = cuda::one_shot_rows(ranks[0].target().medium(), ranks.plan().ranks(), {.hidden = kHidden});
  ranks.reserve(kTwoShotRows, kHidden, limit / kOneShotRows);
  for (int index = 0; index < all_reduces; ++index) {
    const int kind = pick(8, 7, index, 0);
    add_link({.start = pick(kStarts, 8, index, 0)}, kind < 3 ? kTwoShotRows : 1 + kind % kOneShotRows);
    if (pick(8, 9, index, 0) == 0) add_link({.start = index % kStarts, .broadcasts = true}, 1);
  }
  for (int index = 0; index < ranks.size(); ++index) {
    Device& device = ranks[index];
    const auto value = [rank = device.collective().rank()](int row, int i) { return chain_input(rank, row, i); };
    const auto room = [&](int rows) { return device.output(DType::Float32, rows, kHidden, 0); };
    held_.push_back({.inputs = device.input(DType::Float32, {kTwoShotRows + kStarts, kHidden, value}, 0),
                     .poison = room(kMaxParts * kTwoShotRows),
                     .residual = room(kTwoShotRows),
                     .results = room(links_.back().results.end)});
  }
}

void ExchangeChain::add_link(Link link, int rows) {
  const auto first = static_cast<int>(expected_.size() / kHidden);
  link.results = {first, first + rows};
  links_.push_back(link);
  for (int i = 0; i < rows * kHidden; ++i) {
    float& sum = expected_.emplace_back();
    for (int rank = 0; rank < (link.broadcasts ? 1 : ranks_.plan().ranks()); ++rank)
      sum += chain_input(rank, link.start + i / kHidden, i % kHidden);
  }
}

Batch ExchangeChain::batch(bool captured) {
  Batch batch = make_decode_batch(1);
  if (!captured) batch.hidden_states = HiddenStates::All;
  return batch;
}

void ExchangeChain::issue(int index) const {
  Collective& collective = ranks_[index].collective();
  const Held& held = held_[index];
  const auto copy = [&](Rows from, Rows to) { ranks_[index].backend().embed({}, {}, from, to); };  // Zeros follow.
  copy({}, held.results);
  for (const Link& link : links_) {
    const int rows = link.results.size();
    const Rows result = held.results.rows(link.results.begin, rows);
    if (link.broadcasts) {
      copy(held.inputs.rows(link.start, rows), result);
      collective.broadcast(result.row<int32_t>(0), kHidden);
      continue;
    }
    const Partials mine = collective.partials(rows);
    copy(held.inputs.rows(link.start, rows), mine.first.rows(0, mine.count * rows));
    collective.all_reduce_add_norm(
        mine, {.residual = held.residual.rows(0, rows), .normed = result, .starts_residual = true});
    copy(held.poison, mine.first.rows(0, mine.count * rows));
  }
}

void ExchangeChain::run(bool captured) const {
  ranks_.run(batch(captured), [&](int index, const Step&) { issue(index); });
}

int ExchangeChain::count_wrong() const {
  int wrong = 0;
  for (int index = 0; index < ranks_.size(); ++index) {
    const std::vector<float> found =
        ranks_[index].read(held_[index].results.row<float>(0), static_cast<int>(expected_.size()));
    wrong =
        std::transform_reduce(found.begin(), found.end(), expected_.begin(), wrong, std::plus{}, std::not_equal_to{});
  }
  return wrong;
}

}  // namespace shardwise::op_tests
