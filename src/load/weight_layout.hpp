#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "load/assembly.hpp"
#include "model/shard_plan.hpp"
#include "model/weights.hpp"

namespace shardwise {

/// Receives every weight of a rank in turn, and says where it is kept.
class WeightStore {
 public:
  WeightStore() = default;
  WeightStore(const WeightStore&) = delete;
  WeightStore& operator=(const WeightStore&) = delete;
  virtual ~WeightStore() = default;

  virtual Matrix matrix(const Assembly& assembly) = 0;
  virtual Vector vector(const Assembly& assembly) = 0;

  /// A vector that comes from the spec and not from the checkpoint.
  virtual Vector constant(std::span<const float> values) = 0;

  /// The same, kept in float32 whatever the model's type. Null if `values` is empty.
  virtual const float* exact(std::span<const float> values) = 0;
};

/// Declares which slices of which tensors make up a rank's weights, and passes each to `store`.
Weights lay_out_weights(const ModelSpec& spec, const Shard& shard, int gate_group, WeightStore& store);

/// A rectangle of a canonical tensor, and that tensor's size.
struct Slice {
  Range outputs;
  Range inputs;
  std::pair<int, int> whole;

  bool empty() const { return outputs.size() <= 0 || inputs.size() <= 0; }
};

inline bool is_vector(std::string_view tensor) { return tensor.ends_with(".bias") || tensor.ends_with("norm.weight"); }

/// How a canonical tensor is stored.
WeightFormat quantization_of(const ModelSpec& spec, std::string_view tensor);

/// What a rank holds of each canonical tensor, in stored elements. Some slices may be empty.
std::map<std::string, Slice> slices_of(const ModelSpec& spec, const Shard& shard);

/// The canonical name of every tensor that a model needs, with its outputs and inputs.
std::map<std::string, std::pair<int, int>> required_tensors(const ModelSpec& spec);

/// The bytes of each as it is stored, without the padding that ranks add.
std::map<std::string, size_t> stored_bytes(const ModelSpec& spec, DType dtype);

/// Throws if one of them is missing or misshapen. Reads no weights.
void check_sources(const ModelSpec& spec, const SourceTensors& sources);

}  // namespace shardwise
