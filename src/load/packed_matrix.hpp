#pragma once

// A quantised matrix as its publisher stores it, and its way into blocks. No code or scale is rounded on that way.

#include <optional>

#include "load/grid.hpp"

namespace shardwise {

/// How codes and zero points lie in the units of their grids, lowest bits first.
enum class Packing : uint8_t {
  Bytes,  // Floats, or integers in two's complement. A zero point has a byte.
  Words,  // Unsigned integers in 32 bits: codes along the inputs, and zero points along the outputs.
  Gptq,   // The same, but a word of zero points is stored less a word of ones.
  Awq,    // Both along the outputs, in the order 0, 2, 4, 6, 1, 3, 5, 7.
};

enum class ScaleType : uint8_t { Float32, Float16, BFloat16, E4M3, E8M0 };

struct PackedLayout {
  WeightFormat format = WeightFormat::Fp8;
  int outputs = 0;
  int inputs = 0;
  Packing packing = Packing::Bytes;
  Grid codes;
  Grid scales;
  std::optional<Grid> zeros;
  ScaleType scale_type = ScaleType::Float32;
  int scale_outputs = 1;  // That share a scale.
  int scale_inputs = 1;
  bool symmetric = true;  // Any zero points must then be in the middle of the codes.
  float factor = 1;       // Nvfp4's, of the whole tensor.
};

/// The rows `first`, `first + step` and so on.
struct SteppedRows {
  int first = 0;
  int step = 1;

  Range covering(int count) const { return {first, first + (count - 1) * step + 1}; }
};

/// As a Storage it holds the float32 values that it stands for, [outputs, inputs]. So views of it find fused rows as in
/// any other tensor, and a matrix that the engine only holds dense needs no code of its own.
class PackedMatrix final : public Storage {
 public:
  /// Throws if the grids do not fit the sizes.
  explicit PackedMatrix(PackedLayout layout);

  const std::string& name() const override { return layout_.codes.storage->name(); }
  size_t size() const override { return sizeof(float) * layout_.outputs * layout_.inputs; }
  void read(size_t offset, size_t bytes, std::byte* to) const override;

  int inputs() const { return layout_.inputs; }
  WeightFormat format() const { return layout_.format; }
  bool is_transposed() const { return layout_.codes.transposed; }

  /// Whether a matrix that is cut so holds the same values.
  bool fits(const Quantizer& quantizer) const;

  /// Blocks, or group scales, from the `first` of a row on.
  void read_blocks(const Quantizer& quantizer, SteppedRows rows, int first, StoredRows out) const;
  void read_scales(const Quantizer& quantizer, SteppedRows rows, int first, Rows out) const;

 private:
  /// Codes in the order of their inputs, which begin at a multiple of 8. Integers are still as the file has them.
  Patch read_codes(Range rows, Range inputs) const;
  uint8_t code_at(const Patch& codes, int row, int input) const;

  /// For each row, one for each of the file's groups. The rows follow each other with no gap.
  Patch read_scale_values(Range rows, Range groups) const;  // Floats.
  Patch read_zeros(Range rows, Range groups) const;         // Signed bytes.

  template <WeightFormat kFormat>
  void repack(const Quantizer& quantizer, SteppedRows rows, int first, StoredRows out) const;
  template <WeightFormat kFormat>
  void copy_block_scales(SteppedRows rows, int first, StoredRows out) const;
  void decode(Range rows, Range inputs, std::byte* to) const;
  [[noreturn]] void refuse(const Grid& grid, const char* problem) const;

  PackedLayout layout_;
  BlockFormat blocks_;
};

}  // namespace shardwise
