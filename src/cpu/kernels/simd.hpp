#pragma once

// One vector of floats for the instruction set that this file is being compiled for.
//
// Kernels call no inline function of the standard library: the linker keeps one copy of each, and could
// give a processor without AVX the copy that was compiled here.

#include <cstdint>
#include <cstring>
#include <utility>

#include "core/dtype.hpp"

#ifdef __SSE2__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace shardwise::cpu::SHARDWISE_ISA {

#if defined(__AVX512F__)
inline constexpr int kLanes = 16;
inline constexpr int kAccumulators = 24;  // Registers that a tile may fill with sums.
#elif defined(__AVX2__)
inline constexpr int kLanes = 8;
inline constexpr int kAccumulators = 12;
#elif defined(__aarch64__)
inline constexpr int kLanes = 4;
inline constexpr int kAccumulators = 20;
#else
inline constexpr int kLanes = 4;
inline constexpr int kAccumulators = 12;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Pairs = int16_t __attribute__((vector_size(4 * kLanes)));  // Two whole numbers in each lane.
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));

struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

/// Two bfloat16 values, which move about as the bits of one float.
struct BFloat16Pair {
  float bits;
};

#ifdef __AVX512BF16__
inline constexpr bool kHasPairs = true;
#else
inline constexpr bool kHasPairs = false;
#endif

#ifdef __AMX_BF16__
inline constexpr bool kHasTiles = true;
#else
inline constexpr bool kHasTiles = false;
#endif

/// Calls `visit` with a value of the storage type that `dtype` names.
template <class Visitor>
void with_storage(DType dtype, Visitor visit) {
  switch (dtype) {
    case DType::Float32:
      return visit(float{});
    case DType::Float16:
      return visit(Half{});
    case DType::BFloat16:
      return visit(BFloat16{});
  }
}

template <class T>
SHARDWISE_SHARED T load_bytes(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

template <class From>
SHARDWISE_SHARED Vec as_floats(From bits) {
  return __builtin_bit_cast(Vec, bits);
}

SHARDWISE_SHARED Vec splat(float value) { return value - Vec{}; }
SHARDWISE_SHARED Vec load(const float* from) { return load_bytes<Vec>(from); }
SHARDWISE_SHARED void store(float* to, Vec value) { std::memcpy(to, &value, sizeof(value)); }
SHARDWISE_SHARED Vec max(Vec a, Vec b) { return a > b ? a : b; }

#if defined(__AVX512F__)

// The masked forms spare g++ 12 a false warning about an undefined operand, and compile to the same code.
SHARDWISE_SHARED Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
SHARDWISE_SHARED Vec load(const Half* from) { return _mm512_maskz_cvtph_ps(0xffff, load_bytes<__m256i>(from)); }
SHARDWISE_SHARED void store(Half* to, Vec value) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT));
}
SHARDWISE_SHARED Words load_words(const void* from) {
  return __builtin_bit_cast(Words, _mm512_maskz_cvtepu16_epi32(0xffff, load_bytes<__m256i>(from)));
}
SHARDWISE_SHARED Shorts bytes_as_shorts(const void* from) {
  return __builtin_bit_cast(Shorts, _mm256_cvtepu8_epi16(load_bytes<__m128i>(from)));
}
SHARDWISE_SHARED Words bytes_as_words(const void* from) {
  return __builtin_bit_cast(Words, _mm512_maskz_cvtepu8_epi32(0xffff, load_bytes<__m128i>(from)));
}

#elif defined(__AVX2__)

SHARDWISE_SHARED Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
SHARDWISE_SHARED Vec load(const Half* from) { return _mm256_cvtph_ps(load_bytes<__m128i>(from)); }
SHARDWISE_SHARED void store(Half* to, Vec value) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}
SHARDWISE_SHARED Words load_words(const void* from) {
  return __builtin_bit_cast(Words, _mm256_cvtepu16_epi32(load_bytes<__m128i>(from)));
}
SHARDWISE_SHARED Shorts bytes_as_shorts(const void* from) {
  return __builtin_bit_cast(Shorts, _mm_cvtepu8_epi16(_mm_loadu_si64(from)));
}
SHARDWISE_SHARED Words bytes_as_words(const void* from) {
  return __builtin_bit_cast(Words, _mm256_cvtepu8_epi32(_mm_loadu_si64(from)));
}

#elif defined(__aarch64__)

SHARDWISE_SHARED Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
SHARDWISE_SHARED Vec load(const Half* from) { return vcvt_f32_f16(load_bytes<float16x4_t>(from)); }
SHARDWISE_SHARED void store(Half* to, Vec value) { vst1_u16(&to->bits, vreinterpret_u16_f16(vcvt_f16_f32(value))); }
SHARDWISE_SHARED Words load_words(const void* from) { return vmovl_u16(load_bytes<uint16x4_t>(from)); }

#else

SHARDWISE_SHARED Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
SHARDWISE_SHARED Words load_words(const void* from) { return __builtin_convertvector(load_bytes<Shorts>(from), Words); }
SHARDWISE_SHARED Vec load(const Half* from) {
  constexpr uint32_t kRebias = (127 - 15) << 23;
  const Words bits = load_words(from);
  const Ints magnitude = __builtin_bit_cast(Ints, bits & 0x7fff);
  const Words normal = ((bits & 0x7fff) << 13) + kRebias;
  const Vec subnormal = __builtin_convertvector(magnitude, Vec) * 0x1p-24F;
  const Vec value = magnitude < 0x400 ? subnormal : as_floats(magnitude >= 0x7c00 ? normal + kRebias : normal);
  return as_floats(__builtin_bit_cast(Words, value) | ((bits & 0x8000) << 16));
}

#endif

#ifndef __AVX2__
using Bytes = uint8_t __attribute__((vector_size(kLanes)));
SHARDWISE_SHARED Shorts bytes_as_shorts(const void* from) {
  return __builtin_convertvector(load_bytes<Bytes>(from), Shorts);
}
SHARDWISE_SHARED Words bytes_as_words(const void* from) {
  return __builtin_convertvector(bytes_as_shorts(from), Words);
}
#endif

using ByteTable = uint8_t __attribute__((vector_size(16)));

// Each byte of `indices` is below 16.
#if defined(__AVX512F__)
SHARDWISE_SHARED Pairs look_up_bytes(ByteTable table, Pairs indices) {
  const __m512i four_times = _mm512_maskz_broadcast_i32x4(0xffff, __builtin_bit_cast(__m128i, table));
  return __builtin_bit_cast(Pairs, _mm512_shuffle_epi8(four_times, __builtin_bit_cast(__m512i, indices)));
}
#elif defined(__AVX2__)
SHARDWISE_SHARED Pairs look_up_bytes(ByteTable table, Pairs indices) {
  const auto twice = __builtin_shufflevector(table, table, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 0, 1,
                                             2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
  return __builtin_bit_cast(
      Pairs, _mm256_shuffle_epi8(__builtin_bit_cast(__m256i, twice), __builtin_bit_cast(__m256i, indices)));
}
#elif defined(__aarch64__)
SHARDWISE_SHARED Pairs look_up_bytes(ByteTable table, Pairs indices) {
  return __builtin_bit_cast(Pairs,
                            vqtbl1q_u8(__builtin_bit_cast(uint8x16_t, table), __builtin_bit_cast(uint8x16_t, indices)));
}
#endif

/// The low or the high byte of each 16 bits, with its sign, times 128. Multiplying leaves the shifters to other work.
template <int kByte>
SHARDWISE_SHARED Pairs bytes_times_128(Pairs bytes) {
#ifdef __AVX2__
  Pairs products;
  asm("vpmaddubsw %2, %1, %0"
      : "=v"(products)
      : "v"(Pairs{} + (kByte == 0 ? int16_t{128} : int16_t{INT16_MIN})), "v"(bytes));
  return products;
#else
  return (kByte == 0 ? bytes << 8 : bytes & -256) >> 1;
#endif
}

/// The low halves of all lanes, and then their high halves.
template <int... kIndex>
SHARDWISE_SHARED Pairs unzip(Pairs pairs, std::integer_sequence<int, kIndex...>) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // g++ takes five instructions for these two.
  const Pairs in_halves = __builtin_shufflevector(pairs, pairs, (kIndex / 8 * 8 + kIndex % 4 * 2 + kIndex % 8 / 4)...);
  return __builtin_bit_cast(Pairs, _mm256_permute4x64_epi64(__builtin_bit_cast(__m256i, in_halves), 0xd8));
#else
  return __builtin_shufflevector(pairs, pairs, (kIndex % kLanes * 2 + kIndex / kLanes)...);
#endif
}

template <int kFirst, int... kLane>
SHARDWISE_SHARED auto half_of(Pairs values, std::integer_sequence<int, kLane...>) {
  return __builtin_shufflevector(values, values, (kFirst + kLane)...);
}

/// Converts two vectors' worth of float16 values.
SHARDWISE_SHARED void load_halves(Pairs bits, Vec& first, Vec& second) {
  constexpr std::make_integer_sequence<int, kLanes> kAll;
  const auto low = half_of<0>(bits, kAll);
  const auto high = half_of<kLanes>(bits, kAll);
  first = load(reinterpret_cast<const Half*>(&low));
  second = load(reinterpret_cast<const Half*>(&high));
}

SHARDWISE_SHARED Vec load(const BFloat16* from) { return as_floats(load_words(from) << 16); }

/// sum += a * b. Left to itself, g++ moves the sums of an unrolled tile between registers, and spills some.
SHARDWISE_SHARED void accumulate(Vec& sum, Vec a, Vec b) {
#ifdef __AVX2__
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum = fma(a, b, sum);
#endif
}

SHARDWISE_SHARED Vec load(const BFloat16Pair* from) { return load(&from->bits); }

/// sum += a . b, where each lane holds a BFloat16Pair. Only for kHasPairs.
template <class Bits>
SHARDWISE_SHARED void accumulate_pairs(Vec& sum, Bits a, Bits b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
}

/// sum += a . b, exactly.
SHARDWISE_SHARED void accumulate(Ints& sum, Pairs a, Pairs b) {
#if defined(__AVX512VNNI__)
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif defined(__AVX2__)
  Ints products;
  asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
#elif defined(__SSE2__)
  sum += __builtin_bit_cast(Ints, _mm_madd_epi16(__builtin_bit_cast(__m128i, a), __builtin_bit_cast(__m128i, b)));
#elif defined(__aarch64__)
  sum += vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
#else
  for (int i = 0; i < 2 * kLanes; ++i) sum[i / 2] += a[i] * b[i];
#endif
}

/// To the nearest, and to even from halfway. NaN stays NaN.
SHARDWISE_SHARED Shorts to_bfloat16(Vec value) {
  const Words bits = __builtin_bit_cast(Words, value);
  const Words rounded = (bits & 0x7fffffff) > 0x7f800000 ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1);
  return __builtin_convertvector(rounded >> 16, Shorts);
}

/// (0, 1, 2, ...)
SHARDWISE_SHARED Vec lane_numbers() {
  Vec numbers{};
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = static_cast<float>(lane);
  return numbers;
}

/// Combines all lanes, pairing each with the one half a vector away.
template <int kSpan = kLanes / 2, class Combine>
SHARDWISE_SHARED float fold(Vec value, Combine combine) {
  if constexpr (kSpan == 0) {
    return value[0];
  } else {
    Vec other{};
    for (int lane = 0; lane < kLanes; ++lane) other[lane] = value[lane ^ kSpan];
    return fold<kSpan / 2>(combine(value, other), combine);
  }
}

SHARDWISE_SHARED float sum_lanes(Vec value) {
  return fold(value, [](Vec a, Vec b) { return a + b; });
}

SHARDWISE_SHARED float max_lanes(Vec value) {
  return fold(value, [](Vec a, Vec b) { return max(a, b); });
}

/// The lanes of `a` and `b` in turn, from their first halves or their second.
template <int kHalf, int... kLane>
SHARDWISE_SHARED Vec zip(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
  return __builtin_shufflevector(a, b, (kLane % 2 * kLanes + kHalf * kLanes / 2 + kLane / 2)...);
}

SHARDWISE_SHARED void transpose(Vec (&rows)[kLanes]) {
  constexpr std::make_integer_sequence<int, kLanes> kAll;
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
    Vec zipped[kLanes];
#pragma GCC unroll 8
    for (ptrdiff_t i = 0; i < kLanes / 2; ++i) {
      zipped[2 * i] = zip<0>(rows[i], rows[i + kLanes / 2], kAll);
      zipped[2 * i + 1] = zip<1>(rows[i], rows[i + kLanes / 2], kAll);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) rows[i] = zipped[i];
  }
}

/// e^x to about 2 ulp, for x up to 88, where it saturates. Zero below -87.
SHARDWISE_SHARED Vec exp(Vec x) {
  constexpr float kRounder = 0x1.8p23F;  // Adding it leaves the nearest integer in the low bits.
  const Vec bounded = x > 88.0F ? splat(88.0F) : (x < -88.0F ? splat(-88.0F) : x);
  const Vec shifted = fma(bounded, splat(1.44269504F), splat(kRounder));
  const Vec power = shifted - kRounder;
  const Vec rest = fma(power, splat(2.12194440e-4F), fma(power, splat(-0.693359375F), bounded));  // x - power ln 2
  Vec series = splat(1.0F / 5040);
  constexpr float kTaylor[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F};
  for (const float coefficient : kTaylor) series = fma(series, rest, splat(coefficient));
  const Vec scale = as_floats((__builtin_bit_cast(Words, shifted) + 127) << 23);
  return x < -87.0F ? Vec{} : series * scale;
}

/// 2^x to about 2 ulp, for x up to 0. Zero below -126.5.
SHARDWISE_SHARED Vec exp2_of_negative(Vec x) {
  constexpr float kRounder = 0x1.8p23F + 127;  // Adding it leaves the biased exponent in the low bits.
  const Vec bounded = max(splat(-127), x);     // In this order it keeps NaN.
  const Vec shifted = bounded + kRounder;
  const Vec rest = bounded - (shifted - kRounder);
  Vec series = splat(0.00132647273F);  // A minimax fit from -1/2 to 1/2.
  constexpr float kCoefficients[] = {0.00967151299F, 0.0555073358F, 0.240222424F, 0.693147004F, 1.0F};
  for (const float coefficient : kCoefficients) series = fma(series, rest, splat(coefficient));
  return series * as_floats(__builtin_bit_cast(Words, shifted) << 23);
}

}  // namespace shardwise::cpu::SHARDWISE_ISA
