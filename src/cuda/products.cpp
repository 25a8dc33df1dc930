#include "cuda/products.hpp"

#include <algorithm>
#include <climits>

namespace shardwise::cuda {
namespace {

/// The order for a matrix that has all of its inputs: kLeaves runs of whole cache lines, in one tree.
SumOrder whole_order(int inputs) {
  constexpr int kUnit = 64;
  SumOrder order{.parts = {{0, kLeaves}}, .leaf_count = kLeaves, .part_count = 1};
  for (int leaf = 0; leaf < kLeaves; ++leaf) {
    const Range units = even_part(ceil_div(inputs, kUnit), kLeaves, leaf);
    order.leaves[leaf].runs[0] = {units.begin * kUnit, std::min(units.end * kUnit, inputs)};
  }
  return order;
}

/// cuBLASLt's 16-bit products are made for tensor cores, which came for float16 with sm_70 and for bfloat16 with sm_80.
bool library_serves(DType dtype, int architecture) {
  return dtype == DType::Float32 || architecture >= (dtype == DType::Float16 ? 70 : 80);
}

int count_own_rows(const Queue& queue, DType dtype, bool reproducible) {
  if (reproducible || !library_serves(dtype, queue.architecture())) return INT_MAX;
  if (!has_tensor_cores(queue, dtype)) return kPlainSkinnyRows;
  return queue.has_warpgroups() ? kMaxOutputs : 32;
}

}  // namespace

Products::Products(Queue& queue, DType dtype, bool reproducible, const std::vector<std::string>& library_folders,
                   MemoryLedger& ledger)
    : queue_(queue),
      blas_(library_folders, queue.card(), ledger),
      reproducible_(reproducible),
      has_tiles_(queue.has_warpgroups() && has_tensor_cores(queue, dtype)),
      own_rows_(count_own_rows(queue, dtype, reproducible)) {}

void Products::run_own(Rows in, const Linear& layer, const SumOrder& order, Rows out) {
  // With fewer leaves, the skinny kernel's wider form has too few warps.
  const int skinny_rows = order.leaf_count == kLeaves ? 16 : 8;
  if (has_tiles_ && in.count > skinny_rows) return tiled_linear(queue_, in, layer, order, out, reproducible_);
  if (has_tiles_ || !blocked_linear(queue_, in, layer, order, out))
    skinny_linear(queue_, in, layer, order, out, reproducible_);
}

void Products::linear(Rows in, const Linear& layer, Rows out, std::byte* scratch) {
  if (out.empty()) return;
  if (in.count <= own_rows_) return run_own(in, layer, whole_order(in.width), out);
  if (Blas::can_fuse(layer, out.dtype)) return blas_.multiply(queue_, in, layer, out);
  const Rows product = layer.gated ? dense_rows(scratch, out.dtype, out.count, layer.weight.outputs) : out;
  blas_.multiply(queue_, in, {.weight = layer.weight}, product);
  linear_epilogue(queue_, product, layer, out);
}

void Products::linear_partials(Rows in, const Matrix& weight, const SumOrder& order, Partials out) {
  // Only the skinny kernel takes a matrix with no inputs, and writes zeros.
  if (in.empty()) return skinny_linear(queue_, in, {.weight = weight}, order, out.first, false);
  // A rank of several has few leaves. Cutting its inputs anew gives more of the GPU something to do.
  const bool cuts_anew = !reproducible_ && order.leaf_count < kLeaves;
  if (in.count <= own_rows_)
    return run_own(in, {.weight = weight}, cuts_anew ? whole_order(in.width) : order, out.first);
  blas_.multiply(queue_, in, {.weight = weight}, out.first);
}

}  // namespace shardwise::cuda
