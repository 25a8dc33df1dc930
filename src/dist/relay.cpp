#include "dist/relay.hpp"

#include <algorithm>
#include <utility>

#include "dist/barrier.hpp"

namespace shardwise {

void Relay::transfer(std::span<const std::byte> bytes, int to, std::span<const size_t> expected) {
  constexpr Seconds kBetweenLooks{0.02};
  const uint64_t round = ++rounds_;
  throw_if_lost(round);
  to_ = to;
  outgoing_.assign(bytes.begin(), bytes.end());
  for (int other = 0; other < size(); ++other) incoming_[other].resize(other == rank_ ? 0 : expected[other]);
  posted_.add(1);

  const auto deadline = std::chrono::steady_clock::now() + timeout_;
  while (!delivered_.wait_for(round, kBetweenLooks)) {
    if (std::chrono::steady_clock::now() > deadline) {
      report({ErrorKind::Timeout, timeout_message(rank_, awaited_, timeout_), 0});
    }
    throw_if_lost(round);
  }
}

void Relay::throw_if_lost(uint64_t round) const {
  if (const auto found = failure(); found && round > found->rounds) fail(found->kind, found->reason);
}

void Relay::leave(const Error& reason) {
  report({reason.kind(), reason.what(), delivered_.value()});
  const std::scoped_lock lock(mutex_);
  if (!left_.exchange(true)) posted_.add(1);
  changed_.notify_all();
}

std::optional<Relay::Failure> Relay::failure() const {
  const std::scoped_lock lock(mutex_);
  return failure_;
}

bool Relay::next_round() {
  if (!left_) posted_.wait(delivered_.value() + 1);
  return !left_;
}

std::span<std::byte> Relay::outgoing(int to) {
  return to != rank_ && (to_ == kEveryone || to_ == to) ? std::span(outgoing_) : std::span<std::byte>();
}

void Relay::report(Failure failure) {
  const std::scoped_lock lock(mutex_);
  if (failure_) {
    failure_->rounds = std::min(failure_->rounds, failure.rounds);
  } else {
    failure_ = std::move(failure);
  }
  changed_.notify_all();
}

std::optional<Relay::Failure> Relay::wait_for_failure(Seconds patience) const {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, patience, [&] { return failure_.has_value(); });
  return failure_;
}

void Relay::wait_until_left() const {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return left_.load(); });
}

}  // namespace shardwise
