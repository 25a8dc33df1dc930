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
  nb::enum_<WeightFormat>(module, "WeightFormat")
      .value("dense", WeightFormat::Dense)
      .value("int8", WeightFormat::Int8)
      .value("int4", WeightFormat::Int4);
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
  nb::enum_<RotaryScaling>(module, "RotaryScaling")
      .value("FIXED", RotaryScaling::Fixed)
      .value("DYNAMIC", RotaryScaling::Dynamic)
      .value("SWITCHED", RotaryScaling::Switched);
  nb::enum_<RotaryLayout>(module, "RotaryLayout")
      .value("HALVES", RotaryLayout::Halves)
      .value("INTERLEAVED", RotaryLayout::Interleaved);
}

void bind_spec(nb::module_& module) {
  nb::class_<LayerSpec>(module, "LayerSpec")
      .def(nb::init<float, int, bool>(), "attention_scale"_a, "window"_a = 0, "has_experts"_a = false)
      .def_ro("attention_scale", &LayerSpec::attention_scale)
      .def_ro("has_experts", &LayerSpec::has_experts)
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
      .def_rw("causal", &ModelSpec::causal)
      .def_rw("norm_offset", &ModelSpec::norm_offset)
      .def_rw("head_norms", &ModelSpec::head_norms)
      .def_rw("output_norms", &ModelSpec::output_norms)
      .def_rw("embedding_scale", &ModelSpec::embedding_scale)
      .def_rw("qkv_limit", &ModelSpec::qkv_limit)
      .def_rw("score_cap", &ModelSpec::score_cap)
      .def_rw("logit_cap", &ModelSpec::logit_cap)
      .def_rw("experts", &ModelSpec::experts)
      .def_rw("top_k_experts", &ModelSpec::top_k_experts)
      .def_rw("expert_mlp", &ModelSpec::expert_mlp)
      .def_rw("normalizes_choices", &ModelSpec::normalizes_choices)
      .def_rw("token_types", &ModelSpec::token_types)
      .def_rw("bfloat16_alibi", &ModelSpec::bfloat16_alibi)
      .def_rw("rotary_gain", &ModelSpec::rotary_gain)
      .def_rw("rotary_scaling", &ModelSpec::rotary_scaling)
      .def_rw("rotary_threshold", &ModelSpec::rotary_threshold)
      .def_rw("rotary_factor", &ModelSpec::rotary_factor)
      .def_rw("long_rotary_frequencies", &ModelSpec::long_rotary_frequencies)
      .def_rw("local_rotary_frequencies", &ModelSpec::local_rotary_frequencies)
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
