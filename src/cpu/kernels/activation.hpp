#pragma once

#include "backend/ops.hpp"
#include "cpu/kernels/simd.hpp"

namespace shardwise::cpu::SHARDWISE_ISA {

/// x * sigmoid(gate)
SHARDWISE_SHARED Vec weigh_by_sigmoid(Vec x, Vec gate) { return x / (1.0F + exp(-gate)); }

/// NaN stays NaN.
SHARDWISE_SHARED Vec at_most(Vec x, float limit) { return x > limit ? splat(limit) : x; }

/// The normal distribution function, by formula 7.1.26 of Abramowitz and Stegun (error below 1e-7).
SHARDWISE_SHARED Vec normal_cdf(Vec x) {
  const Vec z = max(x, -x) * 0.70710678F;
  const Vec t = 1.0F / fma(z, splat(0.3275911F), splat(1));
  Vec series = splat(1.061405429F);
  constexpr float kCoefficients[] = {-1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F};
  for (const float coefficient : kCoefficients) series = fma(series, t, splat(coefficient));
  const Vec tail = 0.5F * series * t * exp(-z * z);
  return x < 0.0F ? tail : 1.0F - tail;
}

SHARDWISE_SHARED Vec activate(Activation activation, Vec x) {
  switch (activation) {
    case Activation::None:
      break;
    case Activation::Relu:
      return x < 0.0F ? Vec{} : x;
    case Activation::ReluSquared:
      return x < 0.0F ? Vec{} : x * x;
    case Activation::Gelu:
      return x * normal_cdf(x);
    case Activation::GeluTanh:  // (1 + tanh(u)) / 2 = sigmoid(2u)
      return weigh_by_sigmoid(x, 1.59576912F * x * fma(x * x, splat(0.044715F), splat(1)));
    case Activation::QuickGelu:
      return weigh_by_sigmoid(x, 1.702F * x);
    case Activation::Silu:
      return weigh_by_sigmoid(x, x);
  }
  return x;
}

/// Infinity becomes NaN, so that an overflow still shows.
inline void cap_values(float* values, int count, float cap) {
  for (int i = 0; i < count; i += kLanes) {
    const Vec value = load(values + i);
    store(values + i, cap - 2 * cap / (exp(value * (2 / cap)) + 1.0F) + value * 0.0F);
  }
}

inline void gate_values(const Gating& gating, const float* factors, float* values, int count) {
  for (int i = 0; i < count; i += kLanes) {
    const Vec value = load(values + i) * gating.scale;
    store(values + i, gating.sigmoid ? weigh_by_sigmoid(value, load(factors + i)) : value * load(factors + i));
  }
}

/// Calls `visit` with the activation as its template argument, which keeps the choice out of its loops.
template <class Visitor>
void with_activation(Activation activation, Visitor visit) {
  switch (activation) {
    case Activation::None:
      return visit.template operator()<Activation::None>();
    case Activation::Relu:
      return visit.template operator()<Activation::Relu>();
    case Activation::ReluSquared:
      return visit.template operator()<Activation::ReluSquared>();
    case Activation::Gelu:
      return visit.template operator()<Activation::Gelu>();
    case Activation::GeluTanh:
      return visit.template operator()<Activation::GeluTanh>();
    case Activation::QuickGelu:
      return visit.template operator()<Activation::QuickGelu>();
    case Activation::Silu:
      return visit.template operator()<Activation::Silu>();
  }
}

}  // namespace shardwise::cpu::SHARDWISE_ISA
