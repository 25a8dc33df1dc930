#include "model/shard_plan.hpp"

#include <algorithm>
#include <bit>

#include "core/errors.hpp"

namespace shardwise {
namespace {

/// Cuts `size` things into `leaves` runs of whole units. The last unit may be short.
struct Axis {
  int size;
  int unit;
  int leaves;

  int edge(int leaf) const { return std::min(size, even_part(ceil_div(size, unit), leaves, leaf).begin * unit); }
  Range span(Range leaf_range) const { return {edge(leaf_range.begin), edge(leaf_range.end)}; }
};

/// MLP columns move in groups of 64, which holds whole quantisation groups and whole cache lines, unless
/// the model is too narrow to give every head a group.
int mlp_unit(const ModelSpec& spec, int width) {
  int unit = 64;
  while (unit > kTile && width / unit < std::max(spec.heads, kLeaves)) unit /= 2;
  return unit;
}

/// Covers `leaves` with the fewest subtrees. The result counts from the first leaf.
SumOrder subtrees(Range leaves) {
  SumOrder order;
  order.leaf_count = leaves.size();
  for (int leaf = leaves.begin; leaf < leaves.end;) {
    int size = kLeaves;
    while (leaf % size != 0 || leaf + size > leaves.end) size /= 2;
    order.parts[order.part_count++] = {leaf - leaves.begin, leaf - leaves.begin + size};
    leaf += size;
  }
  return order;
}

Range held_inputs(const ModelSpec& spec, int begin, int width) {
  if (spec.quantization == WeightFormat::Dense || width == 0) return {begin, begin + width};
  return {begin / kBlockInputs * kBlockInputs, round_up(begin + width, kBlockInputs)};
}

MlpShare share_mlp(const ModelSpec& spec, int width, int leaf_total, Range leaves) {
  const Axis axis{width, mlp_unit(spec, width), leaf_total};
  MlpShare share{.columns = axis.span(leaves), .order = subtrees(leaves)};
  share.inputs = held_inputs(spec, share.columns.begin, share.width());
  const auto column = [&](int leaf) { return padded(axis.edge(leaf) - share.inputs.begin); };
  for (int leaf = leaves.begin; leaf < leaves.end; ++leaf)
    share.order.leaves[leaf - leaves.begin].runs[0] = {column(leaf), column(leaf + 1)};
  return share;
}

Shard make_shard(const ModelSpec& spec, int leaf_total, Range leaves) {
  const Axis heads{spec.heads, 1, leaf_total};
  const int group = spec.heads / spec.kv_heads;

  Shard shard;
  shard.heads = heads.span(leaves);
  shard.kv_heads = {shard.heads.begin / group, ceil_div(shard.heads.end, group)};
  shard.mlp = share_mlp(spec, spec.mlp, leaf_total, leaves);
  shard.expert = share_mlp(spec, spec.expert_mlp, leaf_total, leaves);
  shard.head_stride = padded(spec.head_dim);
  shard.attention_inputs = held_inputs(spec, shard.heads.begin * shard.head_stride, shard.attention_width());
  shard.attention_order = shard.parallel_order = subtrees(leaves);

  const auto column = [&](int leaf) { return heads.edge(leaf) * shard.head_stride - shard.attention_inputs.begin; };
  for (int leaf = leaves.begin; leaf < leaves.end; ++leaf) {
    const int local = leaf - leaves.begin;
    const Range attention_run{column(leaf), column(leaf + 1)};
    const Range mlp_run = shard.mlp.order.leaves[local].runs[0];
    const int offset = shard.attention_inputs.size();
    shard.attention_order.leaves[local].runs[0] = attention_run;
    shard.parallel_order.leaves[local] = {{attention_run, {offset + mlp_run.begin, offset + mlp_run.end}}};
  }
  return shard;
}

}  // namespace

ShardPlan::ShardPlan(const ModelSpec& spec, int ranks, Cuts cuts) {
  spec.validate();
  if (ranks < 1) fail(ErrorKind::Config, "tp=", ranks, " is not a rank count; use tp=1 or more");
  if (ranks > spec.heads) {
    fail(ErrorKind::Config, "tp=", ranks, " is more than the model's ", spec.heads,
         " attention heads; use tp=", spec.heads, " or fewer");
  }
  if (cuts == Cuts::OnLeaves && ranks > kLeaves) {
    fail(ErrorKind::Config, "tp=", ranks, " cannot be reproducible, since sums have only ", kLeaves,
         " parts; use tp=", kLeaves, " or fewer, or omit reproducible");
  }
  // Even cuts give every rank one subtree of the same size: of the usual tree if the count divides it.
  const int leaves_each = static_cast<int>(std::bit_ceil(static_cast<unsigned>(ceil_div(kLeaves, ranks))));
  const int leaf_total = cuts == Cuts::OnLeaves ? kLeaves : ranks * leaves_each;
  collectives_.slots.resize(round_up(leaf_total, kLeaves));

  Range leaves;
  for (int rank = 0; rank < ranks; ++rank) {
    leaves = {leaves.end, std::max(leaves.end, even_part(leaf_total, ranks, rank).end)};
    // With fewer heads than leaves some leaves have none, and every rank needs one.
    while (Axis{spec.heads, 1, leaf_total}.span(leaves).size() == 0) ++leaves.end;
    Shard shard = make_shard(spec, leaf_total, leaves);
    shard.vocabulary = Axis{spec.vocabulary, kTile, ranks}.span({rank, rank + 1});
    if (spec.learned_positions) shard.positions = Axis{spec.context, kTile, ranks}.span({rank, rank + 1});
    if (spec.token_types > 0) {  // Both small tables go to one rank; see Transformer::embed.
      shard.token_types = {0, rank == 0 ? spec.token_types : 0};
      if (spec.learned_positions) shard.positions = {0, rank == 0 ? spec.context : 0};
    }
    for (int part = 0; part < shard.mlp.order.part_count; ++part) {
      collectives_.slots[leaves.begin + shard.mlp.order.parts[part].begin] = {rank, part};
    }
    collectives_.shares.push_back({.parts = shard.mlp.order.part_count, .vocabulary = shard.vocabulary});
    shards_.push_back(shard);
  }
}

}  // namespace shardwise
