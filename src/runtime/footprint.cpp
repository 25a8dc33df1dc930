#include "runtime/footprint.hpp"

#include <algorithm>
#include <ranges>

#include "cache/cache_manager.hpp"
#include "core/errors.hpp"
#include "core/host.hpp"
#include "cpu/backend.hpp"
#include "cpu/open.hpp"
#include "cuda/sizes.hpp"
#include "model/rank_model.hpp"
#include "runtime/scheduler.hpp"

namespace shardwise {
namespace {

size_t total(const MemoryUse& use) { return use.weights + use.kv_cache + use.workspace; }

BackendTraits traits_of(const Setup& setup) {
  return setup.on_gpu ? cuda::usual_traits(setup.dtype) : cpu::CpuBackend::usual_traits();
}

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

ShardPlan plan_of(const ModelSpec& spec, const Setup& setup) {
  return {spec, setup.ranks / setup.stages, setup.cuts, setup.stages};
}

Requirements requirements_of(const ModelSpec& spec, const ShardPlan& plan, int rank, const Setup& setup) {
  return requirements_of(spec, plan.shard(rank), setup.dtype, traits_of(setup), setup.cache_format, setup.speculation);
}

/// Messages wait with their receiver on a GPU, and with their sender on the CPU.
size_t stage_link_bytes(const Shard& shard, size_t message_bytes, const Setup& setup) {
  if (setup.on_gpu) return shard.is_first_stage() ? 0 : cuda::kStageMessages * message_bytes;
  return shard.is_last_stage() ? 0 : cpu::stage_link_bytes(message_bytes);
}

/// The cache grows on all ranks alike, in steps that the largest page decides.
MemoryUse estimate_rank(const ModelSpec& spec, const ShardPlan& plan, int rank, const Requirements& needed,
                        size_t largest_page, const Setup& setup) {
  const int step_tokens = std::max(setup.step_tokens, traits_of(setup).max_batched_tokens);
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
  return {.weights = needed.weight_bytes() - needed.host_bytes(),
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

struct Shortage {
  std::string device;
  size_t available = 0;
  MemoryUse needed;
};

std::optional<Shortage> find_shortage(const std::vector<MemoryUse>& uses, const std::vector<FreeMemory>& memories) {
  for (const FreeMemory& available : memories) {
    Shortage sum{available.name, available.free};
    for (size_t rank = 0; rank < memories.size(); ++rank) {
      if (memories[rank].id != available.id) continue;
      sum.available += memories[rank].released;
      sum.needed.weights += uses[rank].weights;
      sum.needed.kv_cache += uses[rank].kv_cache;
      sum.needed.workspace += uses[rank].workspace;
    }
    if (total(sum.needed) > sum.available) return sum;
  }
  return std::nullopt;
}

/// Whether it fits if each rank has `available` bytes to itself. Weighing a shard walks all of the model's tensors, so
/// this gives up at the first rank that is too large.
bool fits_apart(const ModelSpec& spec, const Setup& setup, size_t available) {
  const ShardPlan plan = plan_of(spec, setup);
  for (int rank = 0; rank < plan.ranks(); ++rank) {
    const Requirements needed = requirements_of(spec, plan, rank, setup);
    const size_t page_bytes = std::max<size_t>(needed.cache.page_bytes, 1);
    if (total(estimate_rank(spec, plan, rank, needed, page_bytes, setup)) > available) return false;
  }
  return true;
}

bool splits_drafter(const Setup& setup) {
  const std::optional<DraftSpec>& drafter = setup.speculation.drafter;
  const int ranks = setup.ranks / setup.stages;
  return !drafter ||
         (ranks <= ShardPlan::most_ranks(drafter->model) && (setup.cuts == Cuts::Even || kLeaves % ranks == 0));
}

/// The fewest ranks that fit so. It changes pp first for a caller who uses stages, and otherwise tp.
std::optional<Setup> smallest_split(const ModelSpec& spec, const Setup& given, size_t available) {
  const Requirements alone = requirements_of(spec, ShardPlan(spec, 1, given.cuts), 0, given);
  const size_t whole = alone.weight_bytes() - alone.host_bytes();
  const int most_tp = std::min(ShardPlan::most_ranks(spec), given.cuts == Cuts::OnLeaves ? kLeaves : INT32_MAX);
  const auto most_pp = std::ssize(spec.stage_starts());
  std::vector<std::pair<int, int>> splits;  // tp and pp.
  const auto add_every_pp = [&](int tp) {
    for (int pp = 1; pp <= most_pp; ++pp) splits.emplace_back(tp, pp);
  };
  if (given.stages > 1) add_every_pp(given.ranks / given.stages);
  for (int tp = 1; tp <= most_tp; ++tp) splits.emplace_back(tp, given.stages);
  add_every_pp(std::min(most_tp, kLeaves));  // The GPUs of one host, as a rule.
  for (const auto& [tp, pp] : splits) {
    Setup tried = given;
    tried.ranks = tp * pp;
    tried.stages = pp;
    if (whole / tried.ranks <= available && splits_drafter(tried) && fits_apart(spec, tried, available)) return tried;
  }
  return std::nullopt;
}

std::string describe_split(const std::optional<Setup>& split, const Setup& given) {
  if (!split) return "";
  return str_cat("tp=", split->ranks / split->stages,
                 split->stages > 1 || given.stages > 1 ? str_cat(" and pp=", split->stages) : "",
                 split->ranks > 1 ? " with such a device for each rank" : "");
}

std::string advise(const ModelSpec& spec, const Setup& setup, const std::vector<FreeMemory>& memories,
                   size_t available) {
  const bool can_spread = setup.on_gpu || memories.front().id != "cpu";
  const auto split_for = [&](const ModelSpec& model, const Setup& tried) {
    return can_spread ? smallest_split(model, tried, available) : std::nullopt;
  };
  const std::optional<Setup> plain = split_for(spec, setup);
  std::string ways = describe_split(plain, setup);
  const bool takes_stages = plain && plain->stages > 1 && setup.stages == 1;  // And so, as a rule, several hosts.
  // Adds a change if that is enough, or, with `may_spread`, if it is with more ranks.
  const auto offer = [&](const std::string& change, const ModelSpec& model, const Setup& tried, bool may_spread) {
    const bool enough = !find_shortage(estimate_memory(model, tried), memories);
    const std::string ranks = enough || !may_spread ? "" : describe_split(split_for(model, tried), setup);
    if (!enough && ranks.empty()) return false;
    ways += str_cat(ways.empty() ? "" : ", or ", change, enough ? "" : " and ", ranks);
    return true;
  };
  Setup narrow = setup;
  narrow.dtype = DType::Float16;
  if (setup.dtype == DType::Float32) offer("a 16-bit dtype", spec, narrow, true);
  Setup plain_decoding = setup;
  plain_decoding.speculation = {};
  if (setup.speculation.drafter) offer("no drafter (speculate)", spec, plain_decoding, false);
  Setup coded = setup;
  coded.cache_format = CacheFormat::Fp8;
  if (setup.cache_format == CacheFormat::Dense) offer("an fp8 KV cache (kv_cache_dtype)", spec, coded, false);

  ModelSpec smaller = spec;
  for (const auto& [quantization, hint] :
       {std::pair{WeightFormat::Int8, ", or init_inference's dtype"}, {WeightFormat::Int4, ""}}) {
    smaller.quantize(quantization);
    const std::string change = str_cat(name_of(quantization), " weights");
    if (!is_narrower(quantization, spec.narrowest_format()) ||
        !offer(change, smaller, setup, ways.empty() || takes_stages))
      continue;
    ways += str_cat(" (quantize, on the unquantised model", hint, ")");
    break;
  }
  if (!ways.empty()) return "it would fit with " + ways;
  return str_cat("no rank count or type would fit, so free some memory or use a smaller model",
                 setup.batch > 1 || setup.length > 1 ? ", batch or length" : "");
}

}  // namespace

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
  constexpr int kMostTokens = 8192;
  const size_t spare = free / 40 * 3;  // Of the tenth that the cache leaves.
  const int least = traits_of(setup).max_batched_tokens;
  if (!setup.on_gpu || setup.stages > 1) return least;
  setup.length = 4;  // So that a quarter of the rows have logits.
  for (setup.step_tokens = kMostTokens; setup.step_tokens > least; setup.step_tokens /= 2) {
    setup.batch = setup.step_tokens / setup.length;
    if (estimate_rank(spec, plan, rank, needed, std::max<size_t>(needed.cache.page_bytes, 1), setup).workspace <= spare)
      break;
  }
  return setup.step_tokens;
}

std::vector<MemoryUse> estimate_memory_in(const ModelSpec& spec, Setup setup, const std::vector<FreeMemory>& memories) {
  validate(spec, setup);
  const ShardPlan plan = plan_of(spec, setup);
  const std::vector<Requirements> needed = requirements_of_all(spec, plan, setup);
  const auto left = [&](int rank) {
    const size_t share = memories[rank].free / std::ranges::count(memories, memories[rank].id, &FreeMemory::id);
    return share - std::min(share, needed[rank].weight_bytes() - needed[rank].host_bytes());
  };
  const int tightest = std::ranges::min(std::views::iota(0, setup.ranks), {}, left);
  setup.step_tokens = choose_step_tokens(spec, plan, tightest, needed[tightest], setup, left(tightest));
  return estimate_ranks(spec, plan, needed, setup);
}

std::optional<std::string> explain_misfit(const ModelSpec& spec, const Setup& setup,
                                          const std::vector<FreeMemory>& memories) {
  const std::optional<Shortage> shortage = find_shortage(estimate_memory(spec, setup), memories);
  if (!shortage) return std::nullopt;
  const bool weights_alone = shortage->needed.weights > shortage->available;
  return str_cat(weights_alone ? "the weights need " : "the weights, KV cache and workspace need ",
                 format_bytes(weights_alone ? shortage->needed.weights : total(shortage->needed)), " on ",
                 shortage->device, ", which has ", format_bytes(shortage->available), " free; ",
                 advise(spec, setup, memories, shortage->available));
}

std::optional<std::string> explain_host_misfit(size_t bytes) {
  const size_t free = bytes > 0 ? Host().free_bytes() : 0;
  if (bytes <= free) return std::nullopt;
  return str_cat("the n-gram tables need ", format_bytes(bytes), " of host memory, and ", format_bytes(free),
                 " is free; free some, or split the model across hosts");
}

}  // namespace shardwise
