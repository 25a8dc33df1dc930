#include "cuda/gemm/dispatch.hpp"

#include <algorithm>
#include <climits>

namespace shardwise::cuda {
namespace {

constexpr int kSmallM = 16;
constexpr int kPackedRows = 256;  // With more, cuBLASLt makes up for the expanding.
constexpr int kAdaFp8Rows = 64;   // Half of mma_fp8_gemm's tile.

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

int count_own_rows(const Stream& stream, DType dtype, bool reproducible) {
  if (reproducible || !library_serves(dtype, stream.architecture())) return INT_MAX;
  if (!has_tensor_cores(stream, dtype)) return kPlainSmallM;
  constexpr int kWgmmaRows = 256;  // One tile's, so that the weights are read once.
  return stream.has_warpgroups() ? kWgmmaRows : 32;
}

}  // namespace

GemmDispatch::GemmDispatch(Stream& stream, DType dtype, bool reproducible,
                           const std::vector<std::string>& library_folders, MemoryLedger& ledger)
    : stream_(stream),
      cublaslt_(library_folders, stream.card(), ledger),
      reproducible_(reproducible),
      has_tiles_(stream.has_warpgroups() && has_tensor_cores(stream, dtype)),
      may_round_inputs_(!reproducible && has_tensor_cores(stream, dtype) &&
                        (has_tiles_ || (SHARDWISE_HAS_FP8_MMA && stream.architecture() >= 89))),
      own_rows_(count_own_rows(stream, dtype, reproducible)) {}

bool GemmDispatch::run_ordered(Rows in, const Linear& layer, const SumOrder& order, Rows out, bool adds) {
  return reproducible_ && !layer.weight.is_quantized() && fills_gpu(in, layer) &&
         persistent_ordered_gemm(stream_, in, layer, order, out, adds);
}

void GemmDispatch::run_own(Rows in, const Linear& layer, const SumOrder& order, Rows out) {
  if (run_ordered(in, layer, order, out, false)) return;
  // With fewer leaves, the small-M kernel's wider form has too few warps.
  const bool takes_wider = order.leaf_count == kLeaves && (reproducible_ || !layer.weight.is_quantized());
  const int small_m = takes_wider ? kSmallM : kSmallM / 2;
  if (has_tiles_ && rows_together(in, layer) > small_m)
    return (layer.weight.is_quantized() ? wgmma_quantized_gemm : wgmma_gemm)(stream_, in, layer, order, out,
                                                                             reproducible_);
  if (layer.weight.is_quantized()) return quantized_gemm(stream_, in, layer, order, out, reproducible_);
  if (has_tiles_ || !blocked_gemm(stream_, in, layer, order, out, reproducible_))
    small_m_gemm(stream_, in, layer, order, out, reproducible_);
}

// With fewer rows the time goes into reading the weights, so rounding would cost precision and gain nothing.
bool GemmDispatch::rounds_inputs(Rows in, const Linear& layer) const {
  const Matrix& weight = layer.weight;
  return may_round_inputs_ && weight.fp8_inputs && 1 << weight.scales.shift >= kFp8Slab &&
         rows_together(in, layer) > (has_tiles_ ? kSmallM : kAdaFp8Rows);
}

Fp8Inputs GemmDispatch::offer_fp8(Rows in) {
  if (!may_round_inputs_ || in.width > scratch_.widest_fp8_input) return {};
  offered_ = in;
  offered_until_ = stream_.position() + 1;
  return place_fp8_inputs(in, scratch_.fp8_inputs);
}

Fp8Inputs GemmDispatch::rounded(Rows in) {
  const Fp8Inputs codes = place_fp8_inputs(in, scratch_.fp8_inputs);
  const bool is_offered = stream_.position() == offered_until_ && in.data == offered_.data &&
                          in.count == offered_.count && in.width == offered_.width && in.stride == offered_.stride;
  if (!is_offered) round_to_fp8(stream_, in, codes);
  return codes;
}

// With less work, blocks that share the inputs of a tile do better, and so does cuBLASLt unless a gate must follow it.
bool GemmDispatch::fills_gpu(Rows in, const Linear& layer) const {
  constexpr int64_t kSumsEach = 128 * 144;  // For a multiprocessor.
  if (!has_tiles_) return false;
  if (layer.has_experts()) return layer.tiles.rows > kSmallM;
  const int few = layer.weight.is_quantized() ? kPersistentTokens
                  : layer.gated               ? kPersistentTokens / 2
                                              : 2 * kPersistentTokens;
  return in.count > few && int64_t{in.count} * layer.outputs() >= kSumsEach * stream_.multiprocessors();
}

bool GemmDispatch::run_persistent(Rows in, const Linear& layer, Rows out, bool adds) {
  if (reproducible_ || in.empty() || !fills_gpu(in, layer)) return false;
  if (!layer.weight.is_quantized()) {
    persistent_gemm(stream_, in, layer, out, adds);
    return true;
  }
  if (rounds_inputs(in, layer)) persistent_fp8_gemm(stream_, rounded(in), layer, out, adds);
  return rounds_inputs(in, layer);
}

bool GemmDispatch::is_dense_row(Rows in, const Linear& layer) const {
  return !reproducible_ && in.count == 1 && !in.empty() && layer.outputs() > 0 && !layer.weight.is_quantized() &&
         has_tensor_cores(stream_, in.dtype);
}

bool GemmDispatch::norm_and_linear(const ResidualUpdate& update, const Linear& layer, Rows out) {
  if (!is_dense_row(update.normed, layer) || update.normed.width > kMaxNormedRow) return false;
  normed_row_gemm(stream_, update, layer, whole_order(update.normed.width), out);
  return true;
}

bool GemmDispatch::add_linear(Rows in, const Linear& layer, const SumOrder& order, Rows sums) {
  if (is_dense_row(in, layer) && sums.width <= kMaxNormedRow) {
    add_row_gemm(stream_, in, layer, whole_order(in.width), sums);
    return true;
  }
  return run_persistent(in, layer, sums, true) || run_ordered(in, layer, order, sums, true);
}

bool GemmDispatch::expands(Rows in, const Matrix& weight) const {
  const int packed_rows = has_tensor_cores(stream_, in.dtype) ? kPackedRows : kPlainSmallM;
  return weight.is_quantized() && may_expand() && in.count > packed_rows && !stream_.is_capturing();
}

void GemmDispatch::run_expanded(Rows in, const Linear& layer, Rows out) {
  const Matrix& weight = layer.weight;
  const size_t element = size_of(weight.dtype);
  const auto most = static_cast<int>(scratch_.expanded_bytes / (element * weight.inputs * kTile)) * kTile;
  const int each = padded(even_share(weight.outputs, most));
  const int shift = layer.gated ? 1 : 0;
  for (int first = 0; first < weight.outputs; first += each) {
    Linear part = layer;
    part.weight = {scratch_.expanded, weight.dtype, std::min(each, weight.outputs - first), weight.inputs};
    if (layer.bias != nullptr) part.bias += element * first;
    expand_weights(stream_, weight.rows(first, part.weight.outputs), scratch_.expanded);
    stream_.fence();  // Kernels fetch their weights before they wait.
    run_dense(in, part, out.columns(first >> shift, part.weight.outputs >> shift));
  }
}

// A graph holds only our kernels, and a product in it may have several rows for each of the step's.
void GemmDispatch::run_dense(Rows in, const Linear& layer, Rows out) {
  if (in.count <= own_rows_ || stream_.is_capturing()) return run_own(in, layer, whole_order(in.width), out);
  if (CublasLt::can_fuse(layer, out.dtype)) return cublaslt_.multiply(stream_, in, layer, out);
  const Rows product =
      layer.gated ? dense_rows(scratch_.gated_product, out.dtype, out.count, layer.weight.outputs) : out;
  cublaslt_.multiply(stream_, in, {.weight = layer.weight}, product);
  linear_epilogue(stream_, {product}, layer, out);
}

void GemmDispatch::linear(Rows in, const Linear& layer, Rows out) {
  if (out.empty() || run_persistent(in, layer, out, false)) return;
  if (rounds_inputs(in, layer)) return (has_tiles_ ? wgmma_fp8_gemm : mma_fp8_gemm)(stream_, rounded(in), layer, out);
  if (!layer.has_experts() && expands(in, layer.weight)) return run_expanded(in, layer, out);
  if (layer.weight.is_quantized() && !reproducible_ && has_tensor_cores(stream_, in.dtype)) {
    const int rows = rows_together(in, layer);
    if (rows == 1) return quantized_gemv(stream_, in, layer, out);
    if (rows > kSmallM / 2 && !has_tiles_)
      return mma_quantized_gemm(stream_, in, layer, out, {scratch_.expanded, scratch_.expanded_bytes});
  }
  if (layer.has_experts() || layer.weight.is_quantized()) return run_own(in, layer, whole_order(in.width), out);
  run_dense(in, layer, out);
}

void GemmDispatch::linear_partials(Rows in, const Linear& layer, const SumOrder& order, Partials out) {
  // Only the small-M kernel takes a matrix with no inputs, and writes zeros.
  if (in.empty()) return small_m_gemm(stream_, in, layer, order, out.first, false);
  // Without `reproducible` there is one part. A rank of several has few leaves, and cutting its inputs anew gives more
  // of the GPU something to do.
  if (!reproducible_) return linear(in, layer, out.first);
  run_own(in, layer, order, out.first);
}

}  // namespace shardwise::cuda
