#pragma once

// The order of additions in a linear layer. See "Order of additions" in docs/architecture.md.
//
// A layer's inputs are cut into leaves. Each leaf is summed from zero in float32, and leaves are joined by
// one binary tree that spans the kernel and the all-reduce. Ranks own whole subtrees, so the result does
// not depend on how many ranks there are.

#include "core/arithmetic.hpp"

namespace shardwise {

inline constexpr int kLeaves = 8;
inline constexpr int kMaxParts = 4;  // No run of leaves needs more subtrees to cover it.

/// The input columns that are summed in one chain. A parallel block's leaf runs through its attention
/// columns and then its MLP columns; other leaves have an empty second run.
struct Leaf {
  Range runs[2];
};

/// How one rank sums one layer. Each part is a subtree, given as a range of `leaves`, and yields one
/// partial sum.
struct SumOrder {
  Leaf leaves[kLeaves];
  Range parts[kMaxParts];
  int leaf_count = 0;
  int part_count = 0;
};

/// Where the all-reduce finds one term of its tree. A negative rank stands for zero.
struct SumSlot {
  int rank = -1;
  int part = 0;
};

/// Joins kLeaves terms. Absent terms are zeros, which leave the other side of their addition unchanged.
template <class T>
SHARDWISE_SHARED T tree_sum(const T (&term)[kLeaves]) {
  return ((term[0] + term[1]) + (term[2] + term[3])) + ((term[4] + term[5]) + (term[6] + term[7]));
}

}  // namespace shardwise
