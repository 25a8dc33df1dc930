#include "runtime/misfit.hpp"

#include <algorithm>

#include "core/errors.hpp"
#include "core/host.hpp"

namespace shardwise {
namespace {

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
    if (sum.needed.on_device() > sum.available) return sum;
  }
  return std::nullopt;
}

/// With the smallest steps, unless a rank offloads, and so keeps room for larger ones.
std::optional<Shortage> find_shortage(const ModelSpec& spec, const Setup& setup,
                                      const std::vector<FreeMemory>& memories) {
  if (!setup.may_offload()) return find_shortage(estimate_memory(spec, setup), memories);
  std::vector<MemoryUse> uses;
  for (const RankPlan& rank : plan_ranks(spec, setup, memories)) uses.push_back(rank.use);
  return find_shortage(uses, memories);
}

/// Whether it fits if each rank has `available` bytes to itself. Weighing a shard walks all of the model's tensors, so
/// this gives up at the first rank that is too large.
bool fits_apart(const ModelSpec& spec, const Setup& setup, size_t available) {
  const ShardPlan plan = plan_of(spec, setup);
  for (int rank = 0; rank < plan.ranks(); ++rank) {
    const Requirements needed = requirements_of(spec, plan, rank, setup);
    if (estimate_rank(spec, plan, rank, needed, setup).on_device() > available) return false;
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
  const size_t whole = alone.device_bytes();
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
    const bool enough = !find_shortage(model, tried, memories);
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
  Setup offloading = setup;
  offloading.offload = true;
  if (offloading.may_offload() && !setup.offload && offer("offload=True (--offload)", spec, offloading, false)) {
    size_t on_host = 0;
    for (const RankPlan& rank : plan_ranks(spec, offloading, memories)) on_host += rank.use.host_weights;
    ways += str_cat(" and ", format_bytes(on_host), " of host memory, which is slower");
  }
  if (!ways.empty()) return "it would fit with " + ways;
  return str_cat("no rank count or type would fit, so free some memory or use a smaller model",
                 setup.batch > 1 || setup.length > 1 ? ", batch or length" : "");
}

}  // namespace

std::optional<std::string> explain_misfit(const ModelSpec& spec, const Setup& setup,
                                          const std::vector<FreeMemory>& memories) {
  const std::optional<Shortage> shortage = find_shortage(spec, setup, memories);
  if (!shortage) return std::nullopt;
  const bool weights_alone = shortage->needed.weights > shortage->available;
  return str_cat(
      weights_alone ? setup.may_offload() ? "the weights that cannot be offloaded need " : "the weights need "
                    : "the weights, KV cache and workspace need ",
      format_bytes(weights_alone ? shortage->needed.weights : shortage->needed.on_device()), " on ", shortage->device,
      ", which has ", format_bytes(shortage->available), " free; ", advise(spec, setup, memories, shortage->available));
}

std::optional<std::string> explain_host_misfit(std::span<const RankPlan> ranks, size_t released) {
  size_t bytes = 0;
  bool offloads = false;
  for (const RankPlan& rank : ranks) {
    bytes += rank.use.host_weights + rank.host_workspace;
    offloads = offloads || rank.cache_room;
  }
  const size_t free = bytes > 0 ? Host().free_bytes() + released : 0;
  if (bytes <= free) return std::nullopt;
  return str_cat(offloads ? "the offloaded weights need " : "the n-gram tables need ", format_bytes(bytes),
                 " of host memory, and ", format_bytes(free), " is free; free some, ",
                 offloads ? "quantise the weights, give the GPUs more memory, " : "",
                 "or split the model across hosts");
}

}  // namespace shardwise
