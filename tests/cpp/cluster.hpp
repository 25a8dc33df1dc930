#pragma once

// The processes and hosts of a model, played by threads of the test.

#include <gtest/gtest.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "cpu/open.hpp"

namespace shardwise::comm_tests {

inline constexpr Seconds kTimeout{60};

/// Bytes, by sender and then receiver.
using Traffic = std::vector<std::vector<size_t>>;

inline Traffic no_traffic(int ranks) { return {static_cast<size_t>(ranks), std::vector<size_t>(ranks)}; }

/// Does for relays what distributed/relay.py does: it carries messages in order, and news of failures.
class FakeNetwork {
 public:
  explicit FakeNetwork(int ranks) : traffic_(no_traffic(ranks)) {
    for (int rank = 0; rank < ranks; ++rank) relays_.push_back(std::make_shared<Relay>(rank, ranks, kTimeout));
    for (const auto& relay : relays_) {
      threads_.emplace_back([this, relay] { carry(*relay); });
      threads_.emplace_back([this, relay] { spread_news(*relay); });
    }
  }

  ~FakeNetwork() {
    for (const auto& relay : relays_) relay->leave(closed_error(relay->rank()));
    const std::scoped_lock lock(mutex_);
    is_down_ = true;
    changed_.notify_all();
  }

  FakeNetwork(const FakeNetwork&) = delete;
  FakeNetwork& operator=(const FakeNetwork&) = delete;

  const std::shared_ptr<Relay>& relay(int rank) const { return relays_[rank]; }

  /// Since the last call.
  Traffic take_traffic() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(traffic_, no_traffic(static_cast<int>(relays_.size())));
  }

 private:
  void carry(Relay& relay) {
    while (relay.next_round()) {
      std::unique_lock lock(mutex_);
      for (int to = 0; to < relay.size(); ++to) {
        const std::span<std::byte> message = relay.outgoing(to);
        if (!message.empty()) queues_[{relay.rank(), to}].emplace_back(message.begin(), message.end());
        traffic_[relay.rank()][to] += message.size();
      }
      changed_.notify_all();
      for (int from = 0; from < relay.size(); ++from) {
        if (!relay.incoming(from).empty() && !receive(relay, from, lock)) return;
      }
      relay.deliver();
    }
  }

  bool receive(Relay& relay, int from, std::unique_lock<std::mutex>& lock) {
    auto& queue = queues_[{from, relay.rank()}];
    changed_.wait(lock, [&] { return is_down_ || !queue.empty(); });
    if (is_down_) return false;
    const std::span<std::byte> room = relay.incoming(from);
    EXPECT_EQ(queue.front().size(), room.size()) << "from rank " << from << " to rank " << relay.rank();
    std::copy_n(queue.front().data(), std::min(queue.front().size(), room.size()), room.data());
    queue.pop_front();
    return true;
  }

  void spread_news(const Relay& relay) const {
    const Relay::Failure failure = relay.wait_for_failure(std::chrono::hours(1)).value();
    for (const auto& other : relays_) other->report(failure);
  }

  std::vector<std::shared_ptr<Relay>> relays_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::pair<int, int>, std::deque<std::vector<std::byte>>> queues_;
  Traffic traffic_;
  bool is_down_ = false;
  std::vector<std::jthread> threads_;
};

/// Calls `job` for every rank at once.
inline void on_ranks(int ranks, FunctionRef<void(int rank)> job) {
  std::vector<std::jthread> threads(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    threads[rank] = std::jthread([=] { EXPECT_NO_THROW(job(rank)) << "on rank " << rank; });
  }
}

/// The tree of reproducible mode: 3, 5, 6 and 7 ranks hold unequal numbers of subtrees. Some have no vocabulary.
inline CollectivePlan plan_for(int ranks, int vocabulary = 90) {
  const char* owners[] = {"0.......", "0...1...", "0.1.122.", "0.1.2.3.",
                          "01.23344", "012.345.", "0123456.", "01234567"};
  CollectivePlan plan;
  for (int rank = 0; rank < ranks; ++rank) {
    const Range tiles = even_part(ceil_div(vocabulary, kTile), ranks, rank);
    plan.shares.push_back({.vocabulary = {tiles.begin * kTile, std::min(tiles.end * kTile, vocabulary)}});
  }
  for (const char owner : std::string_view(owners[ranks - 1])) {
    const int rank = owner - '0';
    plan.slots.push_back(owner == '.' ? SumSlot{} : SumSlot{.rank = rank, .part = plan.shares[rank].parts++});
  }
  return plan;
}

class Cluster {
 public:
  /// `layout` has a character for each rank: the letter of its process's host, or dots for threads of one process.
  explicit Cluster(const std::string& layout) : size_(static_cast<int>(layout.size())) {
    if (layout.front() == '.') return;
    if (std::ranges::count(layout, layout.front()) == size_) {
      groups_.push_back(std::make_shared<ProcessGroup>(size_, kTimeout));
      for (int rank = 1; rank < size_; ++rank)
        groups_.push_back(std::make_shared<ProcessGroup>(rank, size_, kTimeout, groups_.front()->address()));
      return;
    }
    network_.emplace(size_);
    std::vector<int> hosts(size_);
    std::ranges::transform(layout, hosts.begin(), [](char host) { return host - 'a'; });
    for (int rank = 0; rank < size_; ++rank)
      groups_.push_back(std::make_shared<ProcessGroup>(network_->relay(rank), hosts));
  }

  int size() const { return size_; }
  std::shared_ptr<ProcessGroup>& group(int rank) { return groups_[rank]; }
  FakeNetwork& network() { return network_.value(); }
  void run(FunctionRef<void(int rank)> job) const { on_ranks(size_, job); }

  /// Every rank's device, ready for a step.
  std::vector<RankDevice> open(const CollectivePlan& plan, const CollectiveSize& size, size_t link_bytes = 0) {
    const auto open_with = [&](std::shared_ptr<ProcessGroup> processes) {
      return cpu::open_devices(
          plan, {.process_group = std::move(processes), .stages = size_ / plan.ranks(), .timeout = kTimeout});
    };
    std::vector<RankDevice> devices(size_);
    if (groups_.empty()) devices = open_with(std::make_shared<ProcessGroup>());
    run([&](int rank) {
      RankDevice& device = devices[rank];
      if (!groups_.empty()) device = std::move(open_with(groups_[rank]).front());
      device.collective->reserve(size);
      device.collective->connect();
      if (device.stage_link == nullptr) return;
      device.stage_link->reserve(link_bytes);
      device.stage_link->connect();
    });
    return devices;
  }

 private:
  int size_;
  std::optional<FakeNetwork> network_;
  std::vector<std::shared_ptr<ProcessGroup>> groups_;
};

/// Bytes that differ with `seed` and with their place.
inline std::vector<std::byte> pattern(int seed, size_t count) {
  std::vector<std::byte> bytes(count);
  for (size_t i = 0; i < count; ++i) bytes[i] = static_cast<std::byte>(i % 251 + i / 251 % 241 + seed * size_t{7});
  return bytes;
}

}  // namespace shardwise::comm_tests
