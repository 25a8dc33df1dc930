#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "backend/batch.hpp"
#include "cache/cache_manager.hpp"
#include "model/spec.hpp"
#include "runtime/decoding/speculator.hpp"

namespace shardwise {

/// What a scheduler holds now, and has done so far.
struct SchedulerStats {
  int running = 0;
  int waiting = 0;
  int pages_in_use = 0;
  int pages_cached = 0;  // Held by the prefix cache alone, until they are needed.
  int page_capacity = 0;
  int token_capacity = 0;  // The longest sequence that the context and the cache allow.
  int64_t steps = 0;
  int64_t preemptions = 0;
  int64_t prefix_hit_tokens = 0;
  int64_t drafted_tokens = 0;
  int64_t accepted_tokens = 0;
};

/// How a step's time grows with its rows.
struct StepPace {
  bool is_flat = false;             // A step lasts as long as its offloaded weights take to arrive.
  int rows_while_streaming = 1024;  // About 30 ms for 8 billion weights on an H100.
};

/// Decides which tokens run in each step. It touches no device, and one thread drives it.
///
/// Sequences that are decoding come first, then prompts in order of arrival, cut to fit the step. When pages
/// run out the youngest sequence gives up its own and is run again later. One step may be planned while the
/// one before it is still in flight. Schedulers that get the same calls and results decide alike.
///
/// With the prefix cache, a sequence that generates starts after the pages that others have written for the same
/// tokens. If one is just writing such a page, it waits for that. Of a page that only starts alike, it takes a copy.
/// Recurrent state goes on only from a snapshot, so a step ends where one is to be taken.
///
/// A pipeline has a step in flight for each stage. Its first stage cannot see the last one's slots, so a sequence waits
/// until its token has reached the host. To keep all stages busy, the decoding sequences are spread over as many steps
/// as there are stages, and prompts are cut finer.
class Scheduler {
 public:
  /// A step has up to the cache's `step_tokens`.
  Scheduler(const ModelSpec& spec, CacheManager cache, bool prefix_cache = false, int stages = 1,
            std::optional<Speculator> speculator = {});

  /// The most rows of a step that has `decode_rows`, while `pending` tokens of prompts wait. Planning uses it too.
  static int rows_in_pipeline(int64_t pending, int decode_rows, int step_tokens, int stages);

  void set_pace(StepPace pace) { pace_ = pace; }

  /// Gives the request its id.
  void add(std::shared_ptr<Request> request);

  /// The rising ids of requests that this process has cancelled, and that still run or keep a cache.
  std::vector<uint64_t> cancelled();
  void drop(std::span<const uint64_t> ids);

  bool idle() const { return running_.empty() && waiting_.empty(); }

  /// Whether the steps in flight must be committed before the next is planned.
  bool needs_results() const { return speculator_ && stages_ == 1 && speculator_->needs_results(running_); }

  /// The next step. Its batch is empty if nothing can run yet.
  PlannedStep plan();

  /// Gives a finished step's results to their requests.
  void commit(PlannedStep& step, const StepResult& result);

  /// Takes back a step for which there is no memory, so that smaller ones are planned. A plain step of one row
  /// fails its request with `error` instead. No other step may be in flight.
  void withdraw(const PlannedStep& step, const std::exception_ptr& error);

  void fail_all(const std::exception_ptr& error);

  /// Forgets all keys and values, and with `forgets_pages` their memory too. The scheduler must be idle.
  void clear_cache(bool forgets_pages);

  SchedulerStats stats() const;

 private:
  struct KeptCache {
    PageTable table;
    int length = 0;
    bool continued = false;  // A pass has taken the rest of its last page.
  };

  void attach_past(Sequence& sequence);
  void retire(Sequence& sequence);
  void retire_finished();
  void retire_if_waiting(Sequence& sequence);
  Sequence* find(uint64_t id) const;
  bool is_held_back(const Sequence& sequence) const { return stages_ > 1 && sequence.awaits_token(); }
  int runnable(const Sequence& sequence) const { return is_held_back(sequence) ? 0 : sequence.runnable(); }
  bool decodes(const Sequence& sequence) const { return is_held_back(sequence) || sequence.runnable() == 1; }
  int rows_of_next_step() const;
  int decode_rows_of_next_step() const;
  int prompt_rows_of_next_step(int decode_rows) const;
  std::vector<Turn> choose_rows();
  void restart(Sequence& sequence);
  void make_room_for_running();
  int64_t eventual_pages(const Sequence& sequence) const { return decoding_groups_.pages_for(sequence.longest()); }
  bool could_hold_all_with(const Sequence& next) const;
  bool admit_next();
  bool give_pages(Sequence& sequence);
  void share_start(Sequence& sequence);
  bool start(Sequence& sequence);
  void fail_for_lack_of_pages(Sequence& sequence);

  bool shares_prefixes(const Sequence& sequence) const {
    return prefix_cache_ && !sequence.request()->spec().is_pass();
  }
  int rows_up_to_snapshot(Sequence& sequence, int rows);
  bool awaits_snapshot(const Sequence& wanting) const;
  void index_written_pages(Sequence& sequence);
  bool is_being_written(const Sequence& wanting) const;

  const ModelSpec& spec_;
  RotarySpec scaling_;
  CacheManager cache_;
  CacheGroups decoding_groups_;  // As a sequence needs them that has left its prompt.
  ImageIds image_ids_;
  int token_capacity_;
  int row_limit_;  // A withdrawal halves it. It grows back bit by bit, and at once when the scheduler is idle.
  bool prefix_cache_;
  bool has_experts_;
  StepPace pace_;
  int stages_;
  std::optional<Speculator> speculator_;
  std::vector<std::shared_ptr<Sequence>> running_;         // Oldest first.
  std::map<uint64_t, std::shared_ptr<Sequence>> waiting_;  // By id. No step may walk it, since it has no bound.
  std::map<uint64_t, KeptCache> kept_;
  std::shared_ptr<Cancellations> cancellations_ = std::make_shared<Cancellations>();
  std::set<uint64_t> cancelled_;  // Not dropped yet, since other processes may not have cancelled them.
  int64_t eventual_pages_ = 0;    // That the running sequences may come to hold.
  uint64_t last_id_ = 0;
  SchedulerStats counts_;
};

}  // namespace shardwise
