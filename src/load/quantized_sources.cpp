#include "load/quantized_sources.hpp"

#include "core/errors.hpp"
#include "load/weight_layout.hpp"

namespace shardwise {

SourceTensors prepare_sources(const ModelSpec& spec, SourceTensors sources, ReadingObserver observer) {
  const std::string norm = "final_norm.weight";
  const auto sizes = required_tensors(spec);
  Quantizer* of_head = nullptr;  // If it has yet to choose its scales.
  for (const auto& [name, size] : sizes) {
    const auto found = sources.find(name);
    if (found == sources.end() || found->second.tiles.empty()) continue;
    TiledTensor& tensor = found->second;
    const DType held = tensor.tiles.front().view.dtype;
    const DType wanted = stored_type(DType::Float32, quantization_of(spec, name));
    if (is_block(held) && held != wanted) {
      fail(ErrorKind::Config, "tensor ", name, " is already quantised to ", name_of(held),
           "; omit quantize, or start from the unquantised model");
    }
    if (!is_block(wanted) || tensor.quantizer) continue;
    tensor.quantizer = {wanted, size.second, name.ends_with(".attention_out.weight") ? spec.head_dim : size.second};
    if (!is_block(held) && name == (spec.tied_head ? "tokens.weight" : "head.weight")) of_head = &*tensor.quantizer;
  }
  check_sources(spec, sources);

  if (of_head != nullptr && sizes.contains(norm) && spec.embedding == spec.hidden) {
    observer({.tensors = {norm}});
    std::vector<float> weights(spec.hidden);
    sources.at(norm).read(0, 0, dense_rows(weights.data(), DType::Float32, spec.hidden, 1));
    of_head->weigh_by_norm(std::move(weights));
  }
  return sources;
}

}  // namespace shardwise
