#pragma once

#include <map>
#include <random>
#include <string>
#include <vector>

#include "load/weight_layout.hpp"

namespace shardwise {

/// Every value of a model, by canonical name.
using Values = std::map<std::string, std::vector<float>>;

inline Values random_values(const ModelSpec& spec, uint32_t seed) {
  std::mt19937 random(seed);
  Values values;
  for (const auto& [name, size] : required_tensors(spec)) {
    for (int index = 0; index < size.first * size.second; ++index) {
      values[name].push_back(static_cast<float>(random() % 4096) / 4096 - 0.5F);
    }
  }
  return values;
}

/// They borrow `values`.
inline SourceTensors sources_of(const ModelSpec& spec, const Values& values) {
  SourceTensors sources;
  for (const auto& [name, size] : required_tensors(spec)) {
    const std::vector<float>& data = values.at(name);
    sources[name].tiles = {{{.name = name,
                             .storage = borrow_memory(data.data(), sizeof(float) * data.size()),
                             .shape = {size.first, size.second},
                             .strides = {size.second, 1}}}};
  }
  return sources;
}

}  // namespace shardwise
