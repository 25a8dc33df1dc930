#pragma once

#include <cstring>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "core/arithmetic.hpp"
#include "core/function_ref.hpp"
#include "core/shared_block.hpp"
#include "dist/barrier.hpp"
#include "dist/relay.hpp"

namespace shardwise {

/// The processes of one model. Each runs one rank; a process that is alone runs them all. On one host they talk through
/// shared memory, and otherwise through a relay.
///
/// All processes make the same calls in the same order, from one thread at a time. Only abort(), close() and
/// is_broken() are exempt.
class ProcessGroup : public std::enable_shared_from_this<ProcessGroup> {
 public:
  static constexpr size_t kMaxMessage = 16 << 10;

  /// This process alone.
  ProcessGroup() = default;

  /// Rank 0 creates a process group, and the others join it with its address().
  ProcessGroup(int size, Seconds timeout);
  ProcessGroup(int rank, int size, Seconds timeout, const SharedBlock::Handle& address);

  /// A process group that spans hosts. `hosts` numbers each rank's.
  ProcessGroup(std::shared_ptr<Relay> relay, std::vector<int> hosts);

  ~ProcessGroup();
  ProcessGroup(const ProcessGroup&) = delete;
  ProcessGroup& operator=(const ProcessGroup&) = delete;

  /// Cuts the processes into `groups` pipeline stages of neighbours, and returns this one's. A stage on one host uses
  /// shared memory. It breaks when this group does, and aborting or closing it ends this group too.
  std::shared_ptr<ProcessGroup> split(int groups);

  int rank() const { return rank_; }
  int size() const { return size_; }
  /// The whole model's number of this process, which errors use.
  int model_rank() const { return first_rank_ + rank_; }
  bool is_alone() const { return size_ == 1; }
  /// Which of a model's ranks this process runs.
  Range local_ranks(int ranks) const { return is_alone() ? Range{0, ranks} : Range{rank_, rank_ + 1}; }
  const SharedBlock::Handle& address() const { return control_.handle(); }

  bool spans_hosts() const { return relay_ != nullptr; }
  Relay& relay() const { return *relay_; }
  int host_of(int rank) const { return hosts_.empty() ? 0 : hosts_[rank]; }
  int host() const { return host_of(rank_); }

  /// Those of a model's ranks that are on this host.
  std::vector<int> ranks_here(int ranks) const;

  void barrier();

  /// Every process's message, by rank.
  std::vector<std::string> all_gather(std::string_view message);

  /// `root`'s message, of any length. It returns only once every process has called it.
  std::string broadcast(std::string_view message, int root = 0);

  /// Copies `root`'s bytes to all others, who must know their number.
  void broadcast(int root, std::span<std::byte> bytes);

  /// Across hosts: a round of messages among this group.
  void transfer(const Round& round) { relay_->transfer(round, first_rank_); }

  /// Every process's values, joined in the order of the ranks.
  template <class T>
    requires std::is_trivially_copyable_v<T>
  std::vector<T> all_gather_values(const std::vector<T>& mine) {
    std::string joined;
    for (const std::string& part : all_gather({reinterpret_cast<const char*>(mine.data()), sizeof(T) * mine.size()})) {
      joined += part;
    }
    std::vector<T> all(joined.size() / sizeof(T));
    if (!all.empty()) std::memcpy(static_cast<void*>(all.data()), joined.data(), joined.size());
    return all;
  }

  template <class T>
  T all_reduce_min(T mine) {
    for (const T& other : all_gather_values<T>({mine})) mine = min_of(mine, other);
    return mine;
  }

  /// Runs `action` in every process. If it throws in any, all throw, and the process group stays usable.
  void agree(FunctionRef<void()> action);

  /// On one host: a block that rank 0 creates and all map.
  SharedBlock share(size_t bytes);

  /// Makes every present and future barrier fail. The others' error says "rank N " and then `event`.
  void abort(std::string_view event) noexcept;

  /// As abort(), for a rank that is done. If that is rank 0, the others' error is of the kind Closed.
  void close() noexcept;

  /// Whether the process group was aborted or has lost a process. All must have passed one barrier.
  bool is_broken() const;

  /// Throws why the process group is broken, if it is. Long work calls this now and then.
  void check();

 private:
  struct Mailbox;

  static size_t control_bytes(int size);
  void take_place(Seconds timeout);
  void share_memory_within(ProcessGroup& stage);
  Seconds timeout() const { return spans_hosts() ? relay_->timeout() : barrier_->timeout(); }
  std::optional<Error> failure() const;
  std::optional<Error> failure_of_stage() const;
  void leave(const Error& reason) noexcept;
  Mailbox& mailbox(int rank) const;
  std::span<std::byte> start_round(size_t bytes);
  void broadcast_across_hosts(int root, std::span<std::byte> bytes);
  std::vector<std::string> all_gather_across_hosts(std::string_view message);

  int rank_ = 0;
  int size_ = 1;
  int first_rank_ = 0;
  int parity_ = 0;
  SharedBlock control_;
  std::optional<Barrier> barrier_;
  std::shared_ptr<Relay> relay_;
  Round round_{0};
  std::vector<int> hosts_;  // Empty if the whole model is on one.

  std::shared_ptr<ProcessGroup> parent_;
  std::mutex stages_mutex_;
  std::vector<std::weak_ptr<ProcessGroup>> stages_;
};

}  // namespace shardwise
