#include "runtime/scheduler.hpp"

#include <algorithm>
#include <utility>

#include "core/errors.hpp"

namespace shardwise {

void Scheduler::add(std::shared_ptr<Request> request) {
  if (idle()) row_limit_ = step_rows_;
  waiting_.push_back(
      std::make_shared<Sequence>(std::move(request), spec_.context, int64_t{pages_.capacity()} * kPageTokens));
}

PlannedStep Scheduler::plan() {
  retire_finished();
  make_room_for_running();

  std::vector<std::pair<std::shared_ptr<Sequence>, int>> chosen;
  int rows_left = row_limit_;
  int outputs_left = kMaxOutputs;
  const auto choose = [&](const std::shared_ptr<Sequence>& sequence) {
    int count = std::min(sequence->runnable(), rows_left);
    if (sequence->outputs_within(count) > outputs_left) count = std::min(count - 1, outputs_left);
    if (count <= 0) return;
    rows_left -= count;
    outputs_left -= sequence->outputs_within(count);
    chosen.emplace_back(sequence, count);
  };
  for (const bool decoding : {true, false}) {
    for (const auto& sequence : running_) {
      if ((sequence->runnable() == 1) == decoding) choose(sequence);
    }
  }
  while (rows_left > 0 && outputs_left > 0 && admit_next()) choose(running_.back());

  std::ranges::stable_partition(chosen, [](const auto& entry) { return entry.second == 1; });
  PlannedStep step;
  for (auto& [sequence, count] : chosen) {
    sequence->schedule(count, step.batch);
    step.output_owners.resize(step.batch.outputs.size(), sequence.get());
    step.members.push_back(std::move(sequence));
  }
  return step;
}

void Scheduler::commit(const PlannedStep& step, const StepResult& result) const {
  const auto vocabulary = static_cast<size_t>(spec_.vocabulary);
  for (size_t index = 0; index < step.output_owners.size(); ++index) {
    const int copy = step.batch.outputs[index].copy_to;
    std::span<const float> logits;
    if (copy >= 0) logits = {result.logits + copy * vocabulary, vocabulary};
    try {
      step.output_owners[index]->accept(result.sampled[index], logits);
    } catch (const std::bad_alloc&) {
      step.output_owners[index]->fail(std::current_exception());
    }
  }
}

void Scheduler::withdraw(const PlannedStep& step, const std::exception_ptr& error) {
  const int rows = step.batch.size().rows;
  if (rows == 1) return step.members.front()->fail(error);
  for (size_t index = 0; index < step.members.size(); ++index) {
    step.members[index]->unschedule(step.batch.sequences[index].size());
  }
  row_limit_ = rows / 2;
}

void Scheduler::fail_all(const std::exception_ptr& error) {
  for (const auto& sequence : running_) sequence->fail(error);
  for (const auto& sequence : waiting_) sequence->fail(error);
  retire_finished();
}

// A step in flight may still use the pages freed here. That is safe, because steps run in order.
void Scheduler::retire_finished() {
  const auto retire = [&](const std::shared_ptr<Sequence>& sequence) {
    sequence->finish_if_cancelled();
    if (sequence->finished()) pages_.release(sequence->pages);
    return sequence->finished();
  };
  std::erase_if(running_, retire);
  std::erase_if(waiting_, retire);
}

void Scheduler::make_room_for_running() {
  for (size_t index = 0; index < running_.size();) {
    if (running_[index]->runnable() == 0 || give_pages(*running_[index])) {
      ++index;
      continue;
    }
    pages_.release(running_.back()->pages);
    running_.back()->restart();
    waiting_.push_front(std::move(running_.back()));
    running_.pop_back();
  }
}

bool Scheduler::admit_next() {
  if (waiting_.empty() || std::ssize(running_) >= kMaxOutputs) return false;
  Sequence& next = *waiting_.front();
  if (next.awaits_result()) return false;
  if (!give_pages(next)) {
    if (running_.empty()) fail_for_lack_of_pages(next);
    return false;
  }
  running_.push_back(std::move(waiting_.front()));
  waiting_.pop_front();
  return true;
}

bool Scheduler::give_pages(Sequence& sequence) {
  return pages_.extend(sequence.pages, ceil_div(sequence.length(), kPageTokens));
}

void Scheduler::fail_for_lack_of_pages(Sequence& sequence) {
  const int64_t capacity = int64_t{pages_.capacity()} * kPageTokens;
  const std::string reason = sequence.length() > capacity
                                 ? str_cat("it is capped at ", capacity, " tokens; raise kv_cache_bytes")
                                 : "the device has no memory left for it to grow; free some";
  sequence.fail(std::make_exception_ptr(
      Error(ErrorKind::OutOfMemory, str_cat("the KV cache cannot hold a sequence of ", sequence.length(),
                                            " tokens: ", reason, ", use more ranks, or shorten the request"))));
}

}  // namespace shardwise
