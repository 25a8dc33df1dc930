#include "load/quantized_sources.hpp"

#include "core/errors.hpp"
#include "load/weight_layout.hpp"

namespace shardwise {

SourceTensors prepare_sources(const ModelSpec& spec, SourceTensors sources, ReadingObserver observer) {
  const std::string norm = "final_norm.weight";
  const auto sizes = required_tensors(spec);
  std::vector<Quantizer*> of_tables;  // The token table too, so that it is the same with a head and without.
  for (const auto& [name, size] : sizes) {
    const auto found = sources.find(name);
    if (found == sources.end() || found->second.tiles.empty()) continue;
    TiledTensor& tensor = found->second;
    const WeightFormat held = tensor.format();
    const WeightFormat wanted = quantization_of(spec, name);
    if (held != WeightFormat::Dense && held != wanted) {
      fail(ErrorKind::Config, "tensor ", name, " is already quantised to ", name_of(held),
           "; omit quantize, or start from the unquantised model");
    }
    if (wanted == WeightFormat::Dense || tensor.quantizer) continue;
    tensor.quantizer = {wanted, size.second, name.ends_with(".attention_out.weight") ? spec.head_dim : size.second};
    if (held == WeightFormat::Dense && !name.starts_with("layers.")) of_tables.push_back(&*tensor.quantizer);
  }
  check_sources(spec, sources);

  if (!of_tables.empty() && sizes.contains(norm) && spec.embedding == spec.hidden) {
    observer({.tensors = {norm}});
    std::vector<float> weights(spec.hidden);
    sources.at(norm).read(0, 0, dense_rows(weights.data(), DType::Float32, spec.hidden, 1));
    for (float& weight : weights) weight += spec.norm_offset;
    for (Quantizer* quantizer : of_tables) quantizer->weigh_by_norm(weights);
  }
  return sources;
}

}  // namespace shardwise
