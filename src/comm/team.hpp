#pragma once

#include <cstring>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "comm/barrier.hpp"
#include "core/arithmetic.hpp"
#include "core/function_ref.hpp"
#include "core/shared_block.hpp"

namespace shardwise {

/// The processes of one model, on one host. Each runs one rank; a process that is alone runs them all.
///
/// All processes make the same calls in the same order, from one thread at a time. Only abort() and
/// is_broken() are exempt.
class Team {
 public:
  static constexpr size_t kMaxMessage = 16 << 10;

  /// This process alone.
  Team() = default;

  /// Rank 0 founds a team, and the others join it with its address().
  Team(int size, Seconds timeout);
  Team(int rank, int size, Seconds timeout, const SharedBlock::Handle& address);

  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;

  int rank() const { return rank_; }
  int size() const { return size_; }
  bool is_alone() const { return size_ == 1; }
  /// Which of a model's ranks this process runs.
  Range local_ranks(int ranks) const { return is_alone() ? Range{0, ranks} : Range{rank_, rank_ + 1}; }
  const SharedBlock::Handle& address() const { return control_.handle(); }

  void meet();

  /// Every process's message, by rank.
  std::vector<std::string> exchange(std::string_view message);

  /// Every process's values, joined in the order of the ranks.
  template <class T>
    requires std::is_trivially_copyable_v<T>
  std::vector<T> gather(const std::vector<T>& mine) {
    std::string joined;
    for (const std::string& part : exchange({reinterpret_cast<const char*>(mine.data()), sizeof(T) * mine.size()})) {
      joined += part;
    }
    std::vector<T> all(joined.size() / sizeof(T));
    if (!all.empty()) std::memcpy(static_cast<void*>(all.data()), joined.data(), joined.size());
    return all;
  }

  template <class T>
  T least(T mine) {
    for (const T& other : gather<T>({mine})) mine = min_of(mine, other);
    return mine;
  }

  /// Runs `action` in every process. If it throws in any, all throw, and the team stays usable.
  void agree(FunctionRef<void()> action);

  /// A block that rank 0 creates and all map.
  SharedBlock share(size_t bytes);

  /// Makes every present and future meeting fail. The others' error says "rank N " and then `event`.
  void abort(std::string_view event) noexcept;

  /// Whether the team was aborted or has lost a process. All must have met once.
  bool is_broken() const;

 private:
  struct Mailbox;

  void take_place(Seconds timeout);
  Mailbox& mailbox(int rank) const;

  int rank_ = 0;
  int size_ = 1;
  int turn_ = 0;
  SharedBlock control_;
  std::optional<Barrier> barrier_;
};

}  // namespace shardwise
