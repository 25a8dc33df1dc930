#pragma once

#include <array>
#include <span>

#include "cuda/kernels/launchers.hpp"
#include "cuda/sizes.hpp"

namespace shardwise::cuda {

/// Carries batches to the GPU and results back, for two steps in flight.
///
/// On the device a step's sections lie at addresses that depend only on its shape and its drafter's
/// passes, so a graph captured for one step serves all others with the same.
class StepSlots {
 public:
  static constexpr int kSlots = kStepsInFlight;

  explicit StepSlots(MemoryLedger& ledger);

  /// `vocabulary` is zero on a rank that does not sample.
  void reserve(Stream& stream, const StepSize& size, int vocabulary);

  /// Queues the copy of a batch, and returns its device view.
  Step begin(Stream& stream, const Batch& batch, std::span<std::byte* const> page_addresses);

  /// Opens the step that ended last again, and queues the copy of its masks.
  const Step& resume(Stream& stream, std::span<const uint32_t> masks);

  /// Marks the end of the step's work in the stream.
  void end(Stream& stream);

  /// Waits for the oldest step that has ended.
  StepResult wait();
  bool is_done() const { return cudaEventQuery(slots_[finished_ % kSlots].done.get()) != cudaErrorNotReady; }

  /// The current step's number, and where its header is on the device.
  uint64_t number() const { return begun_ + 1; }
  const StepHeader* header() const { return header_; }

  /// The current step's Drafting, on the device.
  struct DraftingView {
    const Range* checked = nullptr;
    const DraftRow* rows = nullptr;
    const Range* sequences = nullptr;
    const Output* outputs = nullptr;
    BatchRow* placed = nullptr;  // Where each of the rows goes once it is filled in.
  };
  const DraftingView& drafting() const { return drafting_; }

 private:
  struct Slot {  // All in pinned memory.
    Buffer description;
    Buffer masks;
    Buffer results;
    StepHeader header;  // Points into the results.
    Event done;
    size_t outputs = 0;
    size_t top_logits = 0;
  };

  MemoryLedger& ledger_;
  std::array<Slot, kSlots> slots_;
  Buffer description_;
  Buffer raw_logits_;
  Buffer masks_;
  Step step_;  // The current one.
  Buffer placed_rows_;
  DraftingView drafting_;
  Buffer sequences_;  // SequenceSlots, which outlast a step.
  size_t sequence_bytes_ = 0;
  const StepHeader* header_ = nullptr;
  size_t begun_ = 0;
  size_t finished_ = 0;
};

}  // namespace shardwise::cuda
