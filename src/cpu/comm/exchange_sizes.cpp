#include "cpu/comm/exchange_sizes.hpp"

#include <algorithm>
#include <limits>

namespace shardwise::cpu {
namespace {

constexpr size_t kNever = std::numeric_limits<size_t>::max();

/// The most bytes of residual (tokens x hidden x 4) whose all-reduce is one-shot. Two-shot waits twice. In return a
/// rank sums and norms 1/N of the rows, and gets 2 (N - 1) / N of the bytes where one-shot brings N - 1 times them.
constexpr struct {
  size_t one_host = 128 << 10;
  size_t across_hosts = 128 << 10;
  size_t two_across_hosts = kNever;  // With one term for each token, two-shot would send as many bytes.
} kOneShotBytes;

size_t one_shot_bytes(int ranks, int terms, bool spans_hosts) {
  if (ranks == 1) return kNever;
  if (!spans_hosts) return kOneShotBytes.one_host;
  return ranks == 2 && terms == 1 ? kOneShotBytes.two_across_hosts : kOneShotBytes.across_hosts;
}

int one_shot_tokens(int ranks, const CollectiveSize& size, bool spans_hosts) {
  const size_t row_bytes = sizeof(float) * std::max(size.hidden, 1);
  return static_cast<int>(std::min<size_t>(size.rows, one_shot_bytes(ranks, size.terms, spans_hosts) / row_bytes));
}

}  // namespace

ExchangeSizes::ExchangeSizes(const CollectivePlan& plan, const CollectiveSize& size, bool spans_hosts)
    : plan_(&plan), size_(size), one_shot_tokens_(one_shot_tokens(plan.ranks(), size, spans_hosts)) {}

int ExchangeSizes::logit_rows_at_once() const {
  const size_t fitting = part_bytes(size_.rows) / (sizeof(float) * std::max(vocabulary().size(), 1));
  return std::max(1, static_cast<int>(std::min<size_t>(fitting, size_.whole_rows)));
}

size_t ExchangeSizes::gathered_bytes(Range columns) const {
  return size_.whole_rows == 0 ? 0 : sizeof(float) * logit_rows_at_once() * columns.size();
}

size_t ExchangeSizes::outbox_bytes(int rank) const {
  constexpr size_t kCacheLine = 64;
  const CollectivePlan::Share& share = plan_->shares[rank];
  const size_t partials = part_bytes(size_.rows) * std::max(share.parts, 1);
  if (rank == 0) return partials;
  const size_t words = sizeof(int32_t) * kMaxGatheredWords * size_.outputs;
  return round_up(std::max({partials, words, gathered_bytes(share.vocabulary)}), kCacheLine);
}

size_t ExchangeSizes::inbox_bytes(int rank) const {
  const int ranks = plan_->ranks();
  int other_parts = -plan_->shares[rank].parts;
  for (const CollectivePlan::Share& share : plan_->shares) other_parts += share.parts;
  const int summed_tokens = std::max(one_shot_tokens_, ceil_div(size_.rows, ranks));
  const size_t rows = std::max(part_bytes(summed_tokens) * other_parts, part_bytes(size_.rows));
  if (rank != 0) return rows;
  const size_t words = sizeof(int32_t) * kMaxGatheredWords * size_.outputs * (ranks - 1);
  return std::max({rows, words, gathered_bytes(vocabulary())});
}

}  // namespace shardwise::cpu
