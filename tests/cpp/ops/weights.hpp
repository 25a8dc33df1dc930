#pragma once

// Matrices of each format, and the reference for the product with one of their rows.

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "harness.hpp"

namespace shardwise::op_tests {

/// The format of a rank's part of a matrix.
struct PartFormat : MatrixFormat {
  int lead = 0;  // See GroupScales.

  constexpr PartFormat(WeightFormat codes) : MatrixFormat(codes, MatrixFormat(codes).group, false) {}
  constexpr PartFormat(MatrixFormat format, int lead) : MatrixFormat(format), lead(lead) {}

  std::string name() const;
};

inline constexpr PartFormat kFp8Inputs{{WeightFormat::Fp8, kUsualGroup, true}, 0};

/// One of each kind of codes. None rounds its inputs.
inline constexpr PartFormat kFormats[] = {WeightFormat::Dense,
                                          WeightFormat::Int8,
                                          WeightFormat::Int4,
                                          {{WeightFormat::Fp8, 128, false}, 64},
                                          {{WeightFormat::AffineInt8, 32, false}, 0},
                                          {{WeightFormat::AffineInt4, 128, false}, 64},
                                          WeightFormat::Nvfp4,
                                          WeightFormat::Mxfp4};

/// Those and kFp8Inputs, for inputs that E4M3 holds.
std::vector<PartFormat> formats_for_coarse_inputs();

enum class Grain : uint8_t {
  /// Small multiples of a power of two. Every type holds them, and float32 holds every sum of their products. E4M3
  /// codes are whole numbers up to 8, so that 128 products with inputs of up to 8 eighths sum within 13 bits.
  Coarse,
  Fine,     // Values that use every bit of their type.
  Extreme,  // Also every E8M0 scale whose weights the model's type holds. Their sums may overflow.
};

/// Whether the CPU may round a product's inputs to bytes, or on AMX both operands to bfloat16.
bool may_take_bytes(const Target& target, WeightFormat format);

/// The type in which a product of many rows takes its inputs and its expanded weights.
DType operand_dtype(const Target& target, WeightFormat format);

/// Inputs within 1 that use all the bits that a product keeps. For bytes, each span has a scale of its own, and each
/// tile one of its largest numbers.
Values fine_inputs(const Target& target, WeightFormat format, int seed, int rows, int width);

/// Eighths within 1, unless the product may take bytes.
Values coarse_inputs(const Target& target, WeightFormat format, int seed, int rows, int width);

/// The distinct rows of a matrix. Of any 256 rows that are not Coarse, each column has every code, every zero point and
/// every E4M3 scale.
class Weights {
 public:
  Weights(Device& device, PartFormat format, Grain grain, int rows, int inputs);

  const Values& values() const { return values_; }
  size_t row_bytes() const { return shape_.row_bytes(); }
  const std::byte* stored(int row) const { return stored_.data() + row_bytes() * row; }

  /// A matrix on the device whose row r is row `source(r)` of these.
  Matrix pack(int outputs, FunctionRef<int(int)> source) const;
  Matrix pack(int outputs) const;

  /// The product of `x` and a row, over the inputs of some leaves.
  Bounded dot(const float* x, int row, std::span<const Leaf> leaves) const;

 private:
  void make_block(WeightFormat format, int row, int first, std::byte* block);
  double expansion_error(double weight, double scale) const;

  Device& device_;
  Grain grain_;
  Matrix shape_;
  Values values_;
  Grid<double> expansion_errors_;
  Values group_scales_;
  std::vector<std::byte> stored_;
};

}  // namespace shardwise::op_tests
