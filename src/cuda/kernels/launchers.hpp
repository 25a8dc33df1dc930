#pragma once

// Launchers for the kernels in this folder. Here and in the other folders, those named after a Backend operation do
// what it describes.

#include "backend/ops.hpp"
#include "backend/strided_copy.hpp"
#include "cuda/stream.hpp"

namespace shardwise::cuda {

/// The architecture of the code that the current device would run, such as 90.
cudaError_t loaded_architecture(int& architecture);

/// Reads `bytes`, a multiple of 1 MiB, and does nothing else.
void read_memory(Stream& stream, const std::byte* data, size_t bytes);

// step.cu

/// What changes with every step, besides its batch.
struct StepHeader {
  uint64_t number = 0;         // From 1.
  Sampled* sampled = nullptr;  // Where the results go, in pinned host memory.
  TopLogit* top_logits = nullptr;
  float* logits = nullptr;
};

/// Copies a step's description from pinned memory. It starts with `row_count` BatchRows, which are proposed on the way.
void stage_step(Stream& stream, const std::byte* from, std::byte* to, size_t bytes, int row_count,
                const SequenceSlot* slots);

void embed(Stream& stream, const Step& step, const Tables& tables, Rows addend, Rows out);
void rotary_angles(Stream& stream, const Step& step, const Rotary& rotary, Rows out);
void select_outputs(Stream& stream, const Step& step, Rows in, Rows out);
void cap_logits(Stream& stream, Rows logits, float scale, float cap);
void gate(Stream& stream, const Gating& gating, Rows factors, Rows values);
void copy_pages(Stream& stream, std::span<const PageCopy> copies, std::span<std::byte* const> addresses, size_t bytes);

// strided_copy.cu

void copy_strided(Stream& stream, const StridedCopy& copy);

// drafting.cu

void accept_drafts(Stream& stream, const Step& step, const Acceptance& acceptance, const Range* checked, Rows states,
                   Rows picked);
void place_rows(Stream& stream, const Step& step, const DraftRow* from, BatchRow* to, int count);
void add(Stream& stream, Rows terms, Rows sums);

// residual.cu

struct Exchange;
struct OwnShare;

/// Applies `update` with the partial sums of a lone rank. A norm alone passes none.
void update_residual(Stream& stream, Partials mine, const ResidualUpdate& update);

/// The same with the sum of every rank's, and with the same bits: for all rows from packets, or for some from buffers.
void reduce_one_shot(Stream& stream, Partials mine, const ResidualUpdate& update, const Exchange& exchange);
void reduce_own_rows(Stream& stream, Partials mine, const ResidualUpdate& update, const Exchange& exchange,
                     const OwnShare& own);

// sample.cu

/// `header` is in device memory, so that one graph can serve many steps.
void sample(Stream& stream, const Step& step, Rows logits, const StepHeader* header);

/// The same for only those outputs that need their whole row, which take the rows of `whole` in turn.
void sample_whole_rows(Stream& stream, const Step& step, Rows whole, const StepHeader* header);

// sample_shortlists.cu

void shortlist(Stream& stream, const Step& step, Rows logits, int first_token, Rows lists, Rows whole);

/// Samples for the outputs that do not need their whole row.
void choose_from_shortlists(Stream& stream, const Step& step, Rows lists, const StepHeader* header);

}  // namespace shardwise::cuda
