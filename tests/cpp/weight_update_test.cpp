// The copies that a GPU makes within its own memory, carried out on the host.

#include <numeric>

#include "cpu/backend.hpp"
#include "load/rank_weights.hpp"
#include "support.hpp"

namespace shardwise {
namespace {

/// Stores matrices row by row, and copies as the GPU's kernel does.
class RowBackend final : public cpu::CpuBackend {
 public:
  RowBackend() : CpuBackend(1) {}

  void pack(RowReader read, const Matrix& to) override { fill_rows(read, to); }
  std::optional<int> gpu() const override { return 0; }
  void copy_strided(const StridedCopy& copy) override {
    const int width = copy.moves_in_packs(8) ? 8 : 1;
    widths.push_back(width);
    for (int row = 0; row < copy.rows.count; ++row) {
      for (int column = 0; column < copy.columns.count; column += width)
        convert(copy.source(row, column), copy.from.dtype, copy.target(row, column), copy.to.dtype, width);
    }
  }

  std::vector<int> widths;
};

/// Rising numbers, which pose as a GPU's memory.
class Ramp final : public Storage {
 public:
  explicit Ramp(float first) { std::iota(values_.begin(), values_.end(), first); }

  const std::string& name() const override { return name_; }
  size_t size() const override { return sizeof(values_); }
  void read(size_t offset, size_t bytes, std::byte* to) const override {
    std::copy_n(address_on(0) + offset, bytes, to);
  }
  const std::byte* address_on(int) const override { return reinterpret_cast<const std::byte*>(values_.data()); }

 private:
  std::string name_ = "ramp";
  alignas(32) std::array<float, 8192> values_{};
};

struct CopyCase {
  const char* name;
  SourceTensor view;  // Of 40 x 48.
  Selection outputs;
  Selection inputs;
  std::vector<int> widths;
};

TEST(WeightUpdate, CopiesWithinAGpuStoreWhatLoadingStores) {
  const SourceTensor plain{.shape = {40, 48}, .strides = {48, 1}};
  const Selection reversed{40, {{{0, 10}, 32}, {{10, 20}, 16}, {{20, 25}, 0}}};
  const Selection uneven{40, {{{0, 3}, 0}, {{3, 9}, 16}, {{9, 15}, 24}, {{15, 21}, 50}}};
  const std::vector<CopyCase> cases{
      {"a slice", plain, select_range(40, {7, 33}, 16), select_range(48, {8, 40}), {8}},
      {"interleaved rows", plain, select_groups(40, {3, 40}, 8, 16, 8), select_all(48), {8}},
      {"padded heads", plain, select_all(40), select_heads(4, {1, 4}, 12), {1}},
      {"heads in packs", plain, select_all(40), select_heads(6, {2, 6}, 8), {8}},
      {"reversed runs", plain, reversed, select_all(48), {8}},
      {"uneven runs", plain, uneven, select_range(48, {4, 20}), {1, 1, 1}},
      {"an unaligned start", {.offset = 4, .shape = {40, 48}, .strides = {48, 1}}, select_all(40), select_all(48), {1}},
      {"transposed", {.shape = {40, 48}, .strides = {1, 40}}, select_range(40, {5, 40}), select_all(48), {1}},
      {"fused by head", {.shape = {4, 10, 48}, .strides = {1440, 48, 1}}, reversed, select_all(48), {8}}};
  for (const CopyCase& each : cases) {
    SCOPED_TRACE(each.name);
    const auto sources_from = [&](float first) {
      SourceTensor view = each.view;
      view.storage = std::make_shared<Ramp>(first);
      view.dtype = DType::Float32;
      return SourceTensors{{"part.weight", {.tiles = {{view}}}}};
    };
    const DeclaredWeight declared{
        .assembly = {.outputs = 96, .inputs = 64, .pieces = {{"part", each.outputs, {48, 48, each.inputs}}}}};
    std::array<DeclaredWeight, 2> weights{declared, declared};
    RowBackend backend;
    RankWeights loaded({weights.data(), 1}, DType::Float32, backend);
    RankWeights updated({&weights[1], 1}, DType::Float32, backend);
    const std::atomic<bool> cancelled{false};
    loaded.load_next(sources_from(1), SIZE_MAX, cancelled);
    updated.load_next(sources_from(9000), SIZE_MAX, cancelled);
    updated.update(sources_from(1));
    EXPECT_TRUE(std::equal(weights[0].data, weights[0].data + declared.bytes(), weights[1].data));
    EXPECT_EQ(backend.widths, each.widths);
  }
}

}  // namespace
}  // namespace shardwise
