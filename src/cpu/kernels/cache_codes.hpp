#pragma once

// The fp8 KV cache. Codes lie as the elements of a dense page do, and a slab is widened to floats before its product.

#include "cpu/kernels/product.hpp"

namespace shardwise::cpu::SHARDWISE_ISA {

/// Writes a head's codes to a slab, a panel of dimensions at a time.
inline CacheScale encode_head(const float* head, int size, std::byte* to, ptrdiff_t step, ptrdiff_t panel_step) {
  uint32_t largest = 0;
  for (int d = 0; d < size; ++d) largest = max_of(largest, CacheScale::magnitude(head[d]));
  const CacheScale scale = CacheScale::covering(largest);
  for (int d = 0; d < size; d += kPanel, to += panel_step) {
    uint8_t codes[kPanel];
    for (int i = 0; i < kPanel; ++i) codes[i] = scale.encode(head[d + i]);
    for (int i = 0; i < kPanel; ++i) to[i * step] = std::byte{codes[i]};
  }
  return scale;
}

/// A key, and a value or a latent. `scales` are the slab's.
inline void encode_key(const float* key, int size, std::byte* slab, std::byte* scales, int slot) {
  std::byte* first = slab + ptrdiff_t{slot / kPanel} * kPanel * size + slot % kPanel;
  scales[slot] = std::byte{encode_head(key, size, first, kPanel, ptrdiff_t{kPanel} * kPanel).bits};
}
inline void encode_value(const float* value, int size, std::byte* slab, std::byte* scales, int slot) {
  std::byte* first = slab + ptrdiff_t{slot} * kPanel;
  scales[slot] = std::byte{encode_head(value, size, first, 1, ptrdiff_t{kPageTokens} * kPanel).bits};
}

/// A code's bits, moved into a float16, stand for 2^-8 of its value.
inline constexpr int kCodeShift = 8;

/// A panel of codes, times 2^-kCodeShift.
SHARDWISE_SHARED void load_codes(const std::byte* from, Vec (&to)[kPanelVectors]) {
  using Codes = int8_t __attribute__((vector_size(kPanel)));
  using Signed = int16_t __attribute__((vector_size(2 * kPanel)));
  using Bits = uint16_t __attribute__((vector_size(2 * kPanel)));
  Codes codes;
  std::memcpy(&codes, from, sizeof(codes));
#ifdef __AVX2__  // g++ 12 would extend each half by itself.
  const auto extended = __builtin_bit_cast(Signed, _mm256_cvtepi8_epi16(__builtin_bit_cast(__m128i, codes)));
#else
  const Signed extended = __builtin_convertvector(codes, Signed);
#endif
  const Bits bits = __builtin_convertvector(extended, Bits) << 7 & 0xbf80;
  Half halves[kPanel];
  std::memcpy(halves, &bits, sizeof(halves));
#pragma GCC unroll 4
  for (ptrdiff_t v = 0; v < kPanelVectors; ++v) to[v] = load(halves + v * kLanes);
}

/// What load_codes lacks, for each token of a page. Those past the filled ones belong to nobody, and get zero.
struct CodeFactors {
  float at[kPageTokens];

  CodeFactors(const std::byte* scales, int tokens) {
    for (int token = 0; token < kPageTokens; ++token) {
      const float factor = CacheScale{static_cast<uint8_t>(scales[token])}.shifted(kCodeShift);
      at[token] = token < tokens ? factor : 0;
    }
  }
};

/// Both widen the whole panels that hold a slab's first `tokens`.
inline void widen_keys(const std::byte* slab, const std::byte* scales, int size, int tokens, float* to) {
  const CodeFactors factors(scales, tokens);
  for (int first = 0; first < tokens; first += kPanel) {
    Vec own[kPanelVectors];
    for (ptrdiff_t v = 0; v < kPanelVectors; ++v) own[v] = load(factors.at + first + v * kLanes);
#pragma GCC unroll 4
    for (int d = 0; d < size; ++d, slab += kPanel, to += kPanel) {
      Vec codes[kPanelVectors];
      load_codes(slab, codes);
#pragma GCC unroll 4
      for (ptrdiff_t v = 0; v < kPanelVectors; ++v) store(to + v * kLanes, codes[v] * own[v]);
    }
  }
}

inline void widen_values(const std::byte* slab, const std::byte* scales, int size, int tokens, float* to) {
  const CodeFactors factors(scales, tokens);
  for (ptrdiff_t d = 0; d < size; d += kPanel) {
#pragma GCC unroll 4
    for (ptrdiff_t token = 0; token < round_up(tokens, kPanel); ++token) {
      const ptrdiff_t place = d * kPageTokens + token * kPanel;
      Vec codes[kPanelVectors];
      load_codes(slab + place, codes);
#pragma GCC unroll 4
      for (ptrdiff_t v = 0; v < kPanelVectors; ++v) store(to + place + v * kLanes, codes[v] * factors.at[token]);
    }
  }
}

}  // namespace shardwise::cpu::SHARDWISE_ISA
