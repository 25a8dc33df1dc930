#include "runtime/engine.hpp"

#include <algorithm>
#include <tuple>
#include <utility>
#include <variant>

#include "core/errors.hpp"
#include "runtime/engine_core.hpp"

namespace shardwise {
namespace {

void wait_polling(const std::future<void>& done, Engine::Poll poll) {
  while (done.wait_for(std::chrono::milliseconds(20)) != std::future_status::ready) poll();
}

}  // namespace

Engine::Engine(ModelSpec spec, const SourceTensors& sources, const EngineOptions& options, ReadingObserver observer,
               Poll poll)
    : core_(std::make_unique<EngineCore>(std::move(spec), options)) {
  options.devices.validate();
  options.devices.validate_stages();
  core_->load(sources, observer, poll);
}

Engine::~Engine() {
  if (!owner_.is_current()) std::ignore = core_.release();
}

EngineCore& Engine::core() const {
  owner_.require_current();
  return *core_;
}

const ModelSpec& Engine::spec() const { return core_->spec(); }

std::vector<std::shared_ptr<Request>> Engine::submit(std::vector<RequestSpec> specs) {
  std::vector<std::shared_ptr<Request>> requests;
  requests.reserve(specs.size());
  Digest digest;
  for (RequestSpec& request : specs) {
    if (!core().is_alone()) request.add_to(digest);
    requests.push_back(std::make_shared<Request>(std::move(request), spec(), core_->spins()));
  }
  core().enqueue({.digest = digest.value(), .requests = requests});
  return requests;
}

void Engine::follow(Poll poll) { core().follow(poll); }

template <class Result>
Result Engine::run_task(const Digest& digest, std::function<Result(RankGroup&)> task, Poll poll) {
  const auto result = std::make_shared<Result>();
  Call call{.digest = digest.value(),
            .task = [result, task = std::move(task)](RankGroup& ranks, Scheduler&) { *result = task(ranks); }};
  std::future<void> done = call.task_done.get_future();
  core().enqueue(std::move(call));
  wait_polling(done, poll);
  done.get();
  return std::move(*result);
}

void Engine::change_model(const Digest& digest, FunctionRef<void(RankGroup&, Scheduler&)> change, Poll poll) {
  const auto claimed = std::make_shared<std::atomic<bool>>(false);
  const auto task = [claimed, change](RankGroup& ranks, Scheduler& scheduler) {
    ranks.process_group().agree([&] {
      if (claimed->exchange(true)) fail(ErrorKind::Input, "the call was interrupted, and changed nothing; repeat it");
    });
    change(ranks, scheduler);
  };
  Call call{.digest = digest.value(), .task = task, .claimed = claimed};
  std::future<void> done = call.task_done.get_future();
  core().enqueue(std::move(call));
  try {
    wait_polling(done, poll);
  } catch (...) {
    if (claimed->exchange(true)) done.wait();
    throw;
  }
  done.get();
}

void Engine::update_weights(const SourceTensors& sources, Poll poll) {
  Digest digest = Digest().add("update weights");
  for (const auto& [name, tensor] : sources) digest.add(name);
  const auto change = [&](RankGroup& ranks, Scheduler& scheduler) {
    ranks.update(sources, [&] { scheduler.clear_cache(false); });
  };
  change_model(digest, change, poll);
}

void Engine::sleep(bool keeps_weights, Poll poll) {
  const auto change = [&](RankGroup& ranks, Scheduler& scheduler) {
    ranks.sleep(keeps_weights, [&] { scheduler.clear_cache(true); });
  };
  change_model(Digest().add("sleep", keeps_weights), change, poll);
}

void Engine::wake(Poll poll) {
  change_model(Digest().add("wake"), [](RankGroup& ranks, Scheduler&) { ranks.wake(); }, poll);
}

std::vector<float> Engine::look_up(std::vector<int32_t> ids, Poll poll) {
  validate_ids(ids, "token", spec().vocabulary);
  if (ids.empty()) return {};
  const Digest digest = Digest().add("look up", ids);
  return run_task<std::vector<float>>(
      digest, [ids = std::move(ids)](RankGroup& ranks) { return ranks.look_up(ids); }, poll);
}

void Engine::save(SaveRequest request, Poll poll) {
  if (!spec().adapters.empty()) {
    fail(ErrorKind::Config,
         "a saved folder holds no adapters, and this model has some; save it from a load without lora, and give lora "
         "when you load the folder");
  }
  const Digest digest = Digest().add("save", request.folder.native());
  const auto task = [request = std::move(request)](RankGroup& ranks) {
    ranks.save(request);
    return std::monostate();
  };
  run_task<std::monostate>(digest, task, poll);
}

std::vector<std::string> Engine::exchange(const std::string& topic, std::string message, Poll poll) {
  if (core().is_alone()) return {std::move(message)};
  const auto task = [message = std::move(message)](RankGroup& ranks) {
    return ranks.process_group().all_gather(message);
  };
  return run_task<std::vector<std::string>>(Digest().add("exchange", topic), task, poll);
}

std::vector<MemoryUse> Engine::memory() const {
  std::vector<MemoryUse> uses;
  core().with_ranks([&](const RankGroup& ranks) { uses = ranks.memory(); });
  return uses;
}

Placement Engine::placement() const {
  Placement placement;
  core().with_ranks([&](const RankGroup& ranks) {
    for (int rank = 0; rank < ranks.size(); ++rank) {
      placement.descriptions.push_back(ranks.traits(rank).description);
      placement.weights.push_back(ranks.placed_weights(rank));
    }
    placement.ranks = std::max(ranks.size(), ranks.process_group().size());
    placement.stages = ranks.stages();
    placement.transport = ranks.transport();
    placement.cache_format = ranks.cache_format();
  });
  return placement;
}

SchedulerStats Engine::stats() const { return core().stats(); }

void Engine::close() {
  if (owner_.is_current()) core_->stop();
}

}  // namespace shardwise
