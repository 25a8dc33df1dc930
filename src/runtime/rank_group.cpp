#include "runtime/rank_group.hpp"

#include <algorithm>

#include "core/errors.hpp"
#include "load/canonical.hpp"
#include "runtime/preflight.hpp"
#include "runtime/self_test.hpp"

namespace shardwise {

RankGroup::RankGroup(const ModelSpec& spec, const SourceTensors& sources, EngineOptions options,
                     ReadingObserver observer, const std::atomic<bool>& cancelled)
    : spec_(spec),
      options_(std::move(options)),
      plan_(spec, options_.devices.ranks(), options_.devices.cuts()),
      threads_(static_cast<int>(options_.devices.names.size())) {
  const DType dtype = options_.devices.dtype;
  SourceTensors prepared;
  process_group().agree([&] { prepared = prepare_sources(spec, sources, observer); });
  require_same_model(spec, prepared, options_);
  require_fit(spec, options_);

  std::vector<RankDevice> devices = open_devices(spec, plan_, options_.devices);
  for (RankDevice& device : devices)
    ranks_.emplace_back(spec, plan_.shard(process_group().rank() + size()), dtype, std::move(device));
  if (options_.devices.reproducible) require_same_arithmetic();
  const Arithmetic arithmetic = options_.devices.reproducible         ? Arithmetic::Reproducible
                                : find_unlike(&BackendTraits::tuning) ? Arithmetic::Unlike
                                                                      : Arithmetic::Alike;
  process_group().agree([&] {
    on_every_rank([&](Rank& rank) { self_test(rank.backend(), dtype, spec); });
    load(prepared, arithmetic, observer, cancelled);
  });
}

std::optional<std::pair<std::string, std::string>> RankGroup::find_unlike(std::string BackendTraits::* trait) const {
  std::vector<std::string> kinds = process_group().all_gather(traits(0).*trait);
  for (int index = 1; index < size(); ++index) kinds.push_back(traits(index).*trait);
  const auto other = std::ranges::adjacent_find(kinds, std::not_equal_to{});
  return other == kinds.end() ? std::nullopt : std::optional(std::pair(other[0], other[1]));
}

void RankGroup::require_same_arithmetic() const {
  const auto unlike = find_unlike(&BackendTraits::arithmetic);
  if (!unlike) return;
  fail(ErrorKind::Config, "reproducible=True needs devices of one kind, and the ranks have ", unlike->first, " and ",
       unlike->second, "; use like GPUs, or set SHARDWISE_CPU_KERNELS to a set that all hosts have");
}

void RankGroup::on_every_rank(FunctionRef<void(Rank&)> job) {
  threads_.run([&](int index) {
    ranks_[index].backend().activate();
    job(ranks_[index]);
  });
}

// All ranks take the same weight at once, so that its source is needed only for a moment.
void RankGroup::load(const SourceTensors& sources, Arithmetic arithmetic, ReadingObserver observer,
                     const std::atomic<bool>& cancelled) {
  constexpr size_t kHandOverBytes = 64 << 20;  // What this process takes ahead of what its source gives back.
  const size_t slab_bytes = options_.hand_over ? kHandOverBytes / size() : SIZE_MAX;
  const std::vector<DeclaredWeight>& first = ranks_.front().requirements().weights;
  ReadingNotice notice;
  for (const Rank& rank : ranks_) notice.total_bytes += rank.requirements().weight_bytes();
  for (size_t index = 0; index < first.size(); ++index) {
    process_group().check();
    notice.tensors.clear();
    for (const Piece& piece : first[index].assembly.pieces)
      notice.tensors.push_back(first[index].assembly.tensor(piece));
    if (!notice.tensors.empty()) observer(notice);
    on_every_rank([&](Rank& rank) { rank.weights().load_next(sources, slab_bytes, cancelled); });
    for (const Rank& rank : ranks_) notice.done_bytes += rank.requirements().weights[index].bytes();
  }
  on_every_rank([&](Rank& rank) { rank.finish_loading(arithmetic); });
  observer({{}, notice.done_bytes, notice.total_bytes});
}

std::vector<MemoryUse> RankGroup::memory() const {
  std::vector<MemoryUse> uses(ranks_.size());
  std::ranges::transform(ranks_, uses.begin(), [](const Rank& rank) { return rank.backend().memory(); });
  return uses;
}

CacheManager RankGroup::make_cache() {
  const std::optional<size_t>& cap = options_.kv_cache_bytes;
  const std::vector<FreeMemory> memories = gather_free_memory(options_);
  std::map<std::string, size_t> freed = options_.freed_after_loading;
  size_t capacity = INT32_MAX / kPageTokens;
  size_t largest_page = 0;
  for (const Rank& rank : ranks_) {
    const FreeMemory& available = memories[rank.number()];
    const std::string& device = options_.devices.names[rank.number() - process_group().rank()];
    const size_t later = freed[device] / std::ranges::count(options_.devices.names, device);
    const size_t share =
        (available.free / std::ranges::count(memories, available.id, &FreeMemory::id) + later) / 10 * 9;
    largest_page = std::max(largest_page, rank.requirements().cache.page_bytes);
    capacity = std::min(capacity, cap.value_or(share) / rank.requirements().cache.page_bytes);
  }
  capacity = process_group().all_reduce_min(capacity);
  largest_page = std::ranges::max(process_group().all_gather_values<size_t>({largest_page}));
  CacheGroups groups{
      .windows = ranks_.front().requirements().cache.windows,
      .step_tokens = options_.max_batched_tokens > 0 ? options_.max_batched_tokens : traits(0).max_batched_tokens};
  if (capacity < groups.windows.size()) {
    fail(cap ? ErrorKind::Config : ErrorKind::OutOfMemory,
         cap ? str_cat("kv_cache_bytes=", *cap) : "the memory left after loading",
         " is less than one page of the KV cache; allow at least ", largest_page * groups.size(),
         " bytes for each rank");
  }
  // The host's memory is shared with other programs, so old prefixes get only a part of it unless the user set a cap.
  constexpr size_t kIdleDivisor = 10;
  const size_t idle_limit =
      process_group().all_reduce_min(cap || !traits(0).uses_host_memory ? capacity : capacity / kIdleDivisor);
  return {std::move(groups), PagePool(
                                 static_cast<int>(capacity), PagePool::growth_limit_for(largest_page),
                                 [this](int pages) { return grow_cache(pages); }, static_cast<int>(idle_limit))};
}

bool RankGroup::grow_cache(int pages) {
  std::vector<Buffer> slabs(plan_.ranks());
  try {
    process_group().agree([&] {
      on_every_rank([&](Rank& rank) {
        slabs[rank.number()] = rank.backend().allocate(rank.requirements().cache.page_bytes * pages, Use::KvCache);
      });
    });
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::OutOfMemory) return false;
    throw;
  }
  for (Rank& rank : ranks_) rank.add_pages(std::move(slabs[rank.number()]), pages);
  return true;
}

void RankGroup::make_room_for(const StepSize& size) {
  const StepSize wanted = covering(reserved_, size);
  reserved_ = {};
  process_group().agree([&] { on_every_rank([&](Rank& rank) { rank.reserve(wanted); }); });
  on_every_rank([](Rank& rank) { rank.collective().connect(); });
  if (process_group().spans_hosts()) {
    process_group().agree([&] { relayed_logits_.resize(size_t{1} * wanted.copies * spec_.vocabulary); });
  } else if (!process_group().is_alone() && wanted.copies > 0) {
    shared_logits_ = {};
    shared_logits_ = process_group().share(sizeof(float) * wanted.copies * spec_.vocabulary);
  }
  reserved_ = wanted;
}

void RankGroup::start_step(const Batch& batch, std::span<float> hidden) {
  std::atomic<bool> failed{false};
  on_every_rank([&](Rank& rank) {
    try {
      rank.start_step(batch, &rank == &ranks_.front() ? hidden : std::span<float>());
    } catch (...) {
      // Only the first failure is a cause. The others come from being woken.
      if (failed.exchange(true)) return;
      rank.collective().abort();
      throw;
    }
  });
}

StepResult RankGroup::finish_step(const Batch& batch) {
  for (int index = size() - 1; index > 0; --index) ranks_[index].backend().finish_step();
  const StepResult result = ranks_.front().backend().finish_step();
  for (const Rank& rank : ranks_) rank.collective().check();
  return process_group().is_alone() ? result : share_result(result, batch);
}

// A process gets here only if its own part of the step went well, so nobody accepts what a failed rank has spoilt.
StepResult RankGroup::share_result(StepResult result, const Batch& batch) {
  const bool relayed = process_group().spans_hosts();
  const std::span logits(relayed ? relayed_logits_.data() : reinterpret_cast<float*>(shared_logits_.data()),
                         size_t{1} * batch.copies * spec_.vocabulary);
  if (!logits.empty()) {
    if (!relayed) process_group().barrier();  // The last step's have been read.
    if (process_group().rank() == 0) std::copy_n(result.logits, logits.size(), logits.begin());
    if (relayed) process_group().broadcast(0, std::as_writable_bytes(logits));
  }
  std::string words;
  for (const auto bytes : {std::as_bytes(result.sampled), std::as_bytes(result.top_logits)}) {
    if (process_group().rank() == 0) words.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  }
  shared_words_ = process_group().broadcast(words);
  const std::span sampled(reinterpret_cast<const Sampled*>(shared_words_.data()), batch.outputs.size());
  const std::span top_logits(reinterpret_cast<const TopLogit*>(sampled.data() + sampled.size()), batch.top_logits);
  return {sampled, top_logits, logits.data()};
}

void RankGroup::read_token(Rank& rank, int id, Rows out) const {
  const std::string name = "tokens.weight";
  const StoredType stored(out.dtype, spec_.token_format);
  if (!stored.is_block()) return rank.weights().read(name, id, 0, out);
  const Quantizer quantizer{stored.format, out.width, out.width};
  std::vector<std::byte> bytes(size_of(stored) * quantizer.blocks());
  const StoredRows blocks = block_rows(bytes.data(), stored.format, 1, quantizer.blocks());
  rank.weights().read(name, id, 0, blocks);
  quantizer.dequantize(blocks, 0, out);
}

std::vector<float> RankGroup::look_up(std::span<const int32_t> ids) {
  std::vector<float> rows(ids.size() * spec_.embedding);
  const bool shares = !process_group().is_alone() && !process_group().spans_hosts();
  const SharedBlock shared = shares ? process_group().share(sizeof(float) * rows.size()) : SharedBlock();
  float* filled = shares ? reinterpret_cast<float*>(shared.data()) : rows.data();
  const Rows table = dense_rows(filled, DType::Float32, static_cast<int>(ids.size()), spec_.embedding);
  process_group().agree([&] {
    on_every_rank([&](Rank& rank) {
      for (int index = 0; index < table.count; ++index) {
        if (!plan_.shard(rank.number()).vocabulary.contains(ids[index])) continue;
        read_token(rank, ids[index], table.rows(index, 1));
      }
    });
  });
  if (shares) std::copy_n(filled, rows.size(), rows.begin());
  for (int owner = 0; process_group().spans_hosts() && owner < process_group().size(); ++owner) {
    std::vector<float> theirs = rows;
    process_group().broadcast(owner, std::as_writable_bytes(std::span(theirs)));
    for (int index = 0; index < table.count; ++index) {
      if (!plan_.shard(owner).vocabulary.contains(ids[index])) continue;
      std::copy_n(&theirs[size_t{1} * index * table.width], table.width, table.row<float>(index));
    }
  }
  for (float& value : rows) value *= spec_.embedding_scale;
  return rows;
}

void RankGroup::save(const SaveRequest& request) {
  save_ranks(request, spec_, options_.devices.dtype, plan_, process_group(),
             [&](int number, const std::string& tensor, int output, int input, StoredRows out) {
               Rank& rank = ranks_[number - process_group().rank()];
               rank.backend().activate();
               rank.weights().read(tensor, output, input, out);
             });
}

}  // namespace shardwise
