#include "runtime/engine.hpp"

#include <deque>
#include <future>
#include <thread>
#include <tuple>
#include <utility>

#include "core/errors.hpp"
#include "runtime/scheduler.hpp"

namespace shardwise {

/// The engine's thread, and the state that it shares with callers.
class Engine::Driver {
 public:
  explicit Driver(ModelSpec spec) : spec_(std::move(spec)) {}
  ~Driver() { stop(); }
  Driver(const Driver&) = delete;
  Driver& operator=(const Driver&) = delete;

  /// `sources` must stay alive until the future is ready or stop() has returned.
  std::future<void> start(const SourceTensors& sources, const EngineOptions& options) {
    std::future<void> loaded = loaded_.get_future();
    thread_ = std::thread([this, &sources, options] { run(sources, options); });
    return loaded;
  }

  void stop() {
    {
      const std::scoped_lock lock(mutex_);
      stopping_ = true;
    }
    wake_.notify_all();
    const std::scoped_lock lock(join_mutex_);
    if (thread_.joinable()) thread_.join();
  }

  const ModelSpec& spec() const { return spec_; }

  void enqueue(const std::vector<std::shared_ptr<Request>>& requests) {
    with_ranks([&](const RankGroup&) { inbox_.insert(inbox_.end(), requests.begin(), requests.end()); });
    wake_.notify_all();
  }

  /// Calls `use` while the ranks are sure to exist, or throws why they are gone.
  void with_ranks(FunctionRef<void(const RankGroup&)> use) {
    const std::scoped_lock lock(mutex_);
    if (ended_) std::rethrow_exception(ended_);
    use(*ranks_);
  }

 private:
  void run(const SourceTensors& sources, const EngineOptions& options) {
    std::optional<Scheduler> scheduler;
    try {
      ranks_ = std::make_unique<RankGroup>(spec_, sources, options, stopping_);
      scheduler.emplace(spec_, options.step_rows > 0 ? options.step_rows : ranks_->traits(0).step_rows,
                        ranks_->make_page_pool());
    } catch (...) {
      ranks_.reset();
      loaded_.set_exception(std::current_exception());
      return;
    }
    loaded_.set_value();

    try {
      serve(*scheduler);
      const auto closed = state_error("the model is closed; load it again");
      end(*scheduler, closed, closed);
    } catch (const std::exception& error) {
      end(*scheduler, std::current_exception(),
          state_error(str_cat("the model has failed and must be loaded again: ", error.what())));
    }
  }

  static std::exception_ptr state_error(const std::string& message) {
    return std::make_exception_ptr(Error(ErrorKind::State, message));
  }

  // On a GPU the next step is queued before the last one's tokens are read, so the device never waits.
  void serve(Scheduler& scheduler) {
    std::deque<PlannedStep> in_flight;
    const auto finish_until = [&](int left) {
      for (; std::ssize(in_flight) > left; in_flight.pop_front()) {
        scheduler.commit(in_flight.front(), ranks_->finish_step());
      }
    };
    while (receive(scheduler, in_flight.empty() && scheduler.idle())) {
      PlannedStep step = scheduler.plan();
      if (step.batch.rows.empty()) {
        finish_until(0);
        continue;
      }
      if (!ranks_->has_room_for(step.batch.size())) {
        finish_until(0);
        if (!make_room_for(step, scheduler)) continue;
      }
      ranks_->start_step(in_flight.emplace_back(std::move(step)).batch);
      finish_until(ranks_->traits(0).steps_in_flight - 1);
    }
    finish_until(0);
  }

  /// Moves new requests to the scheduler, first waiting for one if `block`. Returns false on stop().
  bool receive(Scheduler& scheduler, bool block) {
    std::unique_lock lock(mutex_);
    if (block) wake_.wait(lock, [&] { return stopping_ || !inbox_.empty(); });
    for (const auto& request : inbox_) scheduler.add(request);
    inbox_.clear();
    return !stopping_;
  }

  bool make_room_for(const PlannedStep& step, Scheduler& scheduler) {
    try {
      ranks_->make_room_for(step.batch.size());
      return true;
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::OutOfMemory) throw;
      scheduler.withdraw(step, std::current_exception());
      return false;
    }
  }

  void end(Scheduler& scheduler, const std::exception_ptr& for_running, const std::exception_ptr& for_later) {
    {
      const std::scoped_lock lock(mutex_);
      ended_ = for_later;
      for (const auto& request : std::exchange(inbox_, {})) request->fail(for_later);
    }
    scheduler.fail_all(for_running);
    ranks_.reset();
  }

  const ModelSpec spec_;
  std::unique_ptr<RankGroup> ranks_;
  std::promise<void> loaded_;
  std::atomic<bool> stopping_{false};

  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<std::shared_ptr<Request>> inbox_;
  std::exception_ptr ended_;

  std::mutex join_mutex_;
  std::thread thread_;
};

Engine::Engine(ModelSpec spec, const SourceTensors& sources, const EngineOptions& options, FunctionRef<void()> poll)
    : driver_(std::make_unique<Driver>(std::move(spec))) {
  std::future<void> loaded = driver_->start(sources, options);
  while (loaded.wait_for(std::chrono::milliseconds(20)) != std::future_status::ready) poll();
  loaded.get();
}

Engine::~Engine() {
  if (!owner_.is_current()) std::ignore = driver_.release();
}

Engine::Driver& Engine::driver() const {
  owner_.require_current();
  return *driver_;
}

std::vector<std::shared_ptr<Request>> Engine::submit(std::vector<RequestSpec> specs) {
  std::vector<std::shared_ptr<Request>> requests;
  requests.reserve(specs.size());
  for (RequestSpec& spec : specs) {
    requests.push_back(std::make_shared<Request>(std::move(spec), driver().spec()));
  }
  driver().enqueue(requests);
  return requests;
}

std::vector<MemoryUse> Engine::memory() const {
  std::vector<MemoryUse> uses;
  driver().with_ranks([&](const RankGroup& ranks) { uses = ranks.memory(); });
  return uses;
}

Placement Engine::placement() const {
  Placement placement;
  driver().with_ranks([&](const RankGroup& ranks) {
    for (int rank = 0; rank < ranks.size(); ++rank) placement.descriptions.push_back(ranks.traits(rank).description);
    placement.transport = ranks.transport();
  });
  return placement;
}

void Engine::close() {
  if (owner_.is_current()) driver_->stop();
}

}  // namespace shardwise
