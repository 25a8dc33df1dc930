#include "load/canonical.hpp"

#include "core/errors.hpp"
#include "model/transformer.hpp"

namespace shardwise {
namespace {

void for_each_piece(const ModelSpec& spec, const Shard& shard,
                    FunctionRef<void(const DeclaredWeight&, const Piece&)> visit) {
  const Requirements needed = requirements_of(spec, shard, DType::Float32, {.gate_group = kTile});
  for (const DeclaredWeight& weight : needed.weights) {
    for (const Piece& piece : weight.assembly.pieces) visit(weight, piece);
  }
}

}  // namespace

CanonicalTensors canonical_tensors(const ModelSpec& spec) {
  CanonicalTensors tensors;
  for_each_piece(spec, ShardPlan(spec, 1).shard(0), [&](const DeclaredWeight& weight, const Piece& piece) {
    tensors[weight.assembly.tensor(piece)] = {
        .outputs = piece.outputs.whole,
        .inputs = piece.inputs.whole,
        .head_size = piece.inputs.head_size,
        .stored_inputs = piece.inputs.stored.whole,
        .format = weight.assembly.format.codes,
        .is_vector = weight.assembly.inputs == 1 && weight.kind != DeclaredWeight::Kind::Scales,
        .is_vocabulary = weight.assembly.is_vocabulary,
        .is_float32 = weight.kind == DeclaredWeight::Kind::Parameter || weight.kind == DeclaredWeight::Kind::Scales};
  });
  return tensors;
}

std::map<std::string, Slice> slices_of(const ModelSpec& spec, const Shard& shard) {
  std::map<std::string, Slice> slices;
  for_each_piece(spec, shard, [&](const DeclaredWeight& weight, const Piece& piece) {
    slices[weight.assembly.tensor(piece)] = {piece.outputs.span(), piece.inputs.stored.span()};
  });
  return slices;
}

SourceTensors prepare_sources(const ModelSpec& spec, SourceTensors sources, ReadingObserver observer) {
  const CanonicalTensors tensors = canonical_tensors(spec);
  std::vector<Quantizer*> of_tables;  // The token table too, so that it is the same with a head and without.
  for (const auto& [name, wanted] : tensors) {
    const auto found = sources.find(name);
    if (found == sources.end()) {
      fail(ErrorKind::Checkpoint, "the checkpoint has no tensor for ", name,
           "; use the config that belongs to these weights");
    }
    TiledTensor& tensor = found->second;
    const WeightFormat held = tensor.tiles.empty() ? WeightFormat::Dense : tensor.format();
    if (held != WeightFormat::Dense && held != wanted.format) {
      fail(ErrorKind::Config, "tensor ", name, " is already quantised to ", name_of(held),
           "; omit quantize, or start from the unquantised model");
    }
    if (wanted.format != WeightFormat::Dense && !tensor.quantizer) {
      tensor.quantizer = {.format = wanted.format, .inputs = wanted.inputs, .head_size = wanted.head_size};
      if (held == WeightFormat::Dense && wanted.is_vocabulary) of_tables.push_back(&*tensor.quantizer);
    }
    tensor.check(wanted.outputs, wanted.inputs);
  }

  const std::string norm = "final_norm.weight";
  if (!of_tables.empty() && tensors.contains(norm) && spec.embedding == spec.hidden) {
    observer({.tensors = {norm}});
    std::vector<float> weights(spec.hidden);
    sources.at(norm).read(0, 0, dense_rows(weights.data(), DType::Float32, spec.hidden, 1));
    for (float& weight : weights) weight += spec.norm_offset;
    for (Quantizer* quantizer : of_tables) quantizer->weigh_by_norm(weights);
  }
  return sources;
}

}  // namespace shardwise
