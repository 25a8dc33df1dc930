#include "runtime/rank_group.hpp"

#include <algorithm>
#include <bit>
#include <map>

#include "core/errors.hpp"
#include "load/loader.hpp"

namespace shardwise {

RankGroup::RankGroup(const ModelSpec& spec, const SourceTensors& sources, const EngineOptions& options,
                     const std::atomic<bool>& cancelled)
    : plan_(spec, static_cast<int>(options.devices.names.size()), options.cuts),
      kv_cache_bytes_(options.kv_cache_bytes),
      ranks_(plan_.ranks()),
      threads_(plan_.ranks()) {
  std::vector<RankDevice> devices = open_devices(spec, plan_, options.devices);
  std::vector<Loader> loaders;
  std::vector<size_t> bytes;
  for (int rank = 0; rank < size(); ++rank) {
    ranks_[rank].device = std::move(devices[rank]);
    loaders.push_back({spec, plan_.shard(rank), sources, options.devices.dtype, *ranks_[rank].device.backend});
    bytes.push_back(loaders.back().survey());
  }
  check_weights_fit(bytes);
  on_every_rank([&](int index, Rank& rank) {
    rank.model =
        std::make_unique<Transformer>(spec, plan_.shard(index), options.devices.dtype, loaders[index].load(cancelled),
                                      *rank.device.backend, *rank.device.collective);
  });
}

void RankGroup::on_every_rank(FunctionRef<void(int, Rank&)> job) {
  threads_.run([&](int index) {
    ranks_[index].device.backend->activate();
    job(index, ranks_[index]);
  });
}

// Ranks that share a device could each find room for their own weights, so they are counted together.
void RankGroup::check_weights_fit(const std::vector<size_t>& bytes) const {
  std::map<std::string, size_t> needed;
  for (int rank = 0; rank < size(); ++rank) needed[traits(rank).device] += bytes[rank];
  for (const Rank& rank : ranks_) {
    const std::string& device = rank.device.backend->traits().device;
    const size_t free = rank.device.backend->free_bytes();
    if (needed[device] > free) {
      fail(ErrorKind::OutOfMemory, "the weights need ", format_bytes(needed[device]), " on ", device, ", which has ",
           format_bytes(free), " free; use a 16-bit dtype, spread the ranks over more devices, or free some memory");
    }
  }
}

int RankGroup::ranks_on(const std::string& device) const {
  return static_cast<int>(
      std::ranges::count(ranks_, device, [](const Rank& rank) { return rank.device.backend->traits().device; }));
}

std::vector<MemoryUse> RankGroup::memory() const {
  std::vector<MemoryUse> uses(ranks_.size());
  std::ranges::transform(ranks_, uses.begin(), [](const Rank& rank) { return rank.device.backend->memory(); });
  return uses;
}

PagePool RankGroup::make_page_pool() {
  constexpr size_t kGrowthBytes = 512 << 20;  // The most that is taken ahead of need.
  size_t capacity = INT32_MAX / kPageTokens;
  size_t largest_page = 0;
  for (const Rank& rank : ranks_) {
    const Backend& backend = *rank.device.backend;
    const size_t share = backend.free_bytes() / 10 * 9 / ranks_on(backend.traits().device);
    capacity = std::min(capacity, kv_cache_bytes_.value_or(share) / rank.model->page_bytes());
    largest_page = std::max(largest_page, rank.model->page_bytes());
  }
  if (capacity == 0) {
    fail(kv_cache_bytes_ ? ErrorKind::Config : ErrorKind::OutOfMemory,
         kv_cache_bytes_ ? str_cat("kv_cache_bytes=", *kv_cache_bytes_) : "the memory left after loading",
         " is less than one page of the KV cache; allow at least ", largest_page, " bytes for each rank");
  }
  return {static_cast<int>(capacity), static_cast<int>(kGrowthBytes / std::max<size_t>(largest_page, 1)),
          [this](int pages) { return grow_cache(pages); }};
}

bool RankGroup::grow_cache(int pages) {
  std::vector<Buffer> slabs(ranks_.size());
  try {
    on_every_rank([&](int index, Rank& rank) {
      slabs[index] = rank.device.backend->allocate(rank.model->page_bytes() * pages, Use::KvCache);
    });
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::OutOfMemory) return false;
    throw;
  }
  for (int index = 0; index < size(); ++index) {
    Rank& rank = ranks_[index];
    for (int page = 0; page < pages; ++page)
      rank.pages.push_back(slabs[index].data() + page * rank.model->page_bytes());
    rank.cache_slabs.push_back(std::move(slabs[index]));
  }
  return true;
}

// Sizes rise in powers of two, so the workspace soon stops moving.
StepSize RankGroup::covering(const StepSize& size) const {
  const auto grown = [](int held, int needed, int least) {
    return needed <= held ? held : static_cast<int>(std::bit_ceil(static_cast<unsigned>(std::max(needed, least))));
  };
  return {.rows = grown(reserved_.rows, size.rows, 16),
          .outputs = grown(reserved_.outputs, size.outputs, 1),
          .copies = grown(reserved_.copies, size.copies, 1),
          .pages = grown(reserved_.pages, size.pages, 256),
          .marked = grown(reserved_.marked, size.marked, 4096)};
}

void RankGroup::make_room_for(const StepSize& size) {
  const StepSize wanted = covering(size);
  reserved_ = {};
  on_every_rank([&](int, Rank& rank) { rank.model->reserve(wanted); });
  reserved_ = wanted;
}

void RankGroup::start_step(const Batch& batch) {
  std::atomic<bool> failed{false};
  on_every_rank([&](int, Rank& rank) {
    try {
      rank.device.backend->start_step(batch, rank.pages, [&](const Step& step) { rank.model->forward(step); });
    } catch (...) {
      // Only the first failure is a cause. The others come from being woken.
      if (failed.exchange(true)) return;
      rank.device.collective->abort();
      throw;
    }
  });
}

StepResult RankGroup::finish_step() {
  for (int index = size() - 1; index > 0; --index) ranks_[index].device.backend->finish_step();
  const StepResult result = ranks_.front().device.backend->finish_step();
  for (const Rank& rank : ranks_) rank.device.collective->check();
  return result;
}

}  // namespace shardwise
