#include "runtime/footprint.hpp"

#include <algorithm>
#include <ranges>

#include "cache/cache_manager.hpp"
#include "core/errors.hpp"
#include "cpu/backend.hpp"
#include "cpu/open.hpp"
#include "cuda/sizes.hpp"
#include "model/rank_model.hpp"
#include "runtime/card_budget.hpp"
#include "runtime/scheduler.hpp"

namespace shardwise {
namespace {

void validate(const ModelSpec& spec, const Setup& setup) {
  constexpr int64_t kMaxTokens = int64_t{1} << 30;
  if (setup.stages < 1 || setup.ranks % setup.stages != 0) {
    fail(ErrorKind::Config, setup.ranks, " ranks cannot form pp=", setup.stages,
         " equal stages; use a pp that divides them");
  }
  if (setup.length < 1 || setup.length > spec.context) {
    fail(ErrorKind::Config, "length=", setup.length, " is outside the model's context; use 1 to ", spec.context);
  }
  if (const int64_t most = kMaxTokens / round_up(setup.length, kPageTokens); setup.batch < 1 || setup.batch > most) {
    fail(ErrorKind::Config, "batch=", setup.batch, " is out of range; use 1 to ", most);
  }
}

/// Messages wait with their receiver on a GPU, and with their sender on the CPU.
size_t stage_link_bytes(const Shard& shard, size_t message_bytes, const Setup& setup) {
  if (setup.on_gpu) return shard.is_first_stage() ? 0 : cuda::kStageMessages * message_bytes;
  return shard.is_last_stage() ? 0 : cpu::stage_link_bytes(message_bytes);
}

/// The cache grows on all ranks alike, in steps that the largest page decides.
MemoryUse estimate_rank(const ModelSpec& spec, const ShardPlan& plan, int rank, const Requirements& needed,
                        size_t largest_page, const Setup& setup) {
  const int step_tokens = setup.step_tokens > 0 ? setup.step_tokens : traits_of(setup).max_batched_tokens;
  const int running = std::min(setup.batch, step_tokens);
  const CacheGroups prefilling{needed.cache.windows, step_tokens, needed.cache.state_pages};
  const CacheGroups decoding{needed.cache.windows, 1, needed.cache.state_pages};
  const int prompts = std::min(running, 2);  // One ends in a step, and the next begins.
  const int64_t pages =
      prompts * prefilling.pages_for(setup.length) + (running - prompts) * decoding.pages_for(setup.length);
  const int64_t entries = int64_t{running} *
                          (ceil_div(setup.length, kPageTokens) + ceil_div(decoding.state_pages, decoding.size())) *
                          decoding.size();
  const int rows = Scheduler::rows_in_pipeline(int64_t{setup.batch} * setup.length, ceil_div(running, setup.stages),
                                               step_tokens, setup.stages);
  const StepSize size =
      covering({}, {.rows = std::min(running * setup.length, std::max(rows, spec.causal ? 0 : setup.length)),
                    .outputs = spec.causal ? running : 0,
                    .pages = static_cast<int>(std::min<int64_t>(entries, 1 << 30))});
  const Shard& shard = plan.shard(rank);
  const CollectiveSize exchanged = collective_size(shard, needed, size, setup.cuts == Cuts::OnLeaves);
  return {.weights = needed.device_bytes(),
          .kv_cache = PagePool::size_for(pages, PagePool::growth_limit_for(largest_page)) * needed.cache.page_bytes,
          .workspace = Workspace::bytes_for(needed.arenas, size) +
                       stage_link_bytes(shard, stage_message_bytes(shard, needed, size), setup) +
                       (setup.on_gpu ? cuda::bytes_for(plan.collectives(), shard.rank, size, needed.scratch, exchanged,
                                                       setup.dtype)
                                     : cpu::CpuBackend::bytes_for(size, needed.scratch, setup.threads) +
                                           cpu::collective_bytes(plan.collectives(), shard.rank, exchanged)),
          .host_weights = needed.host_bytes()};
}

std::vector<Requirements> requirements_of_all(const ModelSpec& spec, const ShardPlan& plan, const Setup& setup) {
  std::vector<Requirements> needed(plan.ranks());
  for (int rank = 0; rank < plan.ranks(); ++rank) needed[rank] = requirements_of(spec, plan, rank, setup);
  return needed;
}

std::vector<MemoryUse> estimate_ranks(const ModelSpec& spec, const ShardPlan& plan,
                                      const std::vector<Requirements>& needed, const Setup& setup) {
  size_t largest_page = 0;
  for (const Requirements& own : needed) largest_page = std::max(largest_page, own.cache.page_bytes);
  std::vector<MemoryUse> uses(plan.ranks());
  for (int rank = 0; rank < plan.ranks(); ++rank)
    uses[rank] = estimate_rank(spec, plan, rank, needed[rank], largest_page, setup);
  return uses;
}

}  // namespace

BackendTraits traits_of(const Setup& setup) {
  return setup.on_gpu ? cuda::usual_traits(setup.dtype) : cpu::CpuBackend::usual_traits();
}

ShardPlan plan_of(const ModelSpec& spec, const Setup& setup) {
  return {spec, setup.ranks / setup.stages, setup.cuts, setup.stages};
}

Requirements requirements_of(const ModelSpec& spec, const ShardPlan& plan, int rank, const Setup& setup) {
  return requirements_of(spec, plan.shard(rank), setup.dtype, traits_of(setup), setup.cache_format, setup.speculation);
}

MemoryUse estimate_rank(const ModelSpec& spec, const ShardPlan& plan, int rank, const Requirements& needed,
                        const Setup& setup) {
  return estimate_rank(spec, plan, rank, needed, std::max<size_t>(needed.cache.page_bytes, 1), setup);
}

CollectiveSize collective_size(const Shard& shard, const Requirements& needed, const StepSize& size,
                               bool reproducible) {
  return {.rows = size.rows,
          .hidden = needed.widest_residual,
          .terms = reproducible ? needed.scratch.slots_each : 1,
          .outputs = shard.is_last_stage() ? size.outputs : 0,
          .whole_rows = shard.is_last_stage() ? size.whole_rows : 0};
}

size_t stage_message_bytes(const Shard& shard, const Requirements& needed, const StepSize& size) {
  return sizeof(float) * needed.stage_width * ceil_div(size.rows, shard.ranks);
}

std::vector<MemoryUse> estimate_memory(const ModelSpec& spec, const Setup& setup) {
  validate(spec, setup);
  const ShardPlan plan = plan_of(spec, setup);
  return estimate_ranks(spec, plan, requirements_of_all(spec, plan, setup), setup);
}

// Larger steps fill the last round of a product's tiles better, and give each expert more tokens for its weights.
int choose_step_tokens(const ModelSpec& spec, const ShardPlan& plan, int rank, const Requirements& needed, Setup setup,
                       size_t free) {
  const int most = setup.on_gpu ? 8192 : 1024;
  const size_t spare = free / 40 * 3;  // Of the tenth that the cache leaves.
  const int least = traits_of(setup).max_batched_tokens;
  if (setup.stages > 1 || (!setup.on_gpu && spec.all<MoeSpec>().empty())) return least;
  setup.length = 4;  // So that a quarter of the rows have logits.
  for (setup.step_tokens = most; setup.step_tokens > least; setup.step_tokens /= 2) {
    setup.batch = setup.step_tokens / setup.length;
    if (estimate_rank(spec, plan, rank, needed, setup).workspace <= spare) break;
  }
  return setup.step_tokens;
}

size_t share_of(const std::vector<FreeMemory>& memories, int rank) {
  size_t all = memories[rank].free;
  for (const FreeMemory& other : memories) all += other.id == memories[rank].id ? other.released : 0;
  return all / std::ranges::count(memories, memories[rank].id, &FreeMemory::id);
}

size_t usable_memory(size_t cap, bool on_gpu) { return cap - std::min(cap, on_gpu ? cuda::kRuntimeBytes : 0); }

std::vector<RankPlan> plan_ranks(const ModelSpec& spec, Setup setup, const std::vector<FreeMemory>& memories) {
  validate(spec, setup);
  const ShardPlan plan = plan_of(spec, setup);
  std::vector<Requirements> needed = requirements_of_all(spec, plan, setup);
  std::vector<std::optional<CardBudget>> budgets;
  int step_tokens = INT32_MAX;
  for (int rank = 0; rank < setup.ranks; ++rank) {
    budgets.push_back(budget_card(spec, plan, rank, needed[rank], setup, share_of(memories, rank)));
    if (budgets.back()) step_tokens = std::min(step_tokens, budgets.back()->step_tokens);
  }
  const auto left = [&](int rank) {
    return share_of(memories, rank) - std::min(share_of(memories, rank), needed[rank].device_bytes());
  };
  auto resident = std::views::iota(0, setup.ranks) | std::views::filter([&](int rank) { return !budgets[rank]; });
  if (!resident.empty()) {
    const int tightest = std::ranges::min(resident, {}, left);
    step_tokens =
        std::min(step_tokens, choose_step_tokens(spec, plan, tightest, needed[tightest], setup, left(tightest)));
  }
  setup.step_tokens = step_tokens;
  std::vector<RankPlan> ranks;
  for (const MemoryUse& use : estimate_ranks(spec, plan, needed, setup)) {
    const auto rank = static_cast<int>(ranks.size());
    RankPlan& own = ranks.emplace_back(RankPlan{use, summarize_placement(needed[rank]), step_tokens});
    if (needed[rank].offloads()) own.host_workspace = cuda::kHostWorkspaceBytes;
    if (!budgets[rank]) continue;
    own.cache_room = budgets[rank]->cache_within(left(rank));
    own.use.kv_cache = std::min(use.kv_cache, budgets[rank]->kv_cache);  // It grows no further ahead of need.
  }
  return ranks;
}

}  // namespace shardwise
