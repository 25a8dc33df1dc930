#pragma once

#include <map>
#include <random>
#include <string>
#include <vector>

#include "load/canonical.hpp"

namespace shardwise {

/// Every value of a model, by canonical name.
using Values = std::map<std::string, std::vector<float>>;

inline Values random_values(const ModelSpec& spec, uint32_t seed) {
  std::mt19937 random(seed);
  Values values;
  for (const auto& [name, size] : canonical_tensors(spec)) {
    for (int index = 0; index < size.outputs * size.inputs; ++index) {
      values[name].push_back(static_cast<float>(random() % 4096) / 4096 - 0.5F);
    }
  }
  return values;
}

/// They borrow `values`.
inline SourceTensors sources_of(const ModelSpec& spec, const Values& values) {
  SourceTensors sources;
  for (const auto& [name, size] : canonical_tensors(spec)) {
    const std::vector<float>& data = values.at(name);
    sources[name].tiles = {{{.name = name,
                             .storage = borrow_memory(data.data(), sizeof(float) * data.size()),
                             .shape = {size.outputs, size.inputs},
                             .strides = {size.inputs, 1}}}};
  }
  return sources;
}

}  // namespace shardwise
