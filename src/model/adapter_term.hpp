#pragma once

#include "backend/adapters.hpp"
#include "model/declarations.hpp"

namespace shardwise {

struct StepContext;

/// What the model's adapters add to one product. A rank holds the rows of B and the columns of A that match its part of
/// the matrix, and the other factor whole. Where no adapter changes the product, or no row of a step has an adapter,
/// it runs the plain operation.
class AdapterTerm {
 public:
  AdapterTerm() = default;

  /// For a product that has all of its inputs.
  AdapterTerm(Declarations& out, const Assembly& weight, const Linear& layer);

  /// For a block's output product.
  AdapterTerm(Declarations& out, const Assembly& weight);

  bool applies(const StepContext& step, Rows in, Rows out) const;

  /// As in Backend.
  void linear(const StepContext& step, Rows in, const Linear& layer, Rows out) const;
  void linear_partials(const StepContext& step, Rows in, const Linear& layer, const SumOrder& order,
                       Partials out) const;

 private:
  void declare(Declarations& out, const Assembly& weight, bool gated, int sum_floats);
  AdaptedProduct product(const StepContext& step) const;

  AdapterFactors factors_;
  Scratch shrunk_;
  Scratch sums_;
};

}  // namespace shardwise
