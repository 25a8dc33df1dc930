#include "runtime/footprint.hpp"

#include <algorithm>

#include "cache/page_pool.hpp"
#include "core/errors.hpp"
#include "cpu/backend.hpp"
#include "cpu/comm/shared_memory.hpp"
#include "cuda/sizes.hpp"
#include "load/rank_weights.hpp"
#include "model/workspace.hpp"

namespace shardwise {
namespace {

size_t total(const MemoryUse& use) { return use.weights + use.kv_cache + use.workspace; }

BackendTraits traits_of(const Setup& setup) {
  return setup.on_gpu ? cuda::usual_traits(setup.dtype) : cpu::CpuBackend::usual_traits();
}

void validate(const ModelSpec& spec, const Setup& setup) {
  constexpr int64_t kMaxTokens = int64_t{1} << 30;
  if (setup.length < 1 || setup.length > spec.context) {
    fail(ErrorKind::Config, "length=", setup.length, " is outside the model's context; use 1 to ", spec.context);
  }
  if (const int64_t most = kMaxTokens / round_up(setup.length, kPageTokens); setup.batch < 1 || setup.batch > most) {
    fail(ErrorKind::Config, "batch=", setup.batch, " is out of range; use 1 to ", most);
  }
}

/// The cache and the workspace, which are quick to work out.
std::vector<MemoryUse> estimate_without_weights(const ModelSpec& spec, const ShardPlan& plan, const Setup& setup) {
  const BackendTraits traits = traits_of(setup);
  const int running = std::min(setup.batch, kMaxOutputs);
  const int pages = running * ceil_div(setup.length, kPageTokens);
  const int max_batched_tokens = std::max(traits.max_batched_tokens, spec.causal ? 0 : setup.length);
  const StepSize size = covering({}, {.rows = std::min(running * setup.length, max_batched_tokens),
                                      .outputs = spec.causal ? running : 0,
                                      .pages = pages});
  const int64_t pool =
      PagePool::size_for(pages, PagePool::growth_limit_for(largest_page_bytes(spec, plan, setup.dtype)));

  std::vector<MemoryUse> uses(plan.ranks());
  for (int rank = 0; rank < plan.ranks(); ++rank) {
    const Shard& shard = plan.shard(rank);
    const ScratchShape shape = scratch_shape(spec, shard, rank);
    const int hidden = padded(spec.hidden);
    uses[rank].kv_cache = pool * page_bytes(spec, shard, setup.dtype);
    uses[rank].workspace =
        Activations(spec, shard, rank, traits.activations, size).bytes() +
        (setup.on_gpu ? cuda::bytes_for(plan.collectives(), rank, size, shape, hidden, setup.dtype)
                      : cpu::CpuBackend::bytes_for(size, shape, setup.threads) +
                            SharedMemoryCollective::bytes_for(plan.collectives(), rank, size, hidden));
  }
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

size_t weight_bytes(const ModelSpec& spec, const Shard& shard, const Setup& setup) {
  return RankWeights(spec, shard, setup.dtype, traits_of(setup)).bytes();
}

/// The fewest ranks that fit if each has `available` bytes to itself. Weighing a shard walks all of the model's
/// tensors, so a count is given up at the first rank that is too large.
std::optional<int> fewest_ranks(const ModelSpec& spec, Setup setup, size_t available) {
  const size_t whole = weight_bytes(spec, ShardPlan(spec, 1, setup.cuts).shard(0), setup);
  const int most = setup.cuts == Cuts::OnLeaves ? std::min(spec.heads, kLeaves) : spec.heads;
  for (setup.ranks = 1; setup.ranks <= most; ++setup.ranks) {
    if (whole / setup.ranks > available) continue;
    const ShardPlan plan(spec, setup.ranks, setup.cuts);
    const std::vector<MemoryUse> uses = estimate_without_weights(spec, plan, setup);
    int rank = 0;
    while (rank < setup.ranks && total(uses[rank]) + weight_bytes(spec, plan.shard(rank), setup) <= available) ++rank;
    if (rank == setup.ranks) return setup.ranks;
  }
  return std::nullopt;
}

std::string advise(const ModelSpec& spec, const Setup& setup, const std::vector<FreeMemory>& memories,
                   size_t available) {
  const bool can_spread = setup.on_gpu || memories.front().id != "cpu";
  const auto spread = [&](const ModelSpec& model, const Setup& tried) -> std::string {
    const std::optional<int> ranks = can_spread ? fewest_ranks(model, tried, available) : std::nullopt;
    if (!ranks) return "";
    return str_cat("tp=", *ranks, *ranks > 1 ? " with such a device for each rank" : "");
  };
  std::string ways = spread(spec, setup);
  // Adds a change if that is enough, or, with `may_spread`, if it is with more ranks.
  const auto offer = [&](const std::string& change, const ModelSpec& model, const Setup& tried, bool may_spread) {
    const bool enough = !find_shortage(estimate_memory(model, tried), memories);
    const std::string ranks = enough || !may_spread ? "" : spread(model, tried);
    if (!enough && ranks.empty()) return false;
    ways += str_cat(ways.empty() ? "" : ", or ", change, enough ? "" : " and ", ranks);
    return true;
  };
  Setup narrow = setup;
  narrow.dtype = DType::Float16;
  if (setup.dtype == DType::Float32) offer("a 16-bit dtype", spec, narrow, true);

  ModelSpec smaller = spec;
  for (const auto& [quantization, hint] :
       {std::pair{WeightFormat::Int8, ", or init_inference's dtype"}, {WeightFormat::Int4, ""}}) {
    smaller.quantization = quantization;
    const std::string change = str_cat(name_of(quantization), " weights");
    if (quantization <= spec.quantization || !offer(change, smaller, setup, ways.empty())) continue;
    ways += str_cat(" (quantize, on the unquantised model", hint, ")");
    break;
  }
  if (!ways.empty()) return "it would fit with " + ways;
  return str_cat("no rank count or type would fit, so free some memory or use a smaller model",
                 setup.batch > 1 || setup.length > 1 ? ", batch or length" : "");
}

}  // namespace

std::vector<MemoryUse> estimate_memory(const ModelSpec& spec, const Setup& setup) {
  validate(spec, setup);
  const ShardPlan plan(spec, setup.ranks, setup.cuts);
  std::vector<MemoryUse> uses = estimate_without_weights(spec, plan, setup);
  for (int rank = 0; rank < plan.ranks(); ++rank) uses[rank].weights = weight_bytes(spec, plan.shard(rank), setup);
  return uses;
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

}  // namespace shardwise
