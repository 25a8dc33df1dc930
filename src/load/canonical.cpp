#include "load/canonical.hpp"

#include "core/errors.hpp"
#include "load/packed_matrix.hpp"
#include "model/rank_model.hpp"

namespace shardwise {
namespace {

constexpr const char* kFinalNorm = "final_norm.weight";

void for_each_piece(const ModelSpec& spec, const Speculation& speculation, const Shard& shard,
                    FunctionRef<void(const DeclaredWeight&, const Piece&)> visit) {
  const Requirements needed =
      requirements_of(spec, shard, DType::Float32, {.gate_group = kTile}, CacheFormat::Dense, speculation);
  for (const DeclaredWeight& weight : needed.weights) {
    for (const Piece& piece : weight.assembly.pieces) visit(weight, piece);
  }
}

TiledTensor& source_of(const std::string& name, SourceTensors& sources) {
  const auto found = sources.find(name);
  if (found == sources.end()) {
    fail(ErrorKind::Checkpoint, "the checkpoint has no tensor for ", name,
         "; use the config that belongs to these weights");
  }
  return found->second;
}

/// Throws unless `tensor` holds the wanted blocks, or can be turned into them.
void require_format(const std::string& name, const TiledTensor& tensor, WeightFormat wanted) {
  const PackedMatrix* packed = tensor.packed();
  const WeightFormat held = packed != nullptr ? packed->format() : tensor.format();
  if (held == WeightFormat::Dense) {
    if (wanted == WeightFormat::Dense || can_quantize_to(wanted)) return;
    fail(ErrorKind::Config, "tensor ", name, " is unquantised, and shardwise does not round weights to ",
         name_of(wanted), "; use a checkpoint in that format");
  }
  if (packed != nullptr ? wanted == WeightFormat::Dense || packed->fits(*tensor.quantizer) : held == wanted) return;
  fail(ErrorKind::Config, "tensor ", name, " is already quantised to ", name_of(held),
       "; omit quantize, or start from the unquantised model");
}

std::string scales_name(const std::string& weight) { return weight.substr(0, weight.rfind('.')) + ".scales"; }

/// Blocks come with their group scales. Otherwise those are made from the same source as the blocks.
void prepare_scales(const std::string& weight, int outputs, SourceTensors& sources) {
  const std::string name = scales_name(weight);
  TiledTensor& matrix = sources.at(weight);
  if (matrix.format() == WeightFormat::Dense) {
    sources[name] = matrix.as_scales();
    return;
  }
  const TiledTensor& saved = source_of(name, sources);
  saved.check(outputs, matrix.quantizer->groups());
  matrix.saved_scales = saved.tiles;
}

bool weighs_tables(const ModelSpec& spec) {
  return spec.final_norm && spec.norm_weight && spec.embedding == spec.hidden;
}

/// `norm` names the final norm's weights.
void weigh_tables(const ModelSpec& spec, const std::string& norm, std::span<Quantizer* const> of_tables,
                  const SourceTensors& sources, ReadingObserver observer) {
  if (of_tables.empty() || !weighs_tables(spec)) return;
  observer({.tensors = {norm}});
  std::vector<float> weights(spec.hidden);
  sources.at(norm).read(0, 0, dense_rows(weights.data(), DType::Float32, spec.hidden, 1));
  for (float& weight : weights) weight += spec.norm_offset;
  for (Quantizer* quantizer : of_tables) quantizer->weigh_by_norm(weights);
}

SourceTensors prepare_each(const ModelSpec& spec, const CanonicalTensors& tensors, SourceTensors sources,
                           ReadingObserver observer, const Speculation& speculation) {
  std::vector<Quantizer*> of_tables;  // The token table too, so that it is the same with a head and without.
  std::vector<Quantizer*> of_draft_tables;
  for (const auto& [name, wanted] : tensors) {
    if (wanted.is_scales) continue;
    TiledTensor& tensor = source_of(name, sources);
    if (tensor.tiles.empty()) tensor.check(wanted.outputs, wanted.inputs);
    if (wanted.format.codes != WeightFormat::Dense && !tensor.quantizer) {
      tensor.quantizer = {.format = wanted.format, .inputs = wanted.inputs, .head_size = wanted.head_size};
      if (wanted.is_vocabulary && tensor.format() == WeightFormat::Dense && tensor.packed() == nullptr)
        (name.starts_with(kDraftPrefix) ? of_draft_tables : of_tables).push_back(&*tensor.quantizer);
    }
    require_format(name, tensor, wanted.format.codes);
    tensor.check(wanted.outputs, wanted.inputs);
    if (has_group_scales(wanted.format.codes)) prepare_scales(name, wanted.outputs, sources);
  }

  const std::string norm = kFinalNorm;
  weigh_tables(spec, norm, of_tables, sources, observer);
  if (speculation.drafter)
    weigh_tables(speculation.drafter->model, kDraftPrefix + norm, of_draft_tables, sources, observer);
  return sources;
}

}  // namespace

CanonicalTensors canonical_tensors(const ModelSpec& spec, const Speculation& speculation) {
  CanonicalTensors tensors;
  for_each_piece(spec, speculation, ShardPlan(spec, 1).shard(0), [&](const DeclaredWeight& weight, const Piece& piece) {
    tensors[weight.assembly.tensor(piece)] = {
        .outputs = piece.outputs.whole,
        .inputs = piece.inputs.whole,
        .head_size = piece.inputs.head_size,
        .stored_inputs = piece.inputs.stored.whole,
        .format = weight.assembly.format,
        .is_scales = weight.kind == DeclaredWeight::Kind::Scales,
        .is_vector = weight.assembly.inputs == 1 && weight.kind != DeclaredWeight::Kind::Scales,
        .is_vocabulary = weight.assembly.is_vocabulary,
        .is_float32 = weight.kind == DeclaredWeight::Kind::Parameter || weight.kind == DeclaredWeight::Kind::Scales};
  });
  return tensors;
}

std::map<std::string, Slice> slices_of(const ModelSpec& spec, const Shard& shard) {
  std::map<std::string, Slice> slices;
  for_each_piece(spec, {}, shard, [&](const DeclaredWeight& weight, const Piece& piece) {
    slices[weight.assembly.tensor(piece)] = {piece.outputs.span(), piece.inputs.stored.span()};
  });
  return slices;
}

SourceTensors prepare_sources(const ModelSpec& spec, SourceTensors sources, ReadingObserver observer,
                              const Speculation& speculation) {
  return prepare_each(spec, canonical_tensors(spec, speculation), std::move(sources), observer, speculation);
}

CanonicalTensors updated_tensors(const ModelSpec& spec, const CanonicalTensors& all, const SourceTensors& sources) {
  CanonicalTensors updated;
  for (const auto& [name, source] : sources) {
    const auto found = all.find(name);
    if (found == all.end()) fail(ErrorKind::Input, "the model has no tensor ", name, "; leave it out");
    updated.insert(*found);
    if (has_group_scales(found->second.format.codes)) updated.insert(*all.find(scales_name(name)));
  }
  for (const auto& [name, tensor] : all) {
    if (!tensor.is_vocabulary || tensor.format.codes == WeightFormat::Dense || !weighs_tables(spec)) continue;
    if (updated.contains(name) == updated.contains(kFinalNorm)) continue;
    fail(ErrorKind::Input, "quantize rounds the token table and the head by the final norm's weights, so ", name,
         " and ", kFinalNorm, " must come in one update; pass them together");
  }
  return updated;
}

SourceTensors prepare_update(const ModelSpec& spec, const CanonicalTensors& updated, SourceTensors sources) {
  return prepare_each(spec, updated, std::move(sources), [](const ReadingNotice&) {}, {});
}

}  // namespace shardwise
