#include "runtime/pipeline.hpp"

#include <algorithm>

#include "model/hidden_layout.hpp"

namespace shardwise {

Pipeline::Pipeline(const ModelSpec& spec, const ShardPlan& plan, std::deque<Rank>& ranks, ThreadPool& threads,
                   ProcessGroup& process_group)
    : spec_(spec),
      plan_(plan),
      ranks_(ranks),
      threads_(threads),
      process_group_(process_group),
      running_(plan.stages()),
      counts_(threads.size()) {}

void Pipeline::reserve(const StepSize& size) {
  if (process_group_.spans_hosts()) {
    process_group_.agree([&] { relayed_logits_.resize(size_t{1} * size.copies * spec_.vocabulary); });
  } else if (!process_group_.is_alone() && size.copies > 0) {
    shared_logits_ = {};
    shared_logits_ = process_group_.share(sizeof(float) * size.copies * spec_.vocabulary);
  }
}

void Pipeline::start(const Batch& batch, std::span<float> hidden) {
  jobs_.push_back({.batch = &batch, .hidden = hidden});
  tick();
}

void Pipeline::resume() {
  threads_.run_or_abort([&](int index) { ranks_[index].resume_step(*jobs_.back().batch); }, [&] { abort(); });
}

bool Pipeline::is_full() const {
  return std::ranges::count(jobs_, plan_.stages(), &Job::next_stage) >= steps_in_flight();
}

void Pipeline::tick() {
  std::ranges::fill(running_, nullptr);
  for (Job& job : jobs_) {
    if (job.next_stage < plan_.stages()) running_[job.next_stage++] = &job;
  }
  threads_.run_or_abort([&](int index) { tick_rank(index); }, [&] { abort(); });
}

int Pipeline::rows_at(int stage) const {
  return stage >= 0 && running_[stage] != nullptr ? static_cast<int>(running_[stage]->batch->rows.size()) : 0;
}

void Pipeline::tick_rank(int index) {
  Rank& rank = ranks_[index];
  const Shard& shard = rank.shard();
  Counts& counts = counts_[index];
  rank.backend().activate();
  if (const Job* job = running_[shard.stage]) {
    const bool records = shard.rank == 0 || !process_group_.is_alone();
    rank.start_step(*job->batch, records ? job->hidden : std::span<float>());
    if (!job->batch->masks.empty() && shard.is_last_stage()) rank.resume_step(*job->batch);
    ++counts.started;
  }
  if (shard.stages == 1) return;
  rank.shift(rows_at(shard.stage), rows_at(shard.stage - 1));
  if (shard.is_last_stage()) return;
  for (; counts.started - counts.finished >= steps_in_flight(); ++counts.finished) rank.backend().finish_step();
}

void Pipeline::abort() const noexcept {
  for (const Rank& rank : ranks_) rank.abort();
}

StepResult Pipeline::finish() {
  while (jobs_.front().next_stage < plan_.stages()) tick();
  const Job job = jobs_.front();
  jobs_.pop_front();
  const StepResult result = finish_oldest_locally();
  if (process_group_.is_alone()) return result;
  if (plan_.stages() > 1) share_hidden(job);
  return share_result(result, *job.batch);
}

StepResult Pipeline::finish_oldest_locally() {
  StepResult result;
  ++finished_;
  try {
    for (size_t index = 0; index < ranks_.size(); ++index) {
      if (counts_[index].finished >= finished_) continue;
      const StepResult own = ranks_[index].backend().finish_step();
      ++counts_[index].finished;
      if (ranks_[index].number() == root()) result = own;
    }
    for (const Rank& rank : ranks_) rank.check();
  } catch (...) {
    abort();
    throw;
  }
  return result;
}

// A process gets here only if its own part of the step went well, so nobody accepts what a failed rank has spoilt.
StepResult Pipeline::share_result(StepResult result, const Batch& batch) {
  const bool relayed = process_group_.spans_hosts();
  const std::span logits(relayed ? relayed_logits_.data() : reinterpret_cast<float*>(shared_logits_.data()),
                         size_t{1} * batch.copies * spec_.vocabulary);
  if (!logits.empty()) {
    if (!relayed) process_group_.barrier();  // The last step's have been read.
    if (process_group_.rank() == root()) std::copy_n(result.logits, logits.size(), logits.begin());
    if (relayed) process_group_.broadcast(root(), std::as_writable_bytes(logits));
  }
  std::string words;
  for (const auto bytes : {std::as_bytes(result.sampled), std::as_bytes(result.top_logits)}) {
    if (process_group_.rank() == root()) words.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  }
  shared_words_ = process_group_.broadcast(words, root());
  const std::span sampled(reinterpret_cast<const Sampled*>(shared_words_.data()), batch.slots());
  const std::span top_logits(reinterpret_cast<const TopLogit*>(sampled.data() + sampled.size()), batch.top_logits);
  return {sampled, top_logits, logits.data()};
}

/// A process has recorded only its own stage's states.
void Pipeline::share_hidden(const Job& job) {
  const HiddenLayout layout(spec_, job.batch->hidden_states);
  const auto rows = static_cast<int>(job.batch->rows.size());
  for (int owner = 0; owner < plan_.ranks(); owner += plan_.stage_ranks()) {
    const Range states = layout.recorded_by(plan_.shard(owner).layers(spec_), static_cast<int>(spec_.layers.size()));
    if (states.size() == 0) continue;
    const auto part = job.hidden.subspan(layout.offset(states.begin, 0, rows), layout.offset(states.size(), 0, rows));
    process_group_.broadcast(owner, std::as_writable_bytes(part));
  }
}

}  // namespace shardwise
