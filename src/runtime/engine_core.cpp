#include "runtime/engine_core.hpp"

#include <utility>

#include "core/errors.hpp"

namespace shardwise {
namespace {

std::exception_ptr error_of(ErrorKind kind, const std::string& message) {
  return std::make_exception_ptr(Error(kind, message));
}

std::exception_ptr closed() { return error_of(ErrorKind::State, "the model is closed; load it again"); }

}  // namespace

void EngineCore::load(const SourceTensors& sources, ReadingObserver observer, FunctionRef<void()> poll) {
  constexpr std::chrono::milliseconds kBetweenPolls{20};
  thread_ = std::thread([this, &sources] { run(sources); });
  try {
    while (true) {
      std::unique_lock lock(mutex_);
      wake_.wait_for(lock, kBetweenPolls, [&] { return notice_ != nullptr || loaded_ || ended_; });
      if (loaded_) return;
      if (ended_) std::rethrow_exception(ended_);
      const ReadingNotice* notice = notice_;
      lock.unlock();
      poll();
      if (notice == nullptr) continue;
      observer(*notice);
      lock.lock();
      notice_ = nullptr;
      wake_.notify_all();
    }
  } catch (...) {
    stop();
    throw;
  }
}

void EngineCore::tell_caller(const ReadingNotice& notice) {
  std::unique_lock lock(mutex_);
  notice_ = &notice;
  wake_.notify_all();
  wake_.wait(lock, [&] { return notice_ == nullptr || stopping_; });
  if (stopping_) fail(ErrorKind::State, "loading was cancelled");
}

void EngineCore::stop() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  options_.devices.process_group->close();
  wake_.notify_all();
  const std::scoped_lock lock(join_mutex_);
  if (thread_.joinable()) thread_.join();
}

void EngineCore::enqueue(Call call) {
  if (follows() || (is_led() && call.task)) {
    fail(ErrorKind::State, "this model takes only requests, and only from rank 0; load another for anything else");
  }
  {
    const std::scoped_lock lock(mutex_);
    if (ended_) std::rethrow_exception(ended_);
    inbox_.push_back(std::move(call));
  }
  has_calls_ = true;
  wake_.notify_all();
}

void EngineCore::follow(FunctionRef<void()> poll) {
  std::unique_lock lock(mutex_);
  while (!wake_.wait_for(lock, std::chrono::milliseconds(100), [&] { return ended_ != nullptr; })) {
    lock.unlock();
    poll();
    lock.lock();
  }
  try {
    std::rethrow_exception(ended_);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::Closed) throw;
  }
}

SchedulerStats EngineCore::stats() {
  const std::scoped_lock lock(mutex_);
  if (ended_) std::rethrow_exception(ended_);
  SchedulerStats stats = stats_;
  for (const Call& call : inbox_) stats.waiting += static_cast<int>(call.requests.size());
  return stats;
}

void EngineCore::publish_stats() {
  const std::scoped_lock lock(mutex_);
  stats_ = scheduler_->stats();
}

void EngineCore::with_ranks(FunctionRef<void(const RankGroup&)> use) {
  const std::scoped_lock lock(mutex_);
  if (!ranks_) std::rethrow_exception(ended_);
  use(*ranks_);
}

void EngineCore::run(const SourceTensors& sources) {
  try {
    ranks_ = std::make_unique<RankGroup>(
        spec_, sources, options_, [this](const ReadingNotice& notice) { tell_caller(notice); }, stopping_);
    scheduler_.emplace(spec_, ranks_->make_cache(), options_.prefix_cache, ranks_->stages(), ranks_->make_speculator());
    StepPace pace{.is_flat = ranks_->waits_for_bus()};
    pace.rows_while_streaming = std::min(pace.rows_while_streaming, ranks_->traits(0).max_batched_tokens);
    scheduler_->set_pace(pace);
    masks_.emplace(ranks_->process_group(), options_.devices.threads_per_rank() * ranks_->size());
    publish_stats();
    {
      const std::scoped_lock lock(mutex_);
      loaded_ = true;
    }
    wake_.notify_all();
    serve();
    end(closed(), closed());
  } catch (const std::exception& error) {
    options_.devices.process_group->abort(str_cat("has failed: ", error.what()));
    const auto* ours = dynamic_cast<const Error*>(&error);
    const ErrorKind kind = ours != nullptr && ours->kind() == ErrorKind::Closed ? ErrorKind::Closed : ErrorKind::State;
    const auto broken = error_of(kind, str_cat("the model has failed and must be loaded again: ", error.what()));
    end(stopping_ ? closed() : std::current_exception(), stopping_ ? closed()
                                                         : loaded_ ? broken
                                                                   : std::current_exception());
  }

  // A process whose partner has left first may still ask about its own ranks.
  std::unique_lock lock(mutex_);
  wake_.wait(lock, [&] { return is_alone() || stopping_; });
  const std::unique_ptr<RankGroup> freed = std::move(ranks_);
  lock.unlock();
}

// On a GPU the next step is queued before the last one's tokens are read, so the device never waits.
void EngineCore::serve() {
  while (take_calls()) {
    PlannedStep step = scheduler_->plan();
    publish_stats();
    if (step.batch.rows.empty()) {
      if (!in_flight_.empty()) finish_oldest_step();
      continue;
    }
    if (!ranks_->has_room_for(step.batch.size()) && !make_room_for(step)) continue;
    start_step(in_flight_.emplace_back(std::move(step)));
    if (ranks_->pipeline().is_full()) finish_oldest_step();
    if (scheduler_->needs_results()) finish_all_steps();
  }
  finish_all_steps();
}

// Masks depend on the last step's tokens, so they are built while the forward pass runs. With several stages those
// tokens are known already, and earlier steps keep the devices busy.
void EngineCore::start_step(PlannedStep& step) {
  const bool has_masks = step.batch.mask_words > 0;
  if (has_masks && ranks_->stages() > 1) masks_->build(step);
  ranks_->pipeline().start(step.batch, step.hidden);
  if (!has_masks || ranks_->stages() > 1) return;
  while (in_flight_.size() > 1) finish_oldest_step();
  masks_->build(step);
  ranks_->pipeline().resume();
}

void EngineCore::finish_oldest_step() {
  scheduler_->commit(in_flight_.front(), ranks_->pipeline().finish());
  in_flight_.pop_front();
}

void EngineCore::finish_all_steps() {
  while (!in_flight_.empty()) finish_oldest_step();
}

// A follower waits inside decide(). So an idle rank 0 joins it there now and then, before it times out, and thereby
// also finds out if one is gone.
void EngineCore::wait_for_calls() {
  if (follows() || !in_flight_.empty() || !scheduler_->idle()) return;
  if (spins_) yield_until([&] { return has_calls_ || stopping_; });
  const auto has_news = [&] { return stopping_ || !inbox_.empty(); };
  std::unique_lock lock(mutex_);
  if (!is_led()) return wake_.wait(lock, has_news);
  wake_.wait_for(lock, std::min(Seconds(1), options_.devices.timeout / 4), has_news);
}

/// Carries out rank 0's calls, as far as every rank has made them too or follows. Returns false on stop().
bool EngineCore::take_calls() {
  wait_for_calls();
  Proposal proposal{.follows = follows()};
  {
    const std::scoped_lock lock(mutex_);
    if (stopping_) return false;
    has_calls_ = false;
    for (const Call& call : inbox_) proposal.calls.push_back(call.digest);
  }
  proposal.cancelled = scheduler_->cancelled();
  const Decision decision = decide(ranks_->process_group(), std::move(proposal));
  if (is_led() && !decision.dissenters.empty()) broadcast_calls(decision.dissenters.size());

  for (const int dissenter : decision.dissenters) {
    std::unique_lock lock(mutex_);
    Call& call = inbox_.front();  // It stays there for now, for end() to find.
    lock.unlock();
    if (dissenter == 0) {
      if (must_wait(call)) break;
      carry_out(call);
    } else {
      call.fail(error_of(ErrorKind::Input, str_cat("ranks 0 and ", dissenter,
                                                   " were given different inputs or options; "
                                                   "every rank must make the same calls in the same order")));
    }
    lock.lock();
    inbox_.pop_front();
    stats_ = scheduler_->stats();
  }
  scheduler_->drop(decision.cancelled);
  return true;
}

/// Copies the oldest calls of rank 0's inbox to the followers'.
void EngineCore::broadcast_calls(size_t count) {
  std::vector<const Call*> oldest;
  if (!follows()) {
    const std::scoped_lock lock(mutex_);
    for (size_t index = 0; index < count; ++index) oldest.push_back(&inbox_[index]);
  }
  const std::string text = ranks_->process_group().broadcast(codec_.encode(oldest, ranks_->stages() > 1));
  if (!follows()) return;
  std::deque<Call> calls = codec_.decode(text, spec_);
  const std::scoped_lock lock(mutex_);
  inbox_ = std::move(calls);
}

// Other processes cannot see that a caller has given up, so there such a call waits all the same.
bool EngineCore::must_wait(const Call& call) const {
  return call.claimed && !scheduler_->idle() && !(is_alone() && *call.claimed);
}

void EngineCore::carry_out(Call& call) {
  try {
    if (!call.task) ranks_->require_weights();
  } catch (const Error&) {
    return call.fail(std::current_exception());
  }
  share_seeds(ranks_->process_group(), call);
  for (const auto& request : call.requests) scheduler_->add(request);
  if (!call.task) return;
  finish_all_steps();
  try {
    call.task(*ranks_, *scheduler_);
    publish_stats();
    call.task_done.set_value();
  } catch (const std::exception&) {
    call.fail(std::current_exception());
  }
}

bool EngineCore::make_room_for(const PlannedStep& step) {
  finish_all_steps();
  try {
    ranks_->make_room_for(step.batch.size());
    return true;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::OutOfMemory) throw;
    scheduler_->withdraw(step, std::current_exception());
    return false;
  }
}

void EngineCore::end(const std::exception_ptr& for_running, const std::exception_ptr& for_later) {
  const std::scoped_lock lock(mutex_);
  ended_ = for_later;
  for (Call& call : std::exchange(inbox_, {})) call.fail(for_running);
  if (scheduler_) scheduler_->fail_all(for_running);
  wake_.notify_all();
}

}  // namespace shardwise
