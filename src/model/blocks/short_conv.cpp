#include "model/blocks/short_conv.hpp"

#include "model/products.hpp"

namespace shardwise {
namespace {

/// A rank takes groups of channels.
class ShortConvBlock final : public Block {
 public:
  ShortConvBlock(const ShortConvSpec& spec, Declarations& out) {
    const int channels = out.spec.hidden;
    const Split split = out.split_columns("conv_out", spec.out_format, channels);
    int outputs = 0;
    for (const char* module : {"conv_in", "conv_in_gate", "conv_out_gate"}) {
      in_.add(out.name(module), select_range(channels, split.own, outputs), out.format(module, spec.in_format),
              spec.bias);
      outputs += split.width;
    }
    in_.declare(out, outputs, channels);
    projected_ = out.scratch(outputs);
    conv_.convolution =
        out.convolution(split.width, {{out.name("conv"), select_range(channels, split.own)}}, spec.taps, spec.bias);
    conv_.state.logged = out.logged_tokens();
    conv_.state = out.recurrent_state(size_of(out.activations) * conv_.state.ring_rows() * kConvChannels,
                                      ceil_div(split.width, kConvChannels), ceil_div(channels, kConvChannels));
    output_.declare(out, split, split.output_matrix(out.name("conv_out"), channels), spec.bias, edges_);
  }

  BlockOutput forward(const StepContext& step) const override {
    if (const Rows projected = step.scratch(projected_); !projected.empty()) {
      in_.forward(step, step.normed, projected);
      step.backend.short_conv(step, conv_, projected, output_.inputs(step));
    }
    return output_.forward(step);
  }

 private:
  ShortConv conv_;
  Projection in_;
  Scratch projected_;
  MixerOutput output_;
};

}  // namespace

std::unique_ptr<Block> make_block(const ShortConvSpec& spec, Declarations& out) {
  return std::make_unique<ShortConvBlock>(spec, out);
}

}  // namespace shardwise
