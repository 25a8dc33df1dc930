#include "model/blocks/short_conv.hpp"

namespace shardwise {
namespace {

/// A rank takes groups of channels.
class ShortConvBlock final : public Block {
 public:
  ShortConvBlock(const ShortConvSpec& spec, Declarations& out) {
    const int channels = out.spec.hidden;
    const Split split = out.shard.split_columns(channels, spec.out_format);
    Assembly in{.inputs = out.hidden, .format = spec.in_format};
    for (const char* module : {"conv_in", "conv_in_gate", "conv_out_gate"}) {
      in.pieces.push_back(
          {out.name(module), select_range(channels, split.own, in.outputs), all_inputs(channels, spec.in_format)});
      in.outputs += split.width;
    }
    in_ = {.weight = out.matrix(in), .bias = out.bias(in, spec.bias)};
    out.product(in_);
    projected_ = out.scratch(in.outputs);
    conv_.convolution =
        out.convolution(split.width, {{out.name("conv"), select_range(channels, split.own)}}, spec.taps, spec.bias);
    conv_.state = out.recurrent_state(size_of(out.activations) * kTaps * kConvChannels,
                                      ceil_div(split.width, kConvChannels), ceil_div(channels, kConvChannels));
    output_.declare(out, split, split.output_matrix(out.name("conv_out"), channels, spec.out_format), spec.bias,
                    edges_);
  }

  BlockOutput forward(const StepContext& step) const override {
    if (const Rows projected = step.scratch(projected_); !projected.empty()) {
      step.backend.linear(step.normed, in_, projected);
      step.backend.short_conv(step, conv_, projected, output_.inputs(step));
    }
    return output_.forward(step);
  }

 private:
  ShortConv conv_;
  Linear in_;
  Scratch projected_;
  MixerOutput output_;
};

}  // namespace

std::unique_ptr<Block> make_block(const ShortConvSpec& spec, Declarations& out) {
  return std::make_unique<ShortConvBlock>(spec, out);
}

}  // namespace shardwise
