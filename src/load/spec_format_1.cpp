#include "load/spec_format_1.hpp"

#include <initializer_list>
#include <nlohmann/json.hpp>

#include "load/spec_json.hpp"

namespace shardwise {

// What version 1 left out has the same default in version 2. The reader of that version checks every value.
nlohmann::json upgrade_spec_of_format_1(const nlohmann::json& old) {
  using Json = nlohmann::json;
  struct Renamed {
    Renamed(const char* name) : to(name), from(name) {}
    Renamed(const char* to, const char* from) : to(to), from(from) {}
    const char* to;
    const char* from;
  };
  const auto take = [&](std::initializer_list<Renamed> fields) {
    Json taken = Json::object();
    for (const auto& [to, from] : fields) {
      if (old.contains(from)) taken[to] = old[from];
    }
    return taken;
  };
  const bool is_quantized = old.value("quantization", "none") != "none";

  Json spec =
      take({"vocabulary",     "context",      "hidden",          "embedding",         "causal",      "norm",
            "norm_placement", "norm_epsilon", "norm_weight",     "norm_bias",         "norm_offset", "embedding_norm",
            "final_norm",     "output_norms", "embedding_scale", "learned_positions", "token_types", "tied_head",
            "head_bias",      "logit_cap"});
  Json attention = take({"heads",
                         "kv_heads",
                         "head_dim",
                         "head_norms",
                         "qkv_limit",
                         "score_cap",
                         "alibi_slopes",
                         "qkv_bias",
                         {"out_bias", "attention_out_bias"},
                         {"bfloat16_alibi", "brain_alibi"}});
  Json mlp = take({"activation", {"width", "mlp"}, {"gated", "gated_mlp"}, {"bias", "mlp_bias"}});
  if (is_quantized) {
    spec["token_format"] = spec["head_format"] = "int8";
    attention["qkv_format"] = attention["out_format"] = mlp["up_format"] = mlp["down_format"] = old["quantization"];
  }
  Json moe = take({"experts", {"top_k", "chosen_experts"}, {"normalizes", "normalizes_choices"}});
  moe["expert"] = mlp;
  moe["expert"]["width"] = old.value("expert_mlp", Json(0));
  const Json rotary = take({{"frequencies", "rotary_frequencies"},
                            {"layout", "rotary_layout"},
                            {"gain", "rotary_gain"},
                            {"scaling", "rotary_scaling"},
                            {"threshold", "rotary_threshold"},
                            {"factor", "rotary_factor"},
                            {"long_frequencies", "long_rotary_frequencies"}});
  const Json local_rotary = take({{"frequencies", "local_rotary_frequencies"}, {"layout", "rotary_layout"}});
  const bool has_local_rotary = !local_rotary.value("frequencies", Json::array()).empty();

  const auto& layers = old.at("layers").get_ref<const Json::array_t&>();
  require_modest_blocks(layers.size() * Json{attention, moe, rotary, local_rotary}.dump().size());
  Json& blocks = spec["blocks"] = Json::array();
  spec["layers"] = Json::array();
  for (const Json& layer : layers) {
    attention["scale"] = layer.at("attention_scale");
    attention["window"] = layer.at("window");
    attention["rotary"] = layer["window"] != 0 && has_local_rotary ? local_rotary : rotary;
    Json& places = spec["layers"].emplace_back(Json::array());
    const auto add = [&](const char* kind, const Json& fields) {
      places.push_back(blocks.size());
      blocks.push_back(Json::object({{kind, fields}}));
    };
    if (old.at("block") == "sequential") {
      add("attention", attention);
      layer.value("has_experts", false) ? add("moe", moe) : add("mlp", mlp);
    } else {
      add("parallel",
          {{"attention", attention}, {"mlp", mlp}, {"shares_norm", old["block"] == "parallel_shared_norm"}});
    }
  }
  return spec;
}

}  // namespace shardwise
