#include "model/stream_mixer.hpp"

namespace shardwise {
namespace {

void declare_product(Declarations& out, const std::string& module, int outputs, int inputs, Linear& layer) {
  layer.weight = out.matrix(whole_matrix(out.name(module), outputs, inputs));
  out.product(layer);
}

/// The mean over the streams, and both products that read them, divide by their number. So their norm does that.
class GatedMixer final : public StreamMixer {
 public:
  GatedMixer(Declarations& out, const std::string& prefix, bool gives_weights)
      : norm_(out.streams_norm(prefix + "norm")) {
    const StreamsSpec& spec = out.spec.streams;
    const int all = spec.count * out.hidden;
    down_.activation = Activation::Silu;
    declare_product(out, prefix + "down", spec.gate_rank, all, down_);
    if (gives_weights) declare_product(out, prefix + "write", spec.count, all, write_);
    declare_product(out, prefix + "up", all, spec.gate_rank, up_);
    out.stream_gate();
    normed_ = out.scratch(all);
    narrow_ = out.scratch(padded(spec.gate_rank));
    gates_ = out.scratch(all);
  }

  void forward(const StepContext& step, StreamWrite write, const Norm& /*norm*/, Rows weights) const override {
    Backend& backend = step.backend;
    write.norm = norm_;
    write.scale = 1 / static_cast<float>(write.streams);
    write.normed = step.scratch(normed_);
    if (backend.gate_streams({write, down_, write_, up_, weights, step.normed})) return;
    backend.write_streams(write);
    backend.linear(write.normed, down_, step.scratch(narrow_));
    if (!weights.empty()) backend.linear(write.normed, write_, weights.columns(0, write_.outputs()));
    backend.linear(step.scratch(narrow_), up_, step.scratch(gates_));
    backend.sum_gated_streams(step.scratch(gates_), write.normed, step.normed);
  }

 private:
  Norm norm_;
  Linear down_;
  Linear write_;
  Linear up_;
  Scratch normed_;
  Scratch narrow_;
  Scratch gates_;
};

class SinkhornMixer final : public StreamMixer {
 public:
  SinkhornMixer(Declarations& out, const std::string& prefix, bool gives_weights) {
    const StreamsSpec& spec = out.spec.streams;
    const int all = spec.count * out.hidden;
    const int logits = gives_weights ? (2 + spec.count) * spec.count : spec.count;
    norm_ = out.weightless_norm(all);
    declare_product(out, prefix + "mix", logits, all, mix_);
    collapse_ = {.streams = spec.count,
                 .iterations = spec.iterations,
                 .epsilon = spec.epsilon,
                 .biases = out.parameter(prefix + "bias", select_all(logits)),
                 .scales = out.parameter(prefix + "scales", select_all(gives_weights ? 3 : 1))};
    normed_ = out.scratch(all);
    logits_ = out.scratch(DType::Float32, padded(logits));
  }

  void forward(const StepContext& step, StreamWrite write, const Norm& norm, Rows weights) const override {
    write.norm = norm_;
    write.normed = step.scratch(normed_);
    StreamCollapse collapse = collapse_;
    collapse.norm = norm;
    collapse.from = write.to;
    collapse.logits = step.scratch(logits_);
    collapse.weights = weights;
    collapse.out = step.normed;
    step.backend.write_streams(write);
    step.backend.linear(write.normed, mix_, collapse.logits);
    step.backend.collapse_streams(collapse);
  }

 private:
  Norm norm_;
  Linear mix_;
  StreamCollapse collapse_;
  Scratch normed_;
  Scratch logits_;
};

}  // namespace

std::unique_ptr<StreamMixer> make_stream_mixer(Declarations& out, const std::string& prefix, bool gives_weights) {
  switch (out.spec.streams.mixing) {
    case StreamMixing::Gated:
      return std::make_unique<GatedMixer>(out, prefix, gives_weights);
    case StreamMixing::Sinkhorn:
      return std::make_unique<SinkhornMixer>(out, prefix, gives_weights);
  }
  __builtin_unreachable();
}

}  // namespace shardwise
