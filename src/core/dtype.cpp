#include "core/dtype.hpp"

#include <bit>
#include <cstring>

#include "core/wide_vectors.hpp"

namespace shardwise {
namespace {

// The conversions select rather than branch, so that the compiler vectorises the loop around them.
constexpr uint32_t kInfinity = 0x7f800000;
constexpr uint32_t kMagnitude = 0x7fffffff;

constexpr uint32_t select(bool condition, uint32_t yes, uint32_t no) {
  const uint32_t mask = condition ? ~0U : 0U;
  return (yes & mask) | (no & ~mask);
}

struct Float32 {
  using Bits = float;
  static float widen(float value) { return value; }
  static float narrow(float value) { return value; }
};

struct BFloat16 {
  using Bits = uint16_t;
  static float widen(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }
  static uint16_t narrow(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    const uint32_t rounded = bits + 0x7fff + ((bits >> 16) & 1);
    return static_cast<uint16_t>(select((bits & kMagnitude) > kInfinity, 0x7fc00000, rounded) >> 16);
  }
};

struct Half {
  using Bits = uint16_t;
  static constexpr uint32_t kRebias = (127 - 15) << 23;

  static float widen(uint16_t bits) {
    const uint32_t magnitude = bits & 0x7fffU;
    const uint32_t normal = (magnitude << 13) + select(magnitude >= 0x7c00, 2 * kRebias, kRebias);
    const auto subnormal = std::bit_cast<uint32_t>(static_cast<float>(bits & 0x3ff) * 0x1p-24F);
    return std::bit_cast<float>(select(magnitude < 0x400, subnormal, normal) | ((bits & 0x8000U) << 16));
  }

  static uint16_t narrow(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    const uint32_t magnitude = bits & kMagnitude;
    const uint32_t normal = (magnitude - kRebias + 0xfff + ((magnitude >> 13) & 1)) >> 13;
    // Floats in [0.5, 1) are 2^-24 apart, as subnormal halves are, so the adder does the rounding.
    const uint32_t subnormal =
        std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - std::bit_cast<uint32_t>(0.5F);
    uint32_t result = select(magnitude < std::bit_cast<uint32_t>(0x1p-14F), subnormal, normal);
    result = select(magnitude >= std::bit_cast<uint32_t>(0x1p16F), 0x7c00, result);
    result = select(magnitude > kInfinity, 0x7e00, result);
    return static_cast<uint16_t>(result | ((bits >> 16) & 0x8000));
  }
};

template <class Visitor>
void with_encoding(DType dtype, Visitor visit) {
  switch (dtype) {
    case DType::Float32:
      return visit(Float32{});
    case DType::Float16:
      return visit(Half{});
    case DType::BFloat16:
      return visit(BFloat16{});
  }
}

template <class From, class To>
void convert_run(const std::byte* from, std::byte* to, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    typename From::Bits in;
    std::memcpy(&in, from + i * sizeof(in), sizeof(in));
    const typename To::Bits out = To::narrow(From::widen(in));
    std::memcpy(to + i * sizeof(out), &out, sizeof(out));
  }
}

}  // namespace

const char* name_of(DType dtype) {
  switch (dtype) {
    case DType::Float32:
      return "float32";
    case DType::Float16:
      return "float16";
    case DType::BFloat16:
      return "bfloat16";
  }
  __builtin_unreachable();
}

std::optional<DType> dtype_named(std::string_view name) {
  for (const DType dtype : {DType::Float32, DType::Float16, DType::BFloat16}) {
    if (name == name_of(dtype)) return dtype;
  }
  return std::nullopt;
}

void convert(const void* from, DType from_type, void* to, DType to_type, size_t count) {
  if (count == 0) return;
  if (from_type == to_type) {
    std::memcpy(to, from, count * size_of(to_type));
    return;
  }
  with_encoding(from_type, [&]<class From>(From) {
    with_encoding(to_type, [&]<class To>(To) {
      with_wide_vectors(
          [=] { convert_run<From, To>(static_cast<const std::byte*>(from), static_cast<std::byte*>(to), count); });
    });
  });
}

}  // namespace shardwise
