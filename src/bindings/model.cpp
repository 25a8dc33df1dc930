// What describes a model.

#include <nanobind/stl/variant.h>

#include <algorithm>

#include "backend/batch.hpp"
#include "bindings/bindings.hpp"
#include "load/spec_json.hpp"
#include "model/draft_spec.hpp"

namespace shardwise::bindings {
namespace {

void bind_enums(nb::module_& module) {
  nb::enum_<DType>(module, "DType")
      .value("float32", DType::Float32)
      .value("float16", DType::Float16)
      .value("bfloat16", DType::BFloat16);
  nb::enum_<WeightFormat> formats(module, "WeightFormat");
  for (const WeightFormat format : kWeightFormats) formats.value(name_of(format), format);
  nb::enum_<Cuts>(module, "Cuts").value("EVEN", Cuts::Even).value("ON_LEAVES", Cuts::OnLeaves);
  nb::enum_<NormKind>(module, "NormKind").value("LAYER", NormKind::Layer).value("RMS", NormKind::Rms);
  nb::enum_<NormPlacement>(module, "NormPlacement")
      .value("BEFORE", NormPlacement::Before)
      .value("BEFORE_KEPT", NormPlacement::BeforeKept)
      .value("AFTER", NormPlacement::After);
  nb::enum_<Activation>(module, "Activation")
      .value("NONE", Activation::None)
      .value("RELU", Activation::Relu)
      .value("RELU_SQUARED", Activation::ReluSquared)
      .value("GELU", Activation::Gelu)
      .value("GELU_TANH", Activation::GeluTanh)
      .value("QUICK_GELU", Activation::QuickGelu)
      .value("SILU", Activation::Silu);
  nb::enum_<RotaryScaling>(module, "RotaryScaling")
      .value("FIXED", RotaryScaling::Fixed)
      .value("DYNAMIC", RotaryScaling::Dynamic)
      .value("SWITCHED", RotaryScaling::Switched);
  nb::enum_<RouterScore>(module, "RouterScore")
      .value("SOFTMAX", RouterScore::Softmax)
      .value("SIGMOID", RouterScore::Sigmoid)
      .value("SQRT_SOFTPLUS", RouterScore::SqrtSoftplus);
  nb::enum_<KeyPooling>(module, "KeyPooling")
      .value("MEAN", KeyPooling::Mean)
      .value("GATED", KeyPooling::Gated)
      .value("OVERLAPPING", KeyPooling::Overlapping);
  nb::enum_<StreamMixing>(module, "StreamMixing")
      .value("GATED", StreamMixing::Gated)
      .value("SINKHORN", StreamMixing::Sinkhorn);
  nb::enum_<ScanRule>(module, "ScanRule").value("GATED_DELTA", ScanRule::GatedDelta).value("MAMBA2", ScanRule::Mamba2);
  nb::enum_<TwoWayLayers>(module, "TwoWayLayers")
      .value("NONE", TwoWayLayers::None)
      .value("WINDOWED", TwoWayLayers::Windowed)
      .value("ALL", TwoWayLayers::All);
  nb::enum_<RotaryLayout>(module, "RotaryLayout")
      .value("HALVES", RotaryLayout::Halves)
      .value("INTERLEAVED", RotaryLayout::Interleaved);
}

/// Fields are read as copies, so that none outlives what it lay in.
template <HasFields Spec>
nb::class_<Spec> bind_fields(nb::module_& module, const char* name) {
  nb::class_<Spec> bound(module, name);
  bound.def(nb::init<>()).def("copy", [](const Spec& spec) { return spec; });
  Spec::fields([&](const char* field_name, auto field) { bound.def_rw(field_name, field, nb::rv_policy::copy); });
  return bound;
}

template <class Part>
std::vector<Part> copy_parts(const ModelSpec& spec) {
  std::vector<Part> parts;
  for_each_part<Part>(spec, [&](const Part& part) { parts.push_back(part); });
  return parts;
}

auto sizes_of(const CanonicalTensors& tensors, std::string_view prefix) {
  std::map<std::string, std::pair<int, int>> sizes;
  for (const auto& [name, tensor] : tensors) {
    if (!tensor.is_scales && name.starts_with(prefix)) sizes[name] = {tensor.outputs, tensor.inputs};
  }
  return sizes;
}

/// Those of the model itself.
auto required_tensors(ModelSpec spec) {
  spec.adapters.clear();
  return sizes_of(canonical_tensors(spec), "");
}

auto adapter_tensors(const ModelSpec& spec) {
  return sizes_of(spec.adapters.empty() ? CanonicalTensors() : canonical_tensors(spec), kAdapterPrefix);
}

std::vector<std::string> adapter_names(const ModelSpec& spec) {
  std::vector<std::string> names(spec.adapters.size());
  std::ranges::transform(spec.adapters, names.begin(), &AdapterSpec::name);
  return names;
}

/// The outputs, and the blocks or groups of a row, of what is quantised. Group scales count as dense.
auto quantized_tensors(const ModelSpec& spec) {
  std::map<std::string, std::pair<WeightFormat, std::pair<int, int>>> tensors;
  for (const auto& [name, tensor] : canonical_tensors(spec)) {
    if (tensor.is_scales || tensor.format.codes != WeightFormat::Dense)
      tensors[name] = {tensor.format.codes, {tensor.outputs, tensor.stored_inputs}};
  }
  return tensors;
}

auto stored_bytes(const ModelSpec& spec, DType dtype) {
  std::map<std::string, size_t> bytes;
  for (const auto& [name, tensor] : canonical_tensors(spec)) bytes[name] = tensor.stored_bytes(dtype);
  return bytes;
}

void bind_spec(nb::module_& module) {
  bind_fields<MatrixFormat>(module, "MatrixFormat")
      .def(nb::init<WeightFormat, int, bool>(), nb::arg("codes"), nb::arg("group") = 0, nb::arg("fp8_inputs") = false);
  bind_fields<RotarySpec>(module, "RotarySpec");
  bind_fields<TemperatureSpec>(module, "TemperatureSpec");
  bind_fields<IndexerSpec>(module, "IndexerSpec");
  bind_fields<AttentionSpec>(module, "AttentionSpec");
  bind_fields<MlpSpec>(module, "MlpSpec");
  bind_fields<LatentAttentionSpec>(module, "LatentAttentionSpec");
  bind_fields<CompressedAttentionSpec>(module, "CompressedAttentionSpec");
  bind_fields<NgramSpec>(module, "NgramSpec");
  bind_fields<StreamsSpec>(module, "StreamsSpec");
  bind_fields<ScanSpec>(module, "ScanSpec");
  bind_fields<ShortConvSpec>(module, "ShortConvSpec");
  bind_fields<LayerInputSpec>(module, "LayerInputSpec");
  bind_fields<RouterSpec>(module, "RouterSpec");
  bind_fields<MoeSpec>(module, "MoeSpec");
  bind_fields<ParallelSpec>(module, "ParallelSpec");
  nb::class_<LowRankSpec>(module, "LowRankSpec").def(nb::init<int, float>(), nb::arg("rank"), nb::arg("scale"));
  nb::class_<AdapterSpec>(module, "AdapterSpec")
      .def(nb::init<std::string, std::map<std::string, LowRankSpec>>(), nb::arg("name"), nb::arg("modules"));
  bind_fields<ImageSpec>(module, "ImageSpec");
  bind_fields<ModelSpec>(module, "ModelSpec")
      .def_rw("images", &ModelSpec::images, nb::rv_policy::copy)
      .def_rw("adapters", &ModelSpec::adapters, nb::rv_policy::copy)
      .def_prop_ro("adapter_names", &adapter_names)
      .def_prop_ro("attentions", &copy_parts<AttentionSpec>)
      .def_prop_ro("latent_attentions", &copy_parts<LatentAttentionSpec>)
      .def_prop_ro("compressed_attentions", &copy_parts<CompressedAttentionSpec>)
      .def_prop_ro("indexers", &copy_parts<IndexerSpec>)
      .def_prop_ro("ngrams", &copy_parts<NgramSpec>)
      .def_prop_ro("head_counts", &ModelSpec::head_counts)
      .def_prop_ro("scans", &copy_parts<ScanSpec>)
      .def_prop_ro("rotaries", &copy_parts<RotarySpec>)
      .def_prop_ro("is_recurrent", &ModelSpec::is_recurrent)
      .def_prop_ro("takes_embeddings", &ModelSpec::takes_embeddings)
      .def_prop_ro("mlps", &copy_parts<MlpSpec>)
      .def_prop_ro("moes", &copy_parts<MoeSpec>)
      .def_prop_rw("quantization", &ModelSpec::narrowest_format, &ModelSpec::quantize)
      .def("copy_formats", &ModelSpec::copy_formats)
      .def("stored_bytes", &stored_bytes)
      .def("quantized_tensors", &quantized_tensors)
      .def("validate", &ModelSpec::validate)
      .def(
          "check_ranks",
          [](const ModelSpec& spec, int tp, int pp) { return ShardPlan(spec, tp, Cuts::Even, pp).ranks(); },
          nb::arg("tp"), nb::arg("pp") = 1)
      .def("first_difference", &first_difference)
      .def("required_tensors", &required_tensors)
      .def("adapter_tensors", &adapter_tensors);
}

auto drafter_tensors(const DraftSpec& spec, const ModelSpec& target) {
  return sizes_of(canonical_tensors(target, {.drafter = spec}), kDraftPrefix);
}

void bind_speculation(nb::module_& module) {
  nb::enum_<DraftKind>(module, "DraftKind")
      .value("MODEL", DraftKind::Model)
      .value("MTP", DraftKind::Mtp)
      .value("EAGLE", DraftKind::Eagle)
      .value("BLOCK", DraftKind::Block);
  nb::enum_<TapNorm>(module, "TapNorm")
      .value("NONE", TapNorm::None)
      .value("EACH", TapNorm::Each)
      .value("JOINT", TapNorm::Joint);
  bind_fields<DraftSpec>(module, "DraftSpec")
      .def("validate", &DraftSpec::validate)
      .def("required_tensors", &drafter_tensors);
  nb::class_<Speculation>(module, "Speculation")
      .def(nb::init<>())
      .def_rw("lookup", &Speculation::lookup)
      .def_rw("drafter", &Speculation::drafter, nb::arg().none(), nb::rv_policy::copy)
      .def_rw("fixed_drafts", &Speculation::fixed_drafts)
      .def_rw("reports_drafts", &Speculation::reports_drafts)
      .def_rw("reported_logits", &Speculation::reported_logits);
}

}  // namespace

void bind_model(nb::module_& module) {
  module.attr("PAGE_TOKENS") = kPageTokens;
  bind_enums(module);
  bind_spec(module);
  bind_speculation(module);
}

}  // namespace shardwise::bindings
