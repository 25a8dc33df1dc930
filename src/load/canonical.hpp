#pragma once

// A model's tensors as checkpoints hold them: whole, unfused and unpadded. All of this follows from its declarations.

#include <map>
#include <string>

#include "load/source.hpp"
#include "model/draft_spec.hpp"
#include "model/shard_plan.hpp"

namespace shardwise {

struct CanonicalTensor {
  int outputs = 0;
  int inputs = 0;
  int head_size = 0;  // All of the inputs, unless they are attention's output.
  int stored_inputs = 0;
  MatrixFormat format;
  bool is_scales = false;  // The group scales of a matrix.
  bool is_vector = false;
  bool is_vocabulary = false;
  bool is_float32 = false;  // Whatever the model's type.

  StoredType stored_type(DType dtype) const { return {is_float32 ? DType::Float32 : dtype, format.codes}; }
  size_t stored_bytes(DType dtype) const { return size_of(stored_type(dtype)) * outputs * stored_inputs; }
};

using CanonicalTensors = std::map<std::string, CanonicalTensor>;

/// Every tensor that a model and its drafter need, by name.
CanonicalTensors canonical_tensors(const ModelSpec& spec, const Speculation& speculation = {});

/// A rectangle of a canonical tensor, in stored elements.
struct Slice {
  Range outputs;
  Range inputs;

  bool empty() const { return outputs.size() <= 0 || inputs.size() <= 0; }
};

/// What a rank holds of each. Some slices may be empty.
std::map<std::string, Slice> slices_of(const ModelSpec& spec, const Shard& shard);

/// Gives a quantizer to each source that the spec quantises, and a source to its group scales. Throws if one is missing
/// or misshapen. It may read the final norm's weights, and then tells `observer` first.
SourceTensors prepare_sources(const ModelSpec& spec, SourceTensors sources, ReadingObserver observer,
                              const Speculation& speculation = {});

/// Those of `all` that `sources` replace, with their group scales. Throws if they cannot be replaced without others.
CanonicalTensors updated_tensors(const ModelSpec& spec, const CanonicalTensors& all, const SourceTensors& sources);

/// As prepare_sources, for only those.
SourceTensors prepare_update(const ModelSpec& spec, const CanonicalTensors& updated, SourceTensors sources);

}  // namespace shardwise
