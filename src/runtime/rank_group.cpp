#include "runtime/rank_group.hpp"

#include <algorithm>

#include "core/errors.hpp"
#include "cuda/open.hpp"
#include "runtime/preflight.hpp"
#include "runtime/self_test.hpp"

namespace shardwise {
namespace {

/// Where each round of loading ends among a rank's weights. Ranks of one stage take the same weight at once, so that
/// its source is needed only for a moment. Those of several would wait for each other's unlike weights, and so take an
/// even share of their bytes.
std::vector<size_t> loading_rounds(const Requirements& needed, bool by_bytes) {
  constexpr size_t kRounds = 32;
  std::vector<size_t> ends(by_bytes ? kRounds : needed.weights.size(), needed.weights.size());
  const size_t total = needed.weight_bytes();
  size_t end = 0;
  size_t bytes = 0;
  for (size_t round = 1; round < ends.size(); ++round) {
    while (by_bytes ? bytes < total / kRounds * round : end < round) bytes += needed.weights[end++].bytes();
    ends[round - 1] = end;
  }
  return ends;
}

void add_tensors(const Assembly& assembly, std::vector<std::string>& names) {
  for (const Piece& piece : assembly.pieces) names.push_back(assembly.tensor(piece));
}

}  // namespace

RankGroup::RankGroup(const ModelSpec& spec, const SourceTensors& sources, EngineOptions options,
                     ReadingObserver observer, const std::atomic<bool>& cancelled)
    : spec_(spec),
      options_(std::move(options)),
      plan_(spec, options_.devices.stage_ranks(), options_.devices.cuts(), options_.devices.stages),
      threads_(static_cast<int>(options_.devices.names.size())) {
  const DType dtype = options_.devices.dtype;
  const Speculation& speculation = options_.speculation;
  if (speculation.reported_logits > 0 && plan_.stage_ranks() > 1)
    fail(ErrorKind::Config, "only a lone rank reports its drafts' logits; use tp=1");
  SourceTensors prepared;
  process_group().agree([&] { prepared = prepare_sources(spec, sources, observer, speculation); });
  require_same_model(spec, prepared, options_);
  const std::vector<FreeMemory> memories = require_fit(spec, options_);

  if (speculation.drafter) check_device_limits(*speculation.drafter, spec, options_.devices);
  std::vector<RankDevice> devices = open_devices(spec, plan_, options_.devices);
  for (RankDevice& device : devices)
    ranks_.emplace_back(spec, speculation, plan_.shard(process_group().rank() + size()), dtype, options_.cache_format,
                        std::move(device));
  if (options_.devices.reproducible) require_same_arithmetic();
  place_weights(memories);
  // One rank's CPU may take a product that another's GPU does.
  const Arithmetic arithmetic = options_.devices.reproducible ? Arithmetic::Reproducible
                                : find_unlike(&BackendTraits::tuning) || (offloads() && plan_.stage_ranks() > 1)
                                    ? Arithmetic::Unlike
                                    : Arithmetic::Alike;
  process_group().agree([&] {
    on_every_rank([&](Rank& rank) { self_test(rank.backend(), dtype, spec, options_.cache_format); });
    for (int index = 0; index < size(); ++index)
      ranks_[index].backend().limit_memory(memory_limit(options_, index).value_or(SIZE_MAX));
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

void RankGroup::place_weights(const std::vector<FreeMemory>& memories) {
  std::vector<double> shares;
  process_group().agree([&] {
    for (Rank& rank : ranks_) {
      rank.place_weights(plan_, setup_of(options_, options_.min_tokens), share_of(memories, rank.number()));
      if (rank.requirements().offloads()) rank.backend().offload_to(open_cpu_beside(rank.backend(), options_.devices));
      double on_host = 0;
      double all = 1;
      for (const PlacedWeights& placed : summarize_placement(rank.requirements())) {
        on_host += placed.read_on_host;
        all += placed.read_on_host + placed.read_on_device;
      }
      shares.push_back(rank.requirements().offloads() ? (on_host + 1) / all : 0);
    }
  });
  host_share_ = std::ranges::max(process_group().all_gather_values(shares));
  // No ledger counts graphs. Those of streamed steps would be huge, and such steps are long enough without.
  constexpr int kFew = 16;
  const int graph_rows = !offloads() ? INT32_MAX : options_.devices.reproducible ? 0 : kFew;
  if (!options_.devices.on_gpu() || (!offloads() && !options_.devices.memory)) return;
  for (Rank& rank : ranks_) cuda::limit_graphs(rank.backend(), graph_rows, 2 * kFew);
}

void RankGroup::on_every_rank(FunctionRef<void(Rank&)> job) {
  threads_.run([&](int index) {
    ranks_[index].backend().activate();
    job(ranks_[index]);
  });
}

void RankGroup::load(const SourceTensors& sources, Arithmetic arithmetic, ReadingObserver observer,
                     const std::atomic<bool>& cancelled) {
  constexpr size_t kHandOverBytes = 64 << 20;  // What this process takes ahead of what its source gives back.
  const size_t slab_bytes = options_.hand_over ? kHandOverBytes / size() : SIZE_MAX;
  const bool has_several_stages = ranks_.front().shard().stage != ranks_.back().shard().stage;
  ReadingNotice notice;
  std::vector<std::vector<size_t>> ends;
  for (const Rank& rank : ranks_) {
    notice.total_bytes += rank.requirements().weight_bytes();
    ends.push_back(loading_rounds(rank.requirements(), has_several_stages));
  }
  for (size_t round = 0; round < ends.front().size(); ++round) {
    const auto weights_of = [&](const Rank& rank) {
      const std::vector<size_t>& own = ends[rank.number() - process_group().rank()];
      return std::span(rank.requirements().weights).first(own[round]).subspan(round == 0 ? 0 : own[round - 1]);
    };
    process_group().check();
    notice.tensors.clear();
    size_t bytes = 0;
    for (const Rank& rank : ranks_) {
      for (const DeclaredWeight& weight : weights_of(rank)) {
        bytes += weight.bytes();
        if (has_several_stages || &rank == &ranks_.front()) add_tensors(weight.assembly, notice.tensors);
      }
    }
    if (!notice.tensors.empty()) observer(notice);
    on_every_rank([&](Rank& rank) {
      for (size_t left = weights_of(rank).size(); left > 0; --left)
        rank.weights().load_next(sources, slab_bytes, cancelled);
    });
    notice.done_bytes += bytes;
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
  const std::vector<FreeMemory> memories = gather_free_memory(options_, memory());
  std::map<std::string, size_t> freed = options_.freed_after_loading;
  size_t capacity = INT32_MAX / kPageTokens;
  size_t largest_page = 0;
  size_t step_tokens = SIZE_MAX;
  for (const Rank& rank : ranks_) {
    const FreeMemory& available = memories[rank.number()];
    const std::string& device = options_.devices.names[rank.number() - process_group().rank()];
    const size_t later =
        options_.devices.memory ? 0 : freed[device] / std::ranges::count(options_.devices.names, device);
    const size_t free = available.free / std::ranges::count(memories, available.id, &FreeMemory::id) + later;
    const std::optional<CardBudget>& budget = rank.card_budget();
    // Whoever caps the cache has other uses for the memory.
    step_tokens =
        std::min<size_t>(step_tokens, budget ? budget->step_tokens
                                             : choose_step_tokens(spec_, plan_, rank.number(), rank.requirements(),
                                                                  setup_of(options_, 1), cap ? 0 : free));
    const size_t room = budget ? budget->cache_within(free) : free / 10 * 9;
    const size_t page_bytes = rank.requirements().cache.page_bytes;
    largest_page = std::max(largest_page, page_bytes);
    if (page_bytes > 0) capacity = std::min(capacity, cap.value_or(room) / page_bytes);
  }
  capacity = process_group().all_reduce_min(capacity);
  step_tokens = process_group().all_reduce_min(step_tokens);
  largest_page = std::ranges::max(process_group().all_gather_values<size_t>({largest_page}));
  CacheGroups groups{
      .windows = ranks_.front().requirements().cache.windows,
      .step_tokens = options_.max_batched_tokens > 0 ? options_.max_batched_tokens : static_cast<int>(step_tokens),
      .state_pages = ranks_.front().requirements().cache.state_pages,
      .draft_reach = options_.speculation.is_on() ? Speculator::kReach : 0};
  if (const auto least = static_cast<size_t>(groups.pages_for(1)); capacity < least) {
    fail(cap ? ErrorKind::Config : ErrorKind::OutOfMemory,
         cap ? str_cat("kv_cache_bytes=", *cap) : "the memory left after loading",
         " is less than one page of the KV cache", groups.state_pages > 0 ? " and one sequence's recurrent state" : "",
         "; allow at least ", largest_page * least, " bytes for each rank");
  }
  // The host's memory is shared with other programs, so old prefixes get only a part of it unless the user set a cap.
  constexpr size_t kIdleDivisor = 10;
  const size_t idle_limit =
      process_group().all_reduce_min(cap || !traits(0).uses_host_memory ? capacity : capacity / kIdleDivisor);
  return {std::move(groups), PagePool(
                                 static_cast<int>(capacity), PagePool::growth_limit_for(largest_page),
                                 [this](int pages) { return grow_cache(pages); }, static_cast<int>(idle_limit))};
}

std::optional<Speculator> RankGroup::make_speculator() const {
  const Speculation& speculation = options_.speculation;
  if (!speculation.is_on()) return std::nullopt;
  Requirements whole = requirements_of(spec_, ShardPlan(spec_, 1).shard(0), options_.devices.dtype, traits(0),
                                       options_.cache_format, speculation);
  const auto offloading =
      std::ranges::max_element(ranks_, {}, [](const Rank& rank) { return rank.requirements().offloads(); });
  struct Costs {
    CostRates rates;
    bool offloads;
  };
  const CostRates rates =
      std::ranges::max(
          process_group().all_gather_values<Costs>(
              {{offloading->backend().cost_rates(options_.devices.dtype), offloading->requirements().offloads()}}),
          {}, &Costs::offloads)
          .rates;
  if (offloads()) {  // The rates are then the host's, beside which the drafter and the cache cost little.
    const double factor = 1 / (1 + host_share_ * CostRates::kHostSlowness);
    whole.work.cache_bytes *= factor;
    for (Work* work : {&whole.draft_work.block, &whole.draft_work.each}) {
      for (double* amount : {&work->bytes, &work->expert_bytes, &work->weights}) *amount *= factor;
    }
  }
  const int block_rows = speculation.drafter ? speculation.drafter->block_rows() : 0;
  return Speculator(spec_, speculation, {whole.work, whole.draft_work, block_rows, rates, plan_.stage_ranks()});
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
  on_every_rank([](Rank& rank) { rank.connect(); });
  pipeline_.reserve(wanted);
  reserved_ = wanted;
}

void RankGroup::read_token(Rank& rank, int id, Rows out) const {
  const std::string name = "tokens.weight";
  const StoredType stored(out.dtype, spec_.token_format);
  if (!stored.is_block()) return rank.weights().read(name, id, 0, out);
  const Quantizer quantizer{stored.format, out.width, out.width};
  std::vector<std::byte> bytes(size_of(stored) * quantizer.blocks());
  const StoredRows blocks = block_rows(bytes.data(), stored.format, 1, quantizer.blocks());
  rank.weights().read(name, id, 0, blocks);
  quantizer.dequantize(blocks, {}, out);
}

std::vector<float> RankGroup::look_up(std::span<const int32_t> ids) {
  require_weights();
  std::vector<float> rows(ids.size() * spec_.embedding);
  const bool shares = !process_group().is_alone() && !process_group().spans_hosts();
  const SharedBlock shared = shares ? process_group().share(sizeof(float) * rows.size()) : SharedBlock();
  float* filled = shares ? reinterpret_cast<float*>(shared.data()) : rows.data();
  const Rows table = dense_rows(filled, DType::Float32, static_cast<int>(ids.size()), spec_.embedding);
  process_group().agree([&] {
    on_every_rank([&](Rank& rank) {
      for (int index = 0; index < table.count; ++index) {
        if (!rank.shard().is_first_stage() || !rank.shard().vocabulary.contains(ids[index])) continue;
        read_token(rank, ids[index], table.rows(index, 1));
      }
    });
  });
  if (shares) std::copy_n(filled, rows.size(), rows.begin());
  for (int owner = 0; process_group().spans_hosts() && owner < plan_.stage_ranks(); ++owner) {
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
  require_weights();
  save_ranks(request, spec_, options_.devices.dtype, plan_, process_group(),
             [&](int number, const std::string& tensor, int output, int input, StoredRows out) {
               Rank& rank = ranks_[number - process_group().rank()];
               rank.backend().activate();
               rank.weights().read(tensor, output, input, out);
             });
}

}  // namespace shardwise
