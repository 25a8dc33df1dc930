#include "dist/relay.hpp"

#include <algorithm>
#include <new>
#include <utility>

#include "core/host.hpp"
#include "dist/barrier.hpp"

namespace shardwise {
namespace {

constexpr uint64_t kStageRounds = (uint64_t{1} << 20) - 1;  // The low bits of a round's number.
constexpr std::align_val_t kCacheLine{64};

}  // namespace

RelayMemory::RelayMemory(size_t bytes) : size_(bytes) {
  void* data = Host().has_room_for(bytes) ? operator new(bytes, kCacheLine, std::nothrow) : nullptr;
  if (data == nullptr) {
    fail(ErrorKind::OutOfMemory, "cannot allocate ", format_bytes(bytes),
         " for messages between hosts; free some memory, or send less at once");
  }
  data_.reset(static_cast<std::byte*>(data), [](std::byte* memory) { operator delete(memory, kCacheLine); });
}

void Round::clear() {
  std::ranges::fill(to, std::span<std::byte>());
  std::ranges::fill(from, std::span<std::byte>());
}

void Relay::transfer(const Round& round, int first_rank) {
  const int ranks = static_cast<int>(round.to.size());
  const uint64_t last_of_stage = number_ | kStageRounds;
  number_ = ranks == size() ? last_of_stage + 1 : std::min(number_ + 1, last_of_stage);
  throw_if_lost();

  posted_round_.clear();
  bool has_messages = false;
  for (int other = 0; other < ranks; ++other) {
    if (first_rank + other == rank_) continue;
    posted_round_.to[first_rank + other] = round.to[other];
    posted_round_.from[first_rank + other] = round.from[other];
    has_messages = has_messages || !round.to[other].empty() || !round.from[other].empty();
  }
  if (!has_messages) return finished_number_.store(number_);
  posted_round_.memory = round.memory;
  posted_number_ = number_;
  ++posts_;
  posted_.add(1);
  wait_for_delivery();
  posted_round_.memory = {};
}

void Relay::wait_for_delivery() {
  constexpr Seconds kBetweenLooks{0.02};
  const auto deadline = std::chrono::steady_clock::now() + timeout_;
  while (!delivered_.wait_for(posts_, kBetweenLooks)) {
    if (std::chrono::steady_clock::now() > deadline) {
      report({ErrorKind::Timeout, timeout_message(rank_, awaited_, timeout_), 0});
    }
    throw_if_lost();
  }
}

void Relay::throw_if_lost() const {
  if (const auto found = failure(); found && number_ > found->rounds) fail(found->kind, found->reason);
}

std::optional<Relay::Failure> Relay::failure_of_stage() const {
  auto found = failure();
  if (found && found->rounds > (number_ | kStageRounds)) return std::nullopt;
  return found;
}

void Relay::leave(const Error& reason) {
  report({reason.kind(), reason.what(), finished_number_});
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

void Relay::deliver() {
  finished_number_ = posted_number_;
  delivered_.add(1);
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
