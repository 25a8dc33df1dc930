// What describes a model.

#include "bindings/bindings.hpp"
#include "load/spec_json.hpp"
#include "load/weight_layout.hpp"
#include "model/spec.hpp"

namespace shardwise::bindings {
namespace {

using namespace nb::literals;

void bind_enums(nb::module_& module) {
  nb::enum_<DType>(module, "DType")
      .value("float32", DType::Float32)
      .value("float16", DType::Float16)
      .value("bfloat16", DType::BFloat16);
  nb::enum_<Quantization>(module, "Quantization")
      .value("none", Quantization::None)
      .value("int8", Quantization::Int8)
      .value("int4", Quantization::Int4);
  nb::enum_<Cuts>(module, "Cuts").value("EVEN", Cuts::Even).value("ON_LEAVES", Cuts::OnLeaves);
  nb::enum_<NormKind>(module, "NormKind").value("LAYER", NormKind::Layer).value("RMS", NormKind::Rms);
  nb::enum_<NormPlacement>(module, "NormPlacement")
      .value("BEFORE", NormPlacement::Before)
      .value("BEFORE_KEPT", NormPlacement::BeforeKept)
      .value("AFTER", NormPlacement::After);
  nb::enum_<BlockLayout>(module, "BlockLayout")
      .value("SEQUENTIAL", BlockLayout::Sequential)
      .value("PARALLEL", BlockLayout::Parallel)
      .value("PARALLEL_SHARED_NORM", BlockLayout::ParallelSharedNorm);
  nb::enum_<Activation>(module, "Activation")
      .value("NONE", Activation::None)
      .value("RELU", Activation::Relu)
      .value("RELU_SQUARED", Activation::ReluSquared)
      .value("GELU", Activation::Gelu)
      .value("GELU_TANH", Activation::GeluTanh)
      .value("QUICK_GELU", Activation::QuickGelu)
      .value("SILU", Activation::Silu);
  nb::enum_<RotaryLayout>(module, "RotaryLayout")
      .value("HALVES", RotaryLayout::Halves)
      .value("INTERLEAVED", RotaryLayout::Interleaved);
}

void bind_spec(nb::module_& module) {
  nb::class_<LayerSpec>(module, "LayerSpec")
      .def(nb::init<float, int>(), "attention_scale"_a, "window"_a = 0)
      .def_ro("attention_scale", &LayerSpec::attention_scale)
      .def_ro("window", &LayerSpec::window);
  nb::class_<ModelSpec>(module, "ModelSpec")
      .def(nb::init<>())
      .def_rw("vocabulary", &ModelSpec::vocabulary)
      .def_rw("context", &ModelSpec::context)
      .def_rw("hidden", &ModelSpec::hidden)
      .def_rw("embedding", &ModelSpec::embedding)
      .def_rw("heads", &ModelSpec::heads)
      .def_rw("kv_heads", &ModelSpec::kv_heads)
      .def_rw("head_dim", &ModelSpec::head_dim)
      .def_rw("mlp", &ModelSpec::mlp)
      .def_rw("layers", &ModelSpec::layers)
      .def_rw("block", &ModelSpec::block)
      .def_rw("activation", &ModelSpec::activation)
      .def_rw("gated_mlp", &ModelSpec::gated_mlp)
      .def_rw("norm", &ModelSpec::norm)
      .def_rw("norm_placement", &ModelSpec::norm_placement)
      .def_rw("norm_epsilon", &ModelSpec::norm_epsilon)
      .def_rw("norm_weight", &ModelSpec::norm_weight)
      .def_rw("norm_bias", &ModelSpec::norm_bias)
      .def_rw("embedding_norm", &ModelSpec::embedding_norm)
      .def_rw("final_norm", &ModelSpec::final_norm)
      .def_rw("qkv_bias", &ModelSpec::qkv_bias)
      .def_rw("attention_out_bias", &ModelSpec::attention_out_bias)
      .def_rw("mlp_bias", &ModelSpec::mlp_bias)
      .def_rw("head_bias", &ModelSpec::head_bias)
      .def_rw("tied_head", &ModelSpec::tied_head)
      .def_rw("learned_positions", &ModelSpec::learned_positions)
      .def_rw("alibi_slopes", &ModelSpec::alibi_slopes)
      .def_rw("rotary_frequencies", &ModelSpec::rotary_frequencies)
      .def_rw("rotary_layout", &ModelSpec::rotary_layout)
      .def_rw("quantization", &ModelSpec::quantization)
      .def("copy", [](const ModelSpec& spec) { return spec; })
      .def("stored_bytes", &stored_bytes)
      .def("validate", &ModelSpec::validate)
      .def("check_ranks", [](const ModelSpec& spec, int ranks) { return ShardPlan(spec, ranks).ranks(); })
      .def("first_difference", &first_difference)
      .def("required_tensors", &required_tensors);
}

}  // namespace

void bind_model(nb::module_& module) {
  bind_enums(module);
  bind_spec(module);
}

}  // namespace shardwise::bindings
