#pragma once

#include <memory>
#include <string>

#include "model/block.hpp"

namespace shardwise {

/// What stands before a block, or before the head, where the residual has several streams. Every rank holds it whole.
class StreamMixer {
 public:
  StreamMixer() = default;
  StreamMixer(const StreamMixer&) = delete;
  StreamMixer& operator=(const StreamMixer&) = delete;
  virtual ~StreamMixer() = default;

  /// Does `write`, which has no norm yet, and makes `step.normed` of the streams. `norm` is the block's own. Unless
  /// they are empty, `weights` get those by which the block's output is written.
  virtual void forward(const StepContext& step, StreamWrite write, const Norm& norm, Rows weights) const = 0;
};

/// Its modules' names start with `prefix`. The last mixer has no weights to give.
std::unique_ptr<StreamMixer> make_stream_mixer(Declarations& out, const std::string& prefix, bool gives_weights);

}  // namespace shardwise
